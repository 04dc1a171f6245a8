"""The Hopper back end of `paged_attention`: it divides the work into page ranges, and merges their results.

Split-KV (Dao et al., 2023) fills the GPU when there are few rows. Cascade attention (Ye et al., 2024) reads
a prefix once for the adjacent rows that share it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxgen.cache.paged import NO_PAGE, BlockTable, Pages
from jaxgen.kernels import paged_attention as reference
from jaxgen.kernels.gpu.attention_kernel import WGMMA_ROWS, PageRanges, attend_tiles
from jaxgen.kernels.interface import AttentionMetadata
from jaxgen.kernels.operands import Heads, RelativeBias, Scoring
from jaxgen.kernels.softmax import MIN_SCORE, decode_nans
from jaxgen.kernels.tiles import Tiles

_TARGET_BLOCK_COUNT = 256  # About two for each multiprocessor.
_MAX_SPLIT_COUNT = 32
_MIN_SPLIT_PAGES = 2
_ROWS_PER_CASCADE_TILE = 4  # Provisions tiles. Smaller groups may find none, and then read their own pages.


class Work(struct.PyTreeNode):
    tiles: Tiles
    ranges: PageRanges
    is_causal: bool = struct.field(pytree_node=False)


class Plan(NamedTuple):
    reference: reference.Plan  # XLA drops the parts that no layer uses.
    table: BlockTable
    tiles: Tiles
    by_tile: AttentionMetadata  # Of each tile's first token, with the key count of its last.
    cascade: tuple[Work, Int[Array, "rows"]] | None  # With the number of pages that it covers for each row.


@dataclass(frozen=True, kw_only=True)
class HopperPagedAttention(reference.XlaPagedAttention):
    """It has the reference's page layout."""

    name = "Pallas Mosaic GPU (Hopper)"
    has_cascade_program = True
    group_size: int  # The most query heads for each key-value head.
    local_head_count: int  # Key-value heads on each device.
    interpret: bool = False

    def plan(self, metadata: AttentionMetadata) -> Plan:
        tiles = Tiles.from_rows(metadata, WGMMA_ROWS // self.group_size)
        by_tile = metadata.replace(
            positions=tiles.gather(metadata.positions)[:, 0],
            key_counts=tiles.gather(metadata.key_counts).max(axis=1),
            rows=tiles.gather(metadata.rows)[:, 0],
        )
        has_cascade = (
            metadata.use_cascade and metadata.is_decode and len(metadata.rows) == len(metadata.table)
        )
        cascade = self._plan_cascade(metadata) if has_cascade else None
        return Plan(super().plan(metadata), metadata.table, tiles, by_tile, cascade)

    def __call__(
        self, heads: Heads, pages: Pages, plan: Plan, scoring: Scoring, relative_bias: RelativeBias
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        if relative_bias is not None or not heads.group_size:
            return super().__call__(heads, pages, plan.reference, scoring, relative_bias)
        pages = self._store(heads, pages, plan.reference) if heads.has_keys else pages

        by_tile, first_page, shared = plan.by_tile, jnp.zeros_like(plan.by_tile.rows), None
        if scoring.window:
            first_page = jnp.maximum(by_tile.positions + 1 - scoring.window, 0) // self.page_size
        elif plan.cascade:
            shared, first_page = plan.cascade
        split_count = self._count_splits(len(by_tile.rows)) if by_tile.is_decode else 1
        own = Work(plan.tiles, self._split_pages(by_tile, first_page, split_count), by_tile.is_causal)

        queries = heads.compute_queries().astype(jnp.bfloat16)
        parts = [
            self._attend_ranges(queries, pages, plan.table, work, scoring) for work in (own, shared) if work
        ]
        outputs, logsumexps = map(jnp.concatenate, zip(*parts, strict=True))
        if heads.sinks is not None:  # A sink is one more range, whose output is zero.
            outputs = jnp.concatenate([outputs, jnp.zeros_like(outputs[:1])])
            sinks = jnp.broadcast_to(heads.sinks / math.log(2), logsumexps[:1].shape)
            logsumexps = jnp.concatenate([logsumexps, sinks])
        if len(outputs) > 1:
            weights = jax.nn.softmax(logsumexps * math.log(2), axis=0)[..., None]
            outputs = jnp.where(logsumexps[..., None] == MIN_SCORE, 0, weights * outputs).sum(
                axis=0, keepdims=True
            )
        return decode_nans(outputs[0].astype(jnp.float32)), pages

    def _attend_ranges(
        self, queries: Array, pages: Pages, table: BlockTable, work: Work, scoring: Scoring
    ) -> tuple[
        Float[Array, "splits tokens kv_heads group head_dim"], Float[Array, "splits tokens kv_heads group"]
    ]:
        tiles, group_size = work.tiles, queries.shape[2]
        row_count = tiles.size * group_size
        tiled = jax.lax.collapse(tiles.gather(queries).swapaxes(1, 2), 2, 4)
        tiled = jnp.pad(tiled, ((0, 0), (0, 0), (0, -row_count % 8), (0, 0)))

        @jax.custom_batching.sequential_vmap
        def run_kernel(*operands: Array) -> tuple[Array, Array]:
            options = {"group_size": group_size, "is_causal": work.is_causal, "interpret": self.interpret}
            return attend_tiles(*operands, scoring=scoring, **options)  # type: ignore[arg-type]

        def restore_tokens(result: Array, fill: float) -> Array:
            result = result[:, :, :, :row_count].reshape(
                *result.shape[:3], tiles.size, group_size, *result.shape[4:]
            )
            return jax.vmap(lambda split: tiles.scatter(split.swapaxes(1, 2), fill))(result)

        outputs, logsumexps = run_kernel(tiled, pages, table, work.ranges)
        return restore_tokens(outputs, 0), restore_tokens(logsumexps, MIN_SCORE)

    def _count_splits(self, tile_count: int) -> int:
        return min(max(_TARGET_BLOCK_COUNT // (tile_count * self.local_head_count), 1), _MAX_SPLIT_COUNT)

    def _split_pages(
        self, by_tile: AttentionMetadata, first_page: Int[Array, "tiles"], split_count: int
    ) -> PageRanges:
        last_page = jnp.minimum(-(-by_tile.key_counts // self.page_size), by_tile.table.shape[1])
        size = jnp.maximum(-((first_page - last_page) // split_count), _MIN_SPLIT_PAGES)[:, None]
        starts = first_page[:, None] + size * jnp.arange(split_count)
        constant = (
            array[:, None].repeat(split_count, 1)
            for array in (by_tile.rows, by_tile.positions, by_tile.key_counts)
        )
        return PageRanges(*constant, starts, jnp.minimum(last_page[:, None] - starts, size))  # type: ignore[call-arg]

    def _plan_cascade(self, metadata: AttentionMetadata) -> tuple[Work, Int[Array, "rows"]]:
        table, row_count = metadata.table, len(metadata.table)
        # Rows that have ended keep their pages until the host reads them, so they need not split a group.
        is_shared = (table == jnp.roll(table, 1, axis=0)) & (table != NO_PAGE)
        common = (
            jnp.cumprod(is_shared, axis=1).sum(axis=1).at[0].set(0)
        )  # Pages shared with the previous row.
        # A short prefix of all rows must not merge groups that each share a long one.
        follows = 2 * common > common.max()
        is_grouped = follows | jnp.roll(follows, -1)
        tile_count = -(-row_count // min(_ROWS_PER_CASCADE_TILE, WGMMA_ROWS // self.group_size))
        tiles = Tiles.from_segments(~follows, is_grouped, WGMMA_ROWS // self.group_size, tile_count)

        full_pages = jnp.where(metadata.positions >= 0, metadata.key_counts // self.page_size, table.shape[1])
        limits = jnp.minimum(jnp.where(follows, common, jnp.roll(common, -1)), full_pages)
        is_used = tiles.gather(metadata.positions, fill=-1).max(axis=1) >= 0
        page_counts = jnp.where(is_used, tiles.gather(limits, fill=table.shape[1]).min(axis=1), 0)
        by_tile = metadata.replace(
            positions=page_counts * 0,
            key_counts=page_counts * self.page_size,
            rows=tiles.gather(metadata.rows)[:, 0],
        )
        ranges = self._split_pages(by_tile, page_counts * 0, self._count_splits(-(-tile_count // 4)))
        return Work(tiles, ranges, is_causal=False), tiles.scatter(page_counts[:, None].repeat(tiles.size, 1))
