"""Traverses a model's parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def map_parameters[M: nnx.Module](model: M, create_value: Callable[[str, nnx.Param], Any]) -> M:
    """A copy of `model` in which each parameter is `create_value(path, parameter)`."""
    graph, state = nnx.split(model)
    return nnx.merge(
        graph, nnx.map_state(lambda path, p: p.replace(create_value(".".join(map(str, path)), p)), state)
    )


def count_weight_bytes(model: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def list_axis_sizes(model: Any) -> set[tuple[str, int]]:
    """Returns each logical axis of the model's weights, cache and logits, with each size that it has."""
    sizes = {("heads", spec.kv_heads) for spec in model.spec.layer_specs} | {
        ("vocab", model.spec.logit_count)
    }
    for leaf in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Param)):
        sizes.update(zip(getattr(leaf, "axes", ()), leaf.shape, strict=False))
    return sizes


def get_named_parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    return {".".join(map(str, path)): parameter for path, parameter in nnx.to_flat_state(nnx.state(model))}
