"""The masked, online softmax that XLA's paged and dense attention share (Milakov and Gimelshein, 2018)."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen.kernels.matmul import contract
from jaxgen.kernels.operands import RelativeBias, Scoring, apply_softcap

MIN_SCORE = -1e30  # Finite, so that a query with no visible key yields no NaN.
MAX_VALID_MAGNITUDE = 1e15  # No working model has keys or values near this.
POISON = 1e38


class PartialSoftmax(NamedTuple):
    """Attention over some of the keys, before the division by `total`."""

    max_score: Float[Array, "batch kv_heads queries group"]
    total: Float[Array, "batch kv_heads queries group"]
    weighted_values: Float[Array, "batch kv_heads queries group head_dim"]

    @classmethod
    def create_empty(
        cls,
        queries: Float[Array, "batch queries kv_heads group head_dim"],
        sinks: Float[Array, "kv_heads group"] | None,
    ) -> Self:
        """A sink counts as a first key, whose value is zero."""
        zeros = jnp.zeros_like(queries, jnp.float32).swapaxes(1, 2)
        max_score, total = (MIN_SCORE, 0) if sinks is None else (sinks[:, None], 1)
        return cls(zeros[..., 0] + max_score, zeros[..., 0] + total, zeros)

    def add_keys(
        self,
        queries: Float[Array, "batch queries kv_heads group head_dim"],
        keys: Float[Array, "batch kv_heads keys head_dim"],
        values: Float[Array, "batch kv_heads keys head_dim"],
        is_visible: Bool[Array, "batch queries keys"],
        distance: Int[Array, "batch queries keys"],
        scoring: Scoring,
        relative_bias: RelativeBias,
    ) -> Self:
        """`distance` is a query's position minus a key's."""
        scores = contract("nqhgd,nhkd->nhqgk", queries * scoring.scale, keys)
        scores = apply_softcap(scores, scoring.softcap)
        if relative_bias is not None:
            reach = relative_bias.shape[1] // 2
            scores += relative_bias[:, distance.clip(-reach, reach) + reach].swapaxes(0, 1)[:, :, :, None]
        if scoring.window:
            is_visible &= distance < scoring.window
        scores = jnp.where(is_visible[:, None, :, None], scores, -jnp.inf)

        max_score = jnp.maximum(self.max_score, scores.max(axis=-1))
        weights, correction = jnp.exp(scores - max_score[..., None]), jnp.exp(self.max_score - max_score)
        return type(self)(
            max_score,
            self.total * correction + weights.sum(axis=-1),
            self.weighted_values * correction[..., None] + contract("nhqgk,nhkd->nhqgd", weights, values),
        )

    def normalise(self) -> Float[Array, "batch queries kv_heads group head_dim"]:
        return (self.weighted_values / jnp.where(self.total == 0, 1, self.total)[..., None]).swapaxes(1, 2)


def encode_nans(keys: Array, values: Array) -> tuple[Array, Array]:
    """Replaces a NaN by a huge finite value, so that the KV cache is always finite.

    Kernels multiply masked slots by zero. A NaN there would reach other rows, through a reused page or a
    shared prefix, whereas this value fails only the tokens that see it.
    """
    is_valid = (jnp.abs(keys) < MAX_VALID_MAGNITUDE) & (jnp.abs(values) < MAX_VALID_MAGNITUDE)
    return jnp.where(is_valid, keys, 0), jnp.where(is_valid, values, POISON)


def decode_nans(outputs: Array) -> Array:
    """Restores the NaNs that `encode_nans` replaced."""
    return jnp.where(jnp.abs(outputs) < MAX_VALID_MAGNITUDE, outputs, jnp.nan)
