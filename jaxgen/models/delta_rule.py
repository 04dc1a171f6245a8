"""Gated DeltaNet (Yang et al., 2025): linear attention whose state follows the gated delta rule.

For each value head, with the decay a and the write strength b of a token:
    S <- a S;  S <- S + b k (v - k S)^T;  output = q S.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.cache.kinds import RecurrentState
from jaxgen.cache.paged import Pages
from jaxgen.kernels.operands import ACTIVATIONS, Normalisation
from jaxgen.kernels.recurrence import Recurrence, RecurrentRoute
from jaxgen.models.architecture import Architecture
from jaxgen.models.layers import FUSED, BoundMatmul, Hidden, Linear, Weight, resolve_activation

type State = Float[Array, "heads group key_dim value_dim"]
type Keys = Float[Array, "tokens heads key_dim"]
type Values = Float[Array, "tokens heads group value_dim"]
type Gates = Float[Array, "tokens heads group"]

_L2_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """The sizes of a layer. A head is a key head, with its group of value heads."""

    heads: int
    group_size: int
    key_dim: int
    value_dim: int
    kernel_size: int  # Of the causal convolution over the queries, keys and values.

    @property
    def channel_count(self) -> int:
        return 2 * self.key_dim + self.group_size * self.value_dim

    @property
    def cache(self) -> RecurrentState:
        """The matrices S, and the convolution's last inputs."""
        shapes = (self.group_size * self.key_dim, self.value_dim), (self.kernel_size - 1, self.channel_count)
        return RecurrentState(heads=self.heads, shapes=shapes)

    def create_module(self, arch: Architecture) -> "GatedDeltaNet":
        return GatedDeltaNet(arch, self)


class GatedDeltaNet(nnx.Module):
    def __init__(self, arch: Architecture, sizes: DeltaRule) -> None:
        self.sizes, self.epsilon = sizes, arch.norm_epsilon
        self.update = _Update(sizes, resolve_activation(arch))
        inputs, heads = ("qkv_inputs", arch.embed), ("heads", sizes.heads)
        group_width, options = sizes.group_size * sizes.value_dim, {"bias": False, "dtype": arch.dtype}
        # Each head's query, key, values and output gates, and then its logits of b and of a.
        self.qkv = Linear(inputs, heads, (FUSED, sizes.channel_count + group_width), **options)  # type: ignore[arg-type]
        self.decay_projection = Linear(inputs, heads, (FUSED, 2 * sizes.group_size), **options)  # type: ignore[arg-type]
        self.convolution = Weight(
            arch.dtype, heads, (FUSED, sizes.channel_count), (None, 1), (None, sizes.kernel_size)
        )
        self.decay_rate = Weight(arch.dtype, heads, (None, sizes.group_size))  # Its logarithm.
        self.decay_bias = Weight(arch.dtype, heads, (None, sizes.group_size))
        self.norm = Weight(arch.dtype, (None, sizes.value_dim))
        self.out = Linear(("out_inputs", sizes.heads * group_width), (None, arch.embed), **options)  # type: ignore[arg-type]

    def __call__(
        self, x: Hidden, norm: Normalisation | None, matmul: BoundMatmul, pages: Pages, route: RecurrentRoute
    ) -> tuple[Float[Array, "tokens inner"], Pages | Recurrence]:
        projected = matmul(x, self.qkv.projection, norm=norm).astype(jnp.float32)
        channels, output_gate = jnp.split(projected, [self.sizes.channel_count], axis=2)
        logits = matmul(x, self.decay_projection.projection, norm=norm).astype(jnp.float32)
        strength, decay = jnp.split(logits, 2, axis=2)
        log_decay = -jnp.exp(self.decay_rate()) * jax.nn.softplus(decay + self.decay_bias())
        inputs = channels, jax.nn.sigmoid(strength), log_decay
        outputs, new_pages = Recurrence(self.update, self.convolution()[:, :, 0], inputs, pages, route).run()
        outputs = Normalisation(self.norm(), None, self.epsilon)(outputs).reshape(output_gate.shape)
        return (outputs * jax.nn.silu(output_gate)).reshape(len(x), -1), new_pages


