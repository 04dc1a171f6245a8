"""The operands of the kernels. Each elementwise one has its plain XLA definition here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxgen.kernels.quantised import Quantised

# A learned bias for each key-value head and each distance from -reach to reach, as in T5.
type RelativeBias = Float[Array, "kv_heads distances"] | None

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class Projection(NamedTuple):
    weight: Float[Array, "*outputs inputs"] | Quantised
    bias: Float[Array, "*outputs"] | None = None


class Normalisation(struct.PyTreeNode):
    """RMSNorm, or LayerNorm if it has a bias."""

    weight: Float[Array, "width"]
    bias: Float[Array, "width"] | None
    epsilon: float = struct.field(pytree_node=False)
    weight_offset: float = struct.field(pytree_node=False, default=0.0)  # Gemma stores `weight - 1`.

    def __call__(self, inputs: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        if self.bias is not None:
            inputs -= inputs.mean(axis=-1, keepdims=True)
        inputs *= jax.lax.rsqrt(jnp.square(inputs).mean(axis=-1, keepdims=True) + self.epsilon)
        inputs *= self.weight.astype(jnp.float32) + self.weight_offset
        return inputs if self.bias is None else inputs + self.bias


class Rotation(NamedTuple):
    """Rotary position embedding of the first `2 * half` dimensions of a head."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]

    def __call__(self, heads: Float[Array, "tokens kv_heads parts head_dim"]) -> Array:
        cos, sin, half = self.cos[:, None, None], self.sin[:, None, None], self.cos.shape[1]
        first, second, unrotated = jnp.split(heads, [half, 2 * half], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, unrotated], axis=-1)


class Heads(struct.PyTreeNode):
    """Attention's input: each key-value head's queries and then, if `has_keys`, its key and its value."""

    projected: Float[Array, "tokens kv_heads parts head_dim"]
    rotation: Rotation | None = None
    norms: tuple[Normalisation, Normalisation] | None = None  # RMSNorm of the queries, and of the keys.
    has_keys: bool = struct.field(pytree_node=False, default=True)
    # Attention sinks: a logit for each query head, which adds to the softmax's denominator only.
    sinks: Float[Array, "kv_heads group"] | None = None
    # Each key equals its value, so the pool is that of a `Latent` layer, which holds only the values.
    is_latent: bool = struct.field(pytree_node=False, default=False)

    @property
    def group_size(self) -> int:
        return self.projected.shape[2] - 2 * self.has_keys

    def compute_queries(self) -> Float[Array, "tokens kv_heads group head_dim"]:
        return self._transform(self.projected[:, :, : self.group_size], 0)

    def compute_keys_and_values(self) -> tuple[Float[Array, "tokens kv_heads head_dim"], ...]:
        return self._transform(self.projected[:, :, -2:-1], 1)[:, :, 0], self.projected[:, :, -1]

    def _transform(self, heads: Array, norm_index: int) -> Array:
        heads = heads.astype(jnp.float32)
        heads = self.norms[norm_index](heads) if self.norms else heads
        return self.rotation(heads) if self.rotation else heads


@dataclass(frozen=True)
class Scoring:
    """How a layer scores a key against a query."""

    scale: float
    window: int | None = None  # The sliding window: a query sees this many positions, its own included.
    softcap: float | None = None
    causal: bool = True


def apply_softcap(values: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(values / cap) if cap else values
