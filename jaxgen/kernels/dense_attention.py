"""Differentiable attention with no KV cache, in plain XLA."""

import math

import jax
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen.kernels.operands import Heads, RelativeBias, Scoring
from jaxgen.kernels.softmax import PartialSoftmax, decode_nans, encode_nans

_QUERIES_PER_PASS = 512


class DenseRoute(struct.PyTreeNode):
    """Tokens in segments of equal length, which attend only within themselves. One can hold several rows."""

    positions: Int[Array, "segments length"]
    rows: Int[Array, "segments length"]


def compute_dense_attention(
    heads: Heads, route: DenseRoute, scoring: Scoring, relative_bias: RelativeBias, dtype: DTypeLike
) -> Float[Array, "tokens kv_heads group head_dim"]:
    segment_count, length = route.positions.shape
    block_size = length if length <= _QUERIES_PER_PASS else math.gcd(length, _QUERIES_PER_PASS)
    queries = heads.compute_queries()
    keys, values = (
        part.astype(dtype).reshape(segment_count, length, *part.shape[1:]).swapaxes(1, 2)
        for part in encode_nans(*heads.compute_keys_and_values())
    )

    @jax.checkpoint  # The scores are the largest residual that a gradient would keep.
    def attend_block(block: tuple[Array, Array, Array]) -> Array:
        block_queries, positions, rows = block
        distance = positions[..., None] - route.positions[:, None]
        is_visible = (rows[..., None] == route.rows[:, None]) & (route.positions[:, None] >= 0)
        is_visible &= (distance >= 0) | (not scoring.causal)
        softmax = PartialSoftmax.create_empty(block_queries, heads.sinks)
        return softmax.add_keys(
            block_queries, keys, values, is_visible, distance, scoring, relative_bias
        ).normalise()

    blocks = tuple(
        array.reshape(segment_count, -1, block_size, *array.shape[1:]).swapaxes(0, 1)
        for array in (queries, route.positions.ravel(), route.rows.ravel())
    )
    return decode_nans(jax.lax.map(attend_block, blocks).swapaxes(0, 1).reshape(queries.shape))
