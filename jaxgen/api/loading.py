"""The two ways to get a `LanguageModel`: from a checkpoint, or from a model of your own."""

import os
from typing import Any

import jax
import numpy as np

from jaxgen.api.language_model import LanguageModel
from jaxgen.api.model_plan import ModelPlan, create_request_builder, plan_model
from jaxgen.checkpoints.checkpoint import Checkpoint
from jaxgen.engine.programs import enable_persistent_cache
from jaxgen.errors import JaxgenError
from jaxgen.kernels.verification import verify_kernels
from jaxgen.models.protocol import Model
from jaxgen.planning.hardware import Hardware
from jaxgen.planning.mesh import Layout
from jaxgen.settings.defaults import CheckpointDefaults
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import put
from jaxgen.text.chat_template import set_chat_template


def load(model: str | os.PathLike[str], **options: Any) -> LanguageModel:
    """Loads a checkpoint by hub name or directory.

    Keywords are the model options of `docs/options.md`, such as `dtype`, `mesh` and `revision`.

    >>> lm = load("distilbert/distilgpt2")
    >>> lm.generate("1 2 3 4 5 6 ", max_new_tokens=3)[0].text
    '7 8 9'
    """
    return ModelPlan(ModelOptions(model=os.fspath(model), **options)).language_model


def from_model(model: Model, tokenizer: str | os.PathLike[str], **options: Any) -> LanguageModel:
    """Runs a model of your own, which follows `jaxgen.Model`, with the tokenizer of a checkpoint.

    Keywords: `mesh`, `batch_size`, `cache_tokens`, `speculation` and `chat_template`. Weights that are not
    on the mesh are copied to each device.
    """
    if unused := options.keys() - {"mesh", "batch_size", "cache_tokens", "speculation", "chat_template"}:
        raise JaxgenError(f"`from_model` has no option `{min(unused)}`.")
    model_options = ModelOptions(model=type(model).__name__, **options)
    layout = Layout.choose(model, Hardware.detect_local(), model_options.mesh or {})
    choice, plan = plan_model(model, layout, model_options)
    mesh, loaded_tokenizer = layout.create_local_mesh(), Checkpoint.open(tokenizer).read_tokenizer()
    if model_options.chat_template is not None:
        set_chat_template(loaded_tokenizer, model_options.chat_template)
    builder = create_request_builder(
        model.spec, plan, loaded_tokenizer, CheckpointDefaults.from_files(None, {}, loaded_tokenizer)
    )

    def put_on_mesh(leaf: Any) -> Any:
        leaf_mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
        is_on_mesh = leaf_mesh is not None and list(leaf_mesh.devices.flat) == list(mesh.devices.flat)
        return leaf if is_on_mesh else put(np.asarray(leaf), mesh)

    enable_persistent_cache()
    return LanguageModel(
        jax.tree.map(put_on_mesh, model),
        builder,
        mesh,
        plan,
        verify_kernels(choice, model.spec, mesh),
        {"name": model_options.model, "fingerprint": model_options.model},
    )