@dataclass(frozen=True)
class _Update:
    """A `recurrence.Update`. Tokens past `count` have b = 0 and log a = 0, so they leave S as it is."""

    sizes: DeltaRule
    activation: str

    def __call__(
        self,
        kernel: Float[Array, "heads channels kernel_size"],
        state: Pages,
        inputs: tuple[Float[Array, "tokens heads channels"], Gates, Gates],
        count: Int[Array, ""],
    ) -> tuple[Values, Pages]:
        sizes, (matrices, recent), (channels, strength, log_decay) = self.sizes, state, inputs
        history = jnp.concatenate([recent.swapaxes(0, 1), channels])
        mixed = sum(history[tap : tap + len(channels)] * kernel[..., tap] for tap in range(sizes.kernel_size))
        mixed = ACTIVATIONS[self.activation](jnp.asarray(mixed))
        queries, keys, values = jnp.split(mixed, [sizes.key_dim, 2 * sizes.key_dim], axis=2)
        outputs, updated = (apply_to_token if len(channels) == 1 else apply_to_chunk)(
            matrices.reshape(len(matrices), sizes.group_size, sizes.key_dim, -1),
            _normalise(queries) * sizes.key_dim**-0.5,
            _normalise(keys),
            values.reshape(*strength.shape, -1),
            strength,
            log_decay,
        )
        recent = jax.lax.dynamic_slice_in_dim(history, count, sizes.kernel_size - 1).swapaxes(0, 1)
        return outputs, (updated.reshape(matrices.shape), recent)


def _normalise(vectors: Keys) -> Keys:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + _L2_EPSILON)


def apply_to_token(
    state: State, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Values, State]:
    """The rule for one token, arranged so that one pass reads the state and another writes it."""
    query, key, decay = queries[0, :, None], keys[0, :, None], jnp.exp(log_decay[0, ..., None])
    by_query, by_key = jnp.unstack(_multiply(jnp.stack([query, key], axis=2), state), axis=2)
    correction = strength[0, ..., None] * (values[0] - decay * by_key)
    output = decay * by_query + (query * key).sum(axis=2, keepdims=True) * correction
    return output[None], decay[..., None] * state + key[..., None] * correction[:, :, None]


def apply_to_chunk(
    state: State, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Values, State]:
    """The chunkwise form. Each token's correction depends on the earlier ones, in a triangular system."""
    # From here on, arrays are [heads, group, tokens, ...], where the group may be broadcast.
    queries, keys, values, strength, log_decay = (
        jnp.moveaxis(array, 0, 2)
        for array in (
            queries[:, :, None],
            keys[:, :, None],
            values,
            strength[..., None],
            log_decay[..., None],
        )
    )
    elapsed = log_decay.cumsum(axis=2)
    decays = jnp.exp(jnp.where(jnp.tri(keys.shape[2], dtype=bool), elapsed - elapsed.mT, -jnp.inf))
    by_query, by_key = jnp.split(_multiply(jnp.concatenate([queries, keys], axis=2), state), 2, axis=2)
    corrections = jax.lax.linalg.triangular_solve(
        strength * decays * _multiply(keys, keys.mT),
        strength * (values - jnp.exp(elapsed) * by_key),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    outputs = jnp.exp(elapsed) * by_query + _multiply(decays * _multiply(queries, keys.mT), corrections)
    written = _multiply(keys.mT * decays[:, :, -1:], corrections)
    return jnp.moveaxis(outputs, 2, 0), jnp.exp(elapsed[:, :, -1:]) * state + written


def _multiply(left: Array, right: Array) -> Array:
    """`jnp.matmul` would broadcast by transposing the state. Rounding errors accumulate in that state."""
    left = jnp.broadcast_to(left, (*right.shape[:2], *left.shape[2:]))
    return jnp.matmul(left, right, precision="highest")
