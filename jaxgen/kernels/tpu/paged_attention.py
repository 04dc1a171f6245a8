"""The TPU back end of `paged_attention`: JAX's ragged paged attention kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float, Int

from jaxgen.cache.paged import BlockTable, Pages, round_up
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.interface import AttentionMetadata, PagedAttention
from jaxgen.kernels.operands import Heads, RelativeBias, Scoring
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.softmax import decode_nans, encode_nans
from jaxgen.kernels.tpu import limits


class Plan(NamedTuple):
    page_ids: Int[Array, "tokens"]
    slots: Int[Array, "tokens"]
    # The rows that have tokens come first, because the kernel takes no empty one.
    lengths: Int[Array, "rows"]
    table: BlockTable
    token_ends: Int[Array, "rows"]
    row_count: Int[Array, "1"]


@dataclass(frozen=True)
class RaggedPagedAttention(PagedAttention):
    """Keys and values alternate in one array: [pages, slots, 2 * kv_heads, padded head_dim].

    Queries and the table are padded to whole blocks. The kernel's block sizes then depend only on the model,
    so the check at load compiles the same blocks as every later program.
    """

    name = "Pallas ragged paged attention"
    axes = ("pages", None, "heads")
    kernel: Callable[..., Array] = ragged_paged_attention
    max_table_entries: int = 2**17  # In one call of the kernel. A larger table takes several.
    vmem_limit_bytes: int = 12 * 2**20

    def get_pool_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        shape = page_count, self.page_size, 2 * spec.kv_heads, round_up(spec.head_dim, limits.LANES)
        return (jax.ShapeDtypeStruct(shape, spec.cache_dtype),)

    def plan(self, metadata: AttentionMetadata) -> Plan:
        positions, rows, row_count = metadata.positions, metadata.rows, len(metadata.table)
        # In a decode step, padding keeps its index. In a prefill, all of it is at the end.
        is_counted = (positions >= 0) | metadata.is_decode
        sizes = jax.ops.segment_sum(is_counted.astype(int), rows, row_count)
        starts = jax.ops.segment_min(jnp.where(positions >= 0, positions, 2**30), rows, row_count)
        lengths = jnp.where(starts < 2**30, starts, 0) + jnp.maximum(sizes, 1)
        order = jnp.argsort(sizes == 0, stable=True)
        return Plan(
            *metadata.find_slots(self.page_size),
            lengths=lengths[order],
            table=_pad_axis(metadata.table[order], 1, limits.LANES),
            token_ends=sizes[order].cumsum(),
            row_count=(sizes > 0).sum(keepdims=True),
        )

    def __call__(
        self, heads: Heads, pages: Pages, plan: Plan, scoring: Scoring, relative_bias: RelativeBias
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        (pool,), (row_count, width), queries = pages, plan.table.shape, heads.compute_queries()
        if heads.has_keys:
            alternating = jnp.stack(encode_nans(*heads.compute_keys_and_values()), axis=2).astype(pool.dtype)
            alternating = _pad_axis(jax.lax.collapse(alternating, 1, 3), 2, limits.LANES)
            pool = pool.at[plan.page_ids, plan.slots].set(alternating, mode="drop")

        flat_queries = _pad_axis(jax.lax.collapse(queries, 1, 3).astype(pool.dtype), 2, limits.LANES)
        flat_queries = _pad_axis(flat_queries, 0, limits.QUERIES_PER_BLOCK)
        token_count, head_count, head_dim = flat_queries.shape
        keys_per_block = limits.choose_keys_per_block(
            head_count, queries.shape[1], head_dim, self.vmem_limit_bytes
        )
        outputs, token_indices = jnp.zeros_like(flat_queries), jnp.arange(token_count)[:, None, None]
        rows_per_call = max(self.max_table_entries // width, 1)
        for first in range(0, row_count, rows_per_call):
            rows, start = slice(first, first + rows_per_call), plan.token_ends[first - 1] if first else 0
            ends = plan.token_ends[rows]
            attended = self.kernel(
                jnp.roll(flat_queries, -start, axis=0),
                pool,
                plan.lengths[rows],
                plan.table[rows].clip(max=len(pool) - 1),
                jnp.pad(jnp.maximum(ends - start, 1), (1, 0)),
                (plan.row_count - first).clip(1, len(ends)),
                sm_scale=scoring.scale,
                sliding_window=scoring.window,
                soft_cap=scoring.softcap,
                num_kv_pages_per_block=keys_per_block // self.page_size,
                num_queries_per_block=limits.QUERIES_PER_BLOCK,
                vmem_limit_bytes=self.vmem_limit_bytes,
            )
            is_covered = (token_indices >= start) & (token_indices < ends[-1])
            outputs = jnp.where(is_covered, jnp.roll(attended, start, axis=0), outputs)
        outputs = outputs[: len(queries), :, : queries.shape[-1]].astype(jnp.float32)
        return decode_nans(outputs).reshape(queries.shape), (pool,)


def choose_tpu_attention(
    specs: Sequence[ModelSpec], tensor: int, tpu_version: str | None
) -> tuple[PagedAttention, str | None]:
    """Returns the back end for all of `specs`, and the reason if it is the fallback."""
    tpu = limits.get_tpu_info(tpu_version)
    for spec in specs:
        if reason := limits.find_unsupported_feature(spec, tensor, RaggedPagedAttention.page_size, tpu):
            return XlaPagedAttention(), reason
    return RaggedPagedAttention(
        max_table_entries=limits.get_max_table_entries(tpu), vmem_limit_bytes=limits.get_vmem_limit(tpu)
    ), None


def _pad_axis(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, -size % multiple if index == axis else 0) for index, size in enumerate(array.shape)]
    return jnp.pad(array, widths)
