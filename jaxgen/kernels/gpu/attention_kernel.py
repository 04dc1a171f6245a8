"""Paged attention on Hopper, in Pallas Mosaic GPU.

A block attends for one key-value head of one query tile, over a range of one row's pages. It returns a
log-sum-exp beside its output, so that several ranges can be merged. Ranges are data, so an empty tile
reads no page.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxgen.cache.paged import BlockTable, Pages
from jaxgen.kernels.operands import Scoring, apply_softcap
from jaxgen.kernels.softmax import MIN_SCORE

WGMMA_ROWS = 64
_STAGE_COUNT = 2
_LOG2_E = math.log2(math.e)


class PageRanges(NamedTuple):
    """Query `q` of a tile is at `first_position + q // group_size`."""

    row: Int[Array, "tiles splits"]
    first_position: Int[Array, "tiles splits"]
    key_count: Int[Array, "tiles splits"]  # Masks keys in place of the position, if attention is not causal.
    first_page: Int[Array, "tiles splits"]
    page_count: Int[Array, "tiles splits"]


class _PageStream(NamedTuple):
    """The keys or the values, with their scales if they are 8-bit, and the stages that they are copied to."""

    pool_refs: tuple[Any, ...]
    smems: list[Any]
    barriers: Any


def attend_tiles(
    queries: Float[Array, "tiles kv_heads tile_rows head_dim"],
    pages: Pages,
    table: BlockTable,
    ranges: PageRanges,
    *,
    scoring: Scoring,
    group_size: int,
    is_causal: bool,
    interpret: bool,
) -> tuple[
    Float[Array, "splits tiles kv_heads tile_rows head_dim"], Float[Array, "splits tiles kv_heads 64"]
]:
    """Returns the outputs, which are undefined for an empty range, and their base-2 log-sum-exps."""
    keys, values, *scales = pages
    (tile_count, head_count, tile_rows, head_dim), page_size = queries.shape, keys.shape[2]
    split_count, last_page = ranges.row.shape[1], len(keys) - 1
    score_shape, output_shape = (WGMMA_ROWS, page_size), (WGMMA_ROWS, head_dim)

    def run_paged_attention_block(query_ref: Any, table_ref: Any, ranges_ref: Any, *refs: Any) -> None:
        pool_refs, (output_ref, logsumexp_ref, *scratch) = refs[: len(pages)], refs[len(pages) :]
        query_smem, weight_smem, query_barrier, key_buffers, value_buffers, *dequantised_smem = scratch
        key_stream, value_stream = (
            _PageStream(pool_refs[::2], *key_buffers),
            _PageStream(pool_refs[1::2], *value_buffers),
        )
        tile, head, split = map(jax.lax.axis_index, ("tile", "head", "split"))
        row, first_position, key_count, first_page, page_count = (
            ranges_ref[tile, split, field] for field in range(len(PageRanges._fields))
        )

        def prefetch_page(stream: _PageStream, index: Any, stage: Any) -> None:
            @pl.when(index < page_count)
            def _() -> None:
                page = jnp.minimum(table_ref[row, first_page + index], last_page)
                for pool_ref, smem in zip(stream.pool_refs, stream.smems, strict=True):
                    plgpu.copy_gmem_to_smem(
                        pool_ref.at[page, head], smem.at[stage], stream.barriers.at[stage]
                    )

        def wait_for_page(stream: _PageStream, stage: Any) -> Any:
            plgpu.barrier_wait(stream.barriers.at[stage])
            if not scales:
                return stream.smems[0].at[stage]
            vectors = plgpu.load(stream.smems[0].at[stage], layout=plgpu.Layout.WGMMA)
            scale = plgpu.load(stream.smems[1].at[stage], layout=plgpu.Layout.WGMMA.reduce(1))
            dequantised = vectors.astype(jnp.float32) * _broadcast_rows(scale, vectors.shape)
            dequantised_smem[0][...] = dequantised.astype(queries.dtype)
            plgpu.commit_smem()
            return dequantised_smem[0]

        def mask_scores(scores: Array, first_key: Array) -> Array:
            query, slot = (
                plgpu.broadcasted_iota(jnp.int32, score_shape, axis, layout=plgpu.Layout.WGMMA)
                for axis in (0, 1)
            )
            if not is_causal:
                return jnp.where(slot < key_count - first_key, scores, MIN_SCORE)
            # Scaled by `group_size`, which spares a division.
            distance = query - (slot + (first_key - first_position)) * group_size
            scores = jnp.where(distance >= 0, scores, MIN_SCORE)
            return (
                jnp.where(distance < scoring.window * group_size, scores, MIN_SCORE)
                if scoring.window
                else scores
            )

        def add_page(index: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, max_score, total = carry
            stage = jax.lax.rem(index, jnp.int32(_STAGE_COUNT))
            scores = _multiply(query_smem, wait_for_page(key_stream, stage).transpose((1, 0)), score_shape)
            prefetch_page(key_stream, index + _STAGE_COUNT, stage)
            if scoring.softcap:
                scores = apply_softcap(scores * scoring.scale, scoring.softcap) * _LOG2_E
            else:
                scores *= scoring.scale * _LOG2_E
            scores = mask_scores(scores, (first_page + index) * page_size)

            new_max = jnp.maximum(max_score, scores.max(axis=1))
            correction, weights = (
                jnp.exp2(max_score - new_max),
                jnp.exp2(scores - _broadcast_rows(new_max, score_shape)),
            )
            weight_smem[...] = weights.astype(queries.dtype)
            plgpu.commit_smem()

            page_output = _multiply(weight_smem, wait_for_page(value_stream, stage), output_shape)
            prefetch_page(value_stream, index + _STAGE_COUNT, stage)
            output = output * _broadcast_rows(correction, output_shape) + page_output
            return output, new_max, total * correction + weights.sum(axis=1)

        def fill_rows(value: float) -> Array:
            return plgpu.layout_cast(jnp.full(WGMMA_ROWS, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

        @pl.when(page_count <= 0)
        def _() -> None:
            logsumexp_ref[split, tile, head] = fill_rows(MIN_SCORE)

        @pl.when(page_count > 0)
        def _() -> None:
            # Rows past `tile_rows` stay uninitialised. Rows are independent, and those are never written out.
            tile_smem = query_smem.at[pl.ds(0, tile_rows)]
            plgpu.copy_gmem_to_smem(query_ref.at[tile, head], tile_smem, query_barrier)
            for stage in range(_STAGE_COUNT):
                prefetch_page(key_stream, stage, stage)
                prefetch_page(value_stream, stage, stage)
            plgpu.barrier_wait(query_barrier)

            zeros = plgpu.layout_cast(jnp.zeros(output_shape, jnp.float32), plgpu.Layout.WGMMA)
            # Above a masked score, so that a query with no visible key in a page gives it no weight.
            carry = zeros, fill_rows(MIN_SCORE / 2), fill_rows(1e-30)
            output, max_score, total = jax.lax.fori_loop(0, page_count, add_page, carry)
            query_smem[...] = (output * _broadcast_rows(1 / total, output_shape)).astype(queries.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile_smem, output_ref.at[split, tile, head])
            logsumexp_ref[split, tile, head] = max_score + jnp.log(total) * _LOG2_E
            plgpu.wait_smem_to_gmem(0)

    page_smems = [_allocate_tile((_STAGE_COUNT, page_size, head_dim), keys.dtype)]
    page_smems += [plgpu.SMEM((_STAGE_COUNT, page_size), jnp.float32)] * bool(scales)
    page_buffers = page_smems, plgpu.Barrier(num_arrivals=len(page_smems), num_barriers=_STAGE_COUNT)
    range_fields = jnp.stack(jnp.broadcast_arrays(*ranges), axis=-1)
    return plgpu.kernel(
        run_paged_attention_block,
        out_type=(
            jax.ShapeDtypeStruct((split_count, *queries.shape), queries.dtype),
            jax.ShapeDtypeStruct((split_count, tile_count, head_count, WGMMA_ROWS), jnp.float32),
        ),
        scratch_types=[
            *(_allocate_tile(shape, queries.dtype) for shape in (output_shape, score_shape)),
            *(plgpu.Barrier(), page_buffers, page_buffers),
            *[_allocate_tile((page_size, head_dim), queries.dtype)] * bool(scales),
        ],
        grid=(split_count, tile_count, head_count),
        grid_names=("split", "tile", "head"),
        compiler_params=plgpu.CompilerParams(
            approx_math=not scoring.softcap
        ),  # A cap magnifies tanh's error.
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(queries, table, range_fields, keys, values, *(scale.squeeze(-1) for scale in scales))


def _allocate_tile(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    swizzle = min(128, shape[-1] * dtype.itemsize)
    transforms = plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _multiply(left_smem: Any, right_smem: Any, shape: tuple[int, int]) -> Array:
    def run_wgmma(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left_smem, right_smem)
        return accumulator[...]

    return pl.run_scoped(run_wgmma, plgpu.ACC(shape, jnp.float32))


def _broadcast_rows(by_row: Array, shape: tuple[int, ...]) -> Array:
    return jax.lax.broadcast_in_dim(by_row, shape, [0])
