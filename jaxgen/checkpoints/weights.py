"""Loads a model's parameters from a checkpoint onto a mesh."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxgen.checkpoints.adapter import Adapter
from jaxgen.checkpoints.formats.matrix import Tensor
from jaxgen.checkpoints.parts import EMBEDDING_PATH, HEAD_PATH, Parts, find_parts
from jaxgen.checkpoints.prequantised import find_schemes, stream_quantised
from jaxgen.checkpoints.streaming import stream_parameters
from jaxgen.checkpoints.validation import check_shapes, check_unused_tensors
from jaxgen.errors import JaxgenError
from jaxgen.models.parameters import get_named_parameters, map_parameters
from jaxgen.models.sources import Sources
from jaxgen.models.transformer import Transformer
from jaxgen.sharding import sharding


def load_weights(
    model: Transformer,
    sources: Sources,
    tensors: Mapping[str, Tensor],
    mesh: Mesh,
    convert: Callable[[str, nnx.Param, jax.Array], Any] | None = None,
    adapter: Adapter | None = None,
) -> Transformer:
    """Returns `model` with an array, or `convert(path, parameter, array)`, in place of each shape.

    As in transformers, a tied head is untied if its stored values differ from the embedding's. A quantised
    matrix stays quantised, unless there is a `convert` or an `adapter`.
    """
    parts = find_parts(model, sources, tensors, is_tied=model.arch.tied_head)
    parameters = get_named_parameters(model)
    copies = _find_embedding_copies(parts, tensors)
    check_unused_tensors(parts | copies, tensors, sources)
    if adapter:
        parts = adapter.merge_into(parts, model.arch)
    if model.arch.tied_head and not parts[HEAD_PATH][0].has_same_source(parts[EMBEDDING_PATH][0]):
        parameters[HEAD_PATH] = parameters[EMBEDDING_PATH]
    parts, parameters = parts | copies, parameters | dict.fromkeys(copies, parameters[EMBEDDING_PATH])
    check_shapes(parameters, parts, model.arch.vocab_size)
    schemes = {} if convert or adapter else find_schemes(model, parts)

    def stream(paths: Iterable[str]) -> Iterator[tuple[str, jax.Array]]:
        return stream_parameters(
            {path: (parameters[path], parts[path], sharding(mesh, *parameters[path].axes)) for path in paths}
        )

    def stream_weights() -> Iterator[tuple[str, jax.Array]]:
        # These are compared on the devices, so that hosts which hold different shards reach one result.
        is_shared = model.arch.tied_head or copies
        compared = [path for path in (EMBEDDING_PATH, HEAD_PATH, *copies) if is_shared and path in parameters]
        if compared:
            yield from _drop_copies(dict(stream(compared)), parts, model.arch.tied_head).items()
        yield from stream(path for path in parameters if path not in compared and path not in schemes)

    weights = {
        path: jax.block_until_ready(convert(path, parameters[path], weight)) if convert else weight
        for path, weight in stream_weights()
    } | stream_quantised(parameters, parts, schemes, mesh)
    if model.arch.tied_head and HEAD_PATH in weights:
        model = Transformer(dataclasses.replace(model.arch, tied_head=False))
    return map_parameters(model, lambda path, _: weights[path])


def _find_embedding_copies(parts: Parts, tensors: Mapping[str, Tensor]) -> Parts:
    """Returns the extra copies that an encoder-decoder may store of its shared embedding, by name."""
    (embedding,) = parts[EMBEDDING_PATH]
    return {
        name: [embedding.with_tensor(tensors[name])]
        for name in embedding.names
        if name in tensors and name != embedding.name
    }


def _drop_copies(weights: dict[str, jax.Array], parts: Parts, is_tied: bool) -> dict[str, jax.Array]:
    """Returns the embedding, and the head unless it `is_tied` and has the same values."""
    embedding, head = weights.pop(EMBEDDING_PATH), weights.pop(HEAD_PATH, None)
    for name, copy in weights.items():
        if not _is_equal(copy, embedding):
            raise JaxgenError(
                f"The tensors `{name}` and `{parts[EMBEDDING_PATH][0].name}` differ, "
                "but this model has one embedding for both."
            )
    if head is None or (is_tied and _is_equal(head, embedding)):
        return {EMBEDDING_PATH: embedding}
    return {EMBEDDING_PATH: embedding, HEAD_PATH: head}


@jax.jit
def _is_equal(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.array_equal(first, second, equal_nan=True)
