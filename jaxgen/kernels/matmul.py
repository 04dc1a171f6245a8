"""The reference `matmul`, in plain XLA. It is also the back end on GPUs (cuBLAS) and TPUs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxgen.cache.spec import FP8
from jaxgen.kernels.interface import Matmul
from jaxgen.kernels.operands import ACTIVATIONS, Normalisation, Projection
from jaxgen.kernels.quantised import Quantised, quantise, split_input_order


@dataclass(frozen=True)
class XlaMatmul(Matmul):
    name = "XLA"
    # With bfloat16 weights, rounds the inputs of an activation or a residual sum to bfloat16, which halves
    # their memory traffic. Logits stay float32. XLA's CPU back end is several times slower that way.
    has_narrow_outputs: bool = False

    def __call__(
        self,
        inputs: Float[Array, "tokens inputs"],
        projection: Projection,
        is_live: Bool[Array, "tokens"],
        *,
        norm: Normalisation | None = None,
        gate: Projection | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *outputs"] | None = None,
    ) -> Float[Array, "tokens *outputs"]:
        is_narrow = self.has_narrow_outputs and projection.weight.dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if is_narrow and (activation or residual is not None) else jnp.float32
        multiply = functools.partial(project, result_dtype=dtype)
        return compose_matmul(multiply, inputs, projection, norm, gate, activation, residual)


def compose_matmul(
    multiply: Callable[[Array, Projection], Array],
    inputs: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Normalisation | None,
    gate: Projection | None,
    activation: str | None,
    residual: Float[Array, "tokens *outputs"] | None,
) -> Float[Array, "tokens *outputs"]:
    """Computes `matmul` from unfused projections."""
    inputs = norm(inputs) if norm else inputs
    outputs = multiply(inputs, projection)
    if activation:
        activate = ACTIVATIONS[activation]
        outputs = activate(multiply(inputs, gate)) * outputs if gate else activate(outputs)
    return outputs if residual is None else residual + outputs


def project(
    inputs: Float[Array, "tokens inputs"], projection: Projection, result_dtype: DTypeLike = jnp.float32
) -> Float[Array, "tokens *outputs"]:
    inputs, weight = split_input_order(inputs, projection.weight)
    if isinstance(weight, Quantised) and weight.quantises_inputs:
        outputs = _multiply_in_fp8(inputs, weight)
    else:
        outputs = _multiply(inputs, weight[...], result_dtype)
    outputs = outputs.reshape(len(inputs), *weight.shape[:-1])
    return outputs if projection.bias is None else outputs + projection.bias


def _multiply(inputs: Array, weight: Array, result_dtype: DTypeLike) -> Float[Array, "tokens outputs"]:
    # float16 ends at 65,504, which real activations exceed. Those tokens are scaled down and back.
    is_half = weight.dtype == jnp.float16
    scale = jnp.maximum(jnp.abs(inputs).max(-1, keepdims=True) / 2**15, 1) if is_half else 1
    # Given more than two axes, the CPU back end would transpose the weight on every call.
    outputs = contract("ti,oi->to", inputs / scale, weight.reshape(-1, weight.shape[-1]), result_dtype)
    return outputs.astype(jnp.float32) * scale


def _multiply_in_fp8(inputs: Array, weight: Quantised) -> Float[Array, "tokens outputs"]:
    """Each token and each output has one scale, so both apply after the matmul."""
    values, scales = quantise(inputs, FP8)
    outputs = contract("ti,oi->to", values, weight.values.reshape(-1, weight.shape[-1]), jnp.bfloat16)
    return outputs * scales * weight.scales.ravel()


def contract(
    equation: str, activations: Array, stored: Array, result_dtype: DTypeLike = jnp.float32
) -> Array:
    """An einsum in the dtype of the `stored` operand."""
    return jnp.einsum(
        equation,
        activations.astype(stored.dtype),
        stored,
        # By default, GPUs and TPUs round float32 operands.
        precision=jax.lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None,
        preferred_element_type=result_dtype,
    )
