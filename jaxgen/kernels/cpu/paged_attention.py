"""The CPU back end of `paged_attention`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen.cache.paged import Pages, round_up
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.cpu import attention_kernel as kernel
from jaxgen.kernels.cpu.ffi import call_kernel
from jaxgen.kernels.cpu.matmul import (
    BACKEND_NAME,
    choose_operand_dtype,
    describe_scratch,
    flatten_optional,
    get_norm_options,
)
from jaxgen.kernels.cpu.page_layout import PAGE_SIZE, TILE_WIDTH, Buffers
from jaxgen.kernels.cpu.simd import LANES
from jaxgen.kernels.cpu.store_kernel import AllocationBuffers, CopyBuffers, run_allocate, run_copy_pages
from jaxgen.kernels.interface import AttentionMetadata, PagedAttention
from jaxgen.kernels.operands import Heads, RelativeBias, Scoring

_NO_MATRIX = np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class NumbaPagedAttention(PagedAttention):
    name = BACKEND_NAME
    page_size = PAGE_SIZE

    def get_pool_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return _get_shapes(spec, page_count, part_count=2)

    def get_latent_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return _get_shapes(spec, page_count, part_count=1)

    def plan(self, metadata: AttentionMetadata) -> AttentionMetadata:
        return metadata

    def __call__(
        self,
        heads: Heads,
        pages: Pages,
        plan: AttentionMetadata,
        scoring: Scoring,
        relative_bias: RelativeBias,
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        token_count, head_count, _, head_dim = heads.projected.shape
        pool, scales = pages if len(pages) == 2 else (pages[0], np.zeros((0,) * 4, np.float32))
        width, operand_dtype = pool.shape[3] // PAGE_SIZE, choose_operand_dtype(pool.dtype)
        query_count, key_count = max(kernel.TILE_QUERIES, heads.group_size), kernel.BLOCK_PAGES * PAGE_SIZE
        query_norm, key_norm = heads.norms or (None, None)
        norm_dtype = query_norm.weight.dtype if query_norm else jnp.float32
        cos, sin = heads.rotation or (_NO_MATRIX, _NO_MATRIX)
        buffers = Buffers(
            heads.projected,
            pool,
            scales,
            plan.positions,
            plan.key_counts,
            plan.rows,
            plan.table,
            cos,
            sin,
            query_norm=flatten_optional(query_norm.weight if query_norm else None, norm_dtype),
            key_norm=flatten_optional(key_norm.weight if key_norm else None, norm_dtype),
            norm_options=get_norm_options(query_norm),
            relative_bias=_NO_MATRIX if relative_bias is None else relative_bias.astype(jnp.float32),
            scale=np.array([scoring.scale], np.float32),
            softcap=np.array([scoring.softcap or 0], np.float32),
            window=np.array([scoring.window or 2**30], np.int32),
            sinks=_NO_MATRIX if heads.sinks is None else heads.sinks,
            outputs=jax.ShapeDtypeStruct((token_count, head_count, heads.group_size, head_dim), jnp.float32),
            pages=_describe_array(pool),
            scales=_describe_array(scales),
            live_tokens=jax.ShapeDtypeStruct((token_count + 1,), jnp.int32),
            vectors=describe_scratch(2, width),
            converted=describe_scratch(2, width, dtype=pool.dtype),
            latent_keys=describe_scratch(
                *((PAGE_SIZE, width) if heads.is_latent else (0,)), dtype=pool.dtype
            ),
            queries=describe_scratch(query_count, width, dtype=operand_dtype),
            scores=describe_scratch(query_count, key_count),
            weights=describe_scratch(query_count, key_count, dtype=operand_dtype),
            sums=describe_scratch(query_count, width),
            totals=describe_scratch(query_count, LANES),
            max_scores=describe_scratch(query_count),
            runs=describe_scratch(query_count * kernel.BLOCK_PAGES, 5, dtype=jnp.int32),
        )
        aliases = {"old_pages": "pages"} | ({"old_scales": "scales"} if len(pages) == 2 else {})
        results = call_kernel(kernel.run_paged_attention, buffers, aliases)
        return results.outputs, (results.pages, results.scales)[: len(pages)]

    def allocate(self, shape: jax.ShapeDtypeStruct) -> Array:
        """Unlike zeros, pages that are never used take no memory."""
        return call_kernel(run_allocate, AllocationBuffers(shape)).pool

    def copy_pages(
        self, layers: tuple[Pages, ...], sources: Int[Array, "copies"], targets: Int[Array, "copies"]
    ) -> tuple[Pages, ...]:
        def copy_in_pool(pool: Array) -> Array:
            buffers = CopyBuffers(pool, sources, targets, _describe_array(pool))
            return call_kernel(run_copy_pages, buffers, {"old_pool": "pool"}).pool

        return jax.tree.map(copy_in_pool, layers)


def _get_shapes(spec: ModelSpec, page_count: int, part_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    parts, width = (page_count, spec.kv_heads, part_count), round_up(spec.head_dim, TILE_WIDTH)
    scales = (jax.ShapeDtypeStruct((*parts, PAGE_SIZE), jnp.float32),) * spec.int8_cache
    return jax.ShapeDtypeStruct((*parts, PAGE_SIZE * width), spec.storage_dtype), *scales


def _describe_array(array: Array | np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
