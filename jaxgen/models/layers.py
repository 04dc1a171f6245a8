"""The basic layers: projections, embeddings, norms and the MLP.

Weights start as shapes with logical axes, and the loader replaces them with arrays. Activations are
float32, and only the operands of a matmul take the weights' dtype.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.paged import round_up
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Matmul
from jaxgen.kernels.operands import Normalisation, Projection
from jaxgen.models.architecture import Architecture

type Axis = tuple[str | None, int]  # A logical name and a size.
type Hidden = Float[Array, "tokens embed"]

FUSED = "fused"  # The axis along which several checkpoint tensors are joined.
VOCAB_MULTIPLE = 128  # Lets any usual `tensor` size split the vocabulary, and fills a TPU's lanes.

# From a config's name to the kernels'.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)


class BoundMatmul(struct.PyTreeNode):
    """A matmul back end, bound to the live tokens of one forward pass."""

    is_live: Bool[Array, "tokens"]
    backend: Matmul = struct.field(pytree_node=False)

    def __call__(self, inputs: Float[Array, "tokens inputs"], projection: Projection, **fused: Any) -> Array:
        return self.backend(inputs, projection, self.is_live, **fused)


def create_parameter(dtype: DTypeLike, *axes: Axis) -> nnx.Param:
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), axes=names)


def get_vocab_axis(arch: Architecture) -> Axis:
    return "vocab", round_up(arch.vocab_size, VOCAB_MULTIPLE)


def resolve_activation(arch: Architecture) -> str:
    if arch.activation not in _ACTIVATIONS:
        raise JaxgenError(f"The config's activation {arch.activation!r} is not supported.")
    return _ACTIVATIONS[arch.activation]


class Weight(nnx.Module):
    """A small parameter, which is used in float32."""

    def __init__(self, dtype: DTypeLike, *axes: Axis) -> None:
        self.weight = create_parameter(dtype, *axes)

    def __call__(self) -> Array:
        return self.weight[...].astype(jnp.float32)


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, *outputs: Axis, bias: bool, dtype: DTypeLike) -> None:
        self.weight = create_parameter(dtype, *outputs, inputs)
        self.bias = create_parameter(dtype, *outputs) if bias else None

    @property
    def projection(self) -> Projection:
        return Projection(self.weight.get_value(), None if self.bias is None else self.bias[...])


class Embedding(nnx.Module):
    def __init__(self, entries: Axis, arch: Architecture, width: int | None = None) -> None:
        self.weight = create_parameter(arch.dtype, entries, (None, width or arch.embed))

    def __call__(self, ids: Int[Array, "tokens"]) -> Hidden:
        return self.weight[ids].astype(jnp.float32)


class Norm(nnx.Module):
    def __init__(self, arch: Architecture, width: int | None = None) -> None:
        self.epsilon, self.offset = arch.norm_epsilon, float(arch.norm == "rms_plus_one")
        self.weight = create_parameter(arch.dtype, (None, width or arch.embed))
        self.bias = create_parameter(arch.dtype, (None, arch.embed)) if arch.norm == "layer" else None

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(
            self.weight[...], None if self.bias is None else self.bias[...], self.epsilon, self.offset
        )


class MLP(nnx.Module):
    """The caller applies `down`, so that it can fuse the residual sum."""

    def __init__(self, arch: Architecture, width: int | None = None) -> None:
        self.activation = resolve_activation(arch)
        embed, inner = (None, arch.embed), ("mlp", width or arch.mlp)
        self.gate = Linear(embed, inner, bias=arch.mlp_bias, dtype=arch.dtype) if arch.gated else None
        self.up = Linear(embed, inner, bias=arch.mlp_bias, dtype=arch.dtype)
        self.down = Linear(inner, embed, bias=arch.mlp_bias, dtype=arch.dtype)

    def __call__(
        self, x: Hidden, norm: Normalisation | None, matmul: BoundMatmul
    ) -> Float[Array, "tokens inner"]:
        gate = self.gate.projection if self.gate else None
        return matmul(x, self.up.projection, norm=norm, gate=gate, activation=self.activation)
