"""A checkpoint's model: its shapes, which need no weights, and its loading."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from jaxgen.checkpoints.adapter import Adapter
from jaxgen.checkpoints.checkpoint import Checkpoint
from jaxgen.checkpoints.prequantised import describe_quantised, predict_schemes
from jaxgen.checkpoints.quantised import quantise_parameter
from jaxgen.checkpoints.weights import load_weights
from jaxgen.errors import JaxgenError
from jaxgen.models.families import find_family
from jaxgen.models.parameters import map_parameters
from jaxgen.models.transformer import Transformer
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules, put


class StoredModel:
    """A checkpoint's model, as shapes."""

    def __init__(self, options: ModelOptions, commit: str | None = None) -> None:
        self.checkpoint = checkpoint = Checkpoint.open(options.model, commit or options.revision)
        stored_config = checkpoint.read_json("config.json")
        if stored_config is None:
            raise JaxgenError(
                f"{checkpoint.name} has no config.json, so it is not a transformers checkpoint."
            )
        self.config = stored_config
        family, format, config = find_family(self.config), checkpoint.find_format(), checkpoint.read_config()
        self.dtype = options.dtype or self.config.get("dtype") or self.config.get("torch_dtype") or "float32"
        self.sources = family.sources(config)
        self._shapes = Transformer(
            dataclasses.replace(
                family.architecture(config),
                dtype=self.dtype,
                int8_cache=options.int8_cache,
                fp8_cache=options.fp8_cache,
            )
        )
        self.adapter = Adapter(Checkpoint.open(options.adapter)) if options.adapter else None
        self._quantised_dtype = options.quantised_dtype
        if format and self.adapter and not self._quantised_dtype:
            logging.getLogger("jaxgen").warning(
                "Merging the `adapter` dequantises the weights to %s.", self.dtype
            )
        is_converted = self.adapter or self._quantised_dtype
        self.schemes = predict_schemes(self._shapes, self.sources, None if is_converted else format)

    @functools.cached_property
    def device_shapes(self) -> Transformer:
        """The model as it is kept on the devices."""
        is_quantised = self._quantised_dtype or self.schemes
        return self.get_sharded_shapes(ShardingRules().abstract_mesh) if is_quantised else self._shapes

    def get_sharded_shapes(self, mesh: AbstractMesh) -> Transformer:
        """Returns the shapes and shardings of what `load` returns."""
        quantise = self._get_quantiser(mesh)

        def get_shape(path: str, parameter: Any) -> Any:
            if path in self.schemes:
                return describe_quantised(path, parameter, self.schemes[path], mesh)
            shape = put(parameter.get_value(), mesh, *parameter.axes)
            return quantise(path, parameter, shape) if quantise else shape

        return map_parameters(self._shapes, get_shape)

    def load(self, mesh: Mesh) -> Transformer:
        if sections := [name for name in ("vision_config", "audio_config") if self.config.get(name)]:
            logging.getLogger("jaxgen").warning(
                "Loading only the text model of %s, without the encoders in its %s.",
                self.checkpoint.name,
                " and ".join(f"`{name}`" for name in sections),
            )
        tensors, quantise = self.checkpoint.open_tensors(), self._get_quantiser(mesh)
        return load_weights(self._shapes, self.sources, tensors, mesh, quantise, self.adapter)

    def _get_quantiser(self, mesh: Mesh | AbstractMesh) -> Callable[..., Any] | None:
        dtype = self._quantised_dtype
        return functools.partial(quantise_parameter, dtype=dtype, mesh=mesh) if dtype else None
