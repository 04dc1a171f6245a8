"""Quantises weights as they load. int8 has a scale for each eighth of a row, and fp8 one for the row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxgen.kernels.quantised import Quantised, quantise
from jaxgen.sharding import count_shards, sharding

_INT8_GROUP_COUNT = 8
# Small, or sensitive to error.
_UNQUANTISED = ("norm", "bias", "relative", "positions", "router", "audio", "convolution", "decay")


def is_quantisable(path: str, parameter: nnx.Param) -> bool:
    return len(parameter.axes) > 1 and not any(word in path for word in _UNQUANTISED)


def quantise_parameter(
    path: str, parameter: nnx.Param, weight: Any, dtype: DTypeLike, mesh: Mesh | AbstractMesh
) -> Any:
    """Takes an array or its shape."""
    is_int8, (*output_axes, input_axis) = jnp.dtype(dtype) == jnp.int8, parameter.axes
    if not is_quantisable(path, parameter) or ("vocab" in output_axes and not is_int8):
        return weight
    if not is_int8 and "experts" not in path:  # An expert's slices are multiplied separately.
        input_axis = None
    group_count = math.lcm(
        math.gcd(weight.shape[-1], _INT8_GROUP_COUNT) if is_int8 else 1, count_shards(mesh, input_axis)
    )
    shardings = Quantised(
        sharding(mesh, *parameter.axes),  # type: ignore[arg-type]
        sharding(mesh, *output_axes, input_axis),  # type: ignore[arg-type]
        quantises_inputs=not is_int8,
    )
    convert = jax.jit(quantise_weight, static_argnums=(1, 2), out_shardings=shardings)
    return (convert.eval_shape if isinstance(weight, jax.ShapeDtypeStruct) else convert)(
        weight, group_count, dtype
    )


def quantise_weight(weight: Array, group_count: int, dtype: DTypeLike = jnp.int8) -> Quantised:
    values, scales = quantise(weight.reshape(*weight.shape[:-1], group_count, -1), dtype, weight.dtype)
    return Quantised(values.reshape(weight.shape), scales[..., 0], quantises_inputs=values.dtype != jnp.int8)
