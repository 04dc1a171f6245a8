"""Loads and edits tiny checkpoints without compiling a model."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.models.parameters import get_named_parameters
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def load_arrays(location, rules=None, **options):
    model = StoredModel(ModelOptions(model=location, **options)).load(
        (rules or ShardingRules()).create_mesh()
    )
    return {path: np.asarray(parameter[...]) for path, parameter in get_named_parameters(model).items()}


def edit_tensors(directory, edit, name=WEIGHTS):
    """Replaces the tensors by `edit(tensors)`, and returns `directory`."""
    save_file(edit(load_file(directory / name)), directory / name)
    return directory


def write_shards(directory, tensors, shard_count=3):
    weight_map = {name: f"part-{index % shard_count}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, directory / shard)
    (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))
