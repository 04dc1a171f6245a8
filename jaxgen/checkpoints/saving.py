"""Writes a model back in the layout of the checkpoint that it came from, with any quantisation undone."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory
from jax.sharding import Mesh

from jaxgen.checkpoints.checkpoint import INDEX_NAME, Checkpoint
from jaxgen.checkpoints.formats import CONFIG_FIELDS
from jaxgen.checkpoints.parts import Part, find_parts, list_regions
from jaxgen.checkpoints.validation import is_bypassed
from jaxgen.errors import JaxgenError
from jaxgen.kernels.quantised import Quantised
from jaxgen.locations import wrap_io_errors
from jaxgen.models.parameters import get_named_parameters
from jaxgen.models.sources import Sources
from jaxgen.models.transformer import Transformer
from jaxgen.sharding import to_host

_MAX_SHARD_BYTES = 4 * 2**30


def save_checkpoint(
    origin: Checkpoint, sources: Sources, mesh: Mesh, model: Transformer, directory: str | os.PathLike[str]
) -> None:
    """All hosts of the mesh must call this, and the first of them writes."""
    directory = Path(directory).expanduser()
    is_writer = jax.process_index() == mesh.devices.flat[0].process_index
    exporter = _Exporter(origin, sources, mesh, model)
    split = split_state_dict_into_shards_factory(
        exporter.byte_counts,
        get_storage_size=lambda byte_count: byte_count,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_MAX_SHARD_BYTES,
    )
    with wrap_io_errors(f"Cannot write {directory}"):
        if is_writer:
            directory.mkdir(parents=True, exist_ok=True)
            if any(directory.iterdir()):
                raise JaxgenError(f"{directory} is not empty. Save into a new directory.")
        for file_name, names in split.filename_to_tensors.items():
            tensors = exporter.export_tensors(names)
            if is_writer:
                safetensors.numpy.save_file(tensors, directory / file_name, {"format": "pt"})
        if not is_writer:
            return
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (directory / INDEX_NAME).write_text(json.dumps(index, indent=1))
        for path in origin.list_metadata_files():
            if path.name not in (INDEX_NAME, "config.json"):
                (directory / path.name).write_bytes(path.read_bytes())
        _write_config(origin, model, directory)  # Last, so that an interrupted save cannot be loaded.


def _write_config(origin: Checkpoint, model: Transformer, directory: Path) -> None:
    config: dict[str, Any] = (origin.read_json("config.json") or {}) | {
        "dtype": jnp.dtype(model.arch.dtype).name
    }
    config.pop("torch_dtype", None)
    for section in filter(None, (config, config.get("text_config"))):
        for name in CONFIG_FIELDS:
            section.pop(name, None)
        if not (
            model.arch.tied_head or model.arch.encoder
        ):  # In T5 the field also selects the logits' scale.
            section["tie_word_embeddings"] = False
    (directory / "config.json").write_text(json.dumps(config, indent=1))


class _Exporter:
    """Assembles a checkpoint's tensors from a model's parameters."""

    def __init__(self, origin: Checkpoint, sources: Sources, mesh: Mesh, model: Transformer) -> None:
        stored = origin.open_tensors()
        self._mesh = mesh
        self._parameters = get_named_parameters(model)
        # The head may have been untied since it was loaded.
        self._parts = find_parts(model, sources, stored, is_tied=True)
        self._unchanged = {name: tensor for name, tensor in stored.items() if is_bypassed(name, sources)}
        self._users: dict[str, list[tuple[str, Part]]] = defaultdict(list)  # By the tensor's name.
        for path in self._parameters:
            for part in self._parts[path]:
                if part.tensor or not path.endswith(".bias"):  # A key's bias changes no softmax.
                    self._users[part.name].append((path, part))
        self.byte_counts = {
            name: math.prod(_get_saved_shape(users[0][1])) * self._get_dtype(name).itemsize
            for name, users in self._users.items()
        } | {name: tensor.byte_count for name, tensor in self._unchanged.items()}

    def export_tensors(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        tensors = {name: self._allocate(name) for name in names}
        for path in dict.fromkeys(path for name in names for path, _ in self._users.get(name, ())):
            parameter = self._parameters[path]
            weight = parameter.get_value()
            values = to_host(_dequantise(weight) if isinstance(weight, Quantised) else weight, self._mesh)
            for part, index, view in list_regions(
                parameter, self._parts[path], values, (slice(None),) * values.ndim
            ):
                if part.name in tensors:
                    tensors[part.name][... if part.expert is None else part.expert][index] = view
        return tensors

    def _get_dtype(self, name: str) -> np.dtype:
        return np.dtype(self._parameters[self._users[name][0][0]].dtype)

    def _allocate(self, name: str) -> np.ndarray:
        if name in self._unchanged:
            return self._unchanged[name].read()
        parts = [part for _, part in self._users[name]]
        # BART stores positions that no parameter holds.
        if parts[0].tensor and min(part.outputs.start for part in parts) > 0:
            return parts[0].tensor.read().astype(self._get_dtype(name))
        return np.zeros(_get_saved_shape(parts[0]), self._get_dtype(name))


@jax.jit
def _dequantise(weight: Quantised) -> jax.Array:
    return weight[...]


def _get_saved_shape(part: Part) -> tuple[int, ...]:
    return (part.expert_count, *part.stored_shape) if part.expert_count else part.stored_shape
