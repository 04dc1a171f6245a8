"""The reference `paged_attention`, in plain XLA. Its work follows the live pages, not the pool's size."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen.cache.paged import BlockTable, Pages
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.interface import AttentionMetadata, PagedAttention
from jaxgen.kernels.operands import Heads, RelativeBias, Scoring
from jaxgen.kernels.quantised import quantise
from jaxgen.kernels.softmax import MAX_VALID_MAGNITUDE, PartialSoftmax, decode_nans, encode_nans
from jaxgen.kernels.tiles import Tiles

_MAX_TILE_TOKENS = 64
_TOKENS_PER_PASS = 512
_PAGES_PER_PASS = 4


class Plan(NamedTuple):
    page_ids: Int[Array, "tokens"]
    slots: Int[Array, "tokens"]
    tiles: Tiles
    positions: Int[Array, "tiles size"]
    key_counts: Int[Array, "tiles size"]
    tables: BlockTable  # One row for each tile.


@dataclass(frozen=True)
class XlaPagedAttention(PagedAttention):
    """A pool is keys and values, each [pages, kv_heads, slots, head_dim], and their scales if 8-bit.

    A latent's pool has only the values.
    """

    name = "XLA"

    def get_pool_shapes(self, spec: ModelSpec, page_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        slots = (page_count, spec.kv_heads, self.page_size)
        vectors = (jax.ShapeDtypeStruct((*slots, spec.head_dim), spec.storage_dtype),) * 2
        return vectors + (jax.ShapeDtypeStruct((*slots, 1), jnp.float32),) * (
            2 * (spec.storage_dtype.itemsize == 1)
        )

    def plan(self, metadata: AttentionMetadata) -> Any:
        tiles = Tiles.from_rows(metadata, _MAX_TILE_TOKENS)
        positions, key_counts, rows = map(
            tiles.gather, (metadata.positions, metadata.key_counts, metadata.rows)
        )
        page_ids, slots = metadata.find_slots(self.page_size)
        return Plan(page_ids, slots, tiles, positions, key_counts, metadata.table[rows[:, 0]])

    def __call__(
        self, heads: Heads, pages: Pages, plan: Any, scoring: Scoring, relative_bias: RelativeBias
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        pages = self._store(heads, pages, plan) if heads.has_keys else pages
        if not heads.group_size:
            return heads.compute_queries(), pages
        return decode_nans(self._attend(heads, pages, plan, scoring, relative_bias)), pages

    def _store(self, heads: Heads, pages: Pages, plan: Plan) -> Pages:
        parts: tuple[Array, ...] = encode_nans(*heads.compute_keys_and_values())
        parts = parts[1:] if heads.is_latent else parts
        if pages[0].dtype.itemsize == 1:
            vectors, scales = zip(*(quantise(part, pages[0].dtype) for part in parts), strict=True)
            parts = vectors + scales
        page_count, head_count, page_size, _ = pages[0].shape
        page_ids = jnp.minimum(plan.page_ids, page_count)[:, None]
        # XLA scatters whole rows of a matrix in place. With more axes it would transpose the pool.
        rows = (page_ids * head_count + jnp.arange(head_count)) * page_size + plan.slots[:, None]
        return tuple(
            jax.lax.collapse(pool, 0, 3)
            .at[rows]
            .set(part.astype(pool.dtype), mode="drop")
            .reshape(pool.shape)
            for pool, part in zip(pages, parts, strict=True)
        )

    def _attend(
        self, heads: Heads, pages: Pages, plan: Plan, scoring: Scoring, relative_bias: RelativeBias
    ) -> Array:
        """Reads a few tiles and a few pages at a time, which bounds the memory of scores and padding."""
        queries = heads.compute_queries()
        token_indices = plan.tiles.gather(jnp.arange(len(queries)), fill=len(queries))
        batch_size = min(max(_TOKENS_PER_PASS // plan.tiles.size, 1), len(token_indices))
        keys_per_pass = _PAGES_PER_PASS * self.page_size

        def attend_tiles(batch: Int[Array, ""], outputs: Array) -> Array:
            tokens, positions, key_counts, tables = (
                jax.lax.dynamic_slice_in_dim(array, batch * batch_size, batch_size)
                for array in (token_indices, plan.positions, plan.key_counts, plan.tables)
            )
            tile_queries = queries.at[tokens].get(mode="fill", fill_value=0)

            def add_pages(step: Int[Array, ""], softmax: PartialSoftmax) -> PartialSoftmax:
                columns = step * _PAGES_PER_PASS + jnp.arange(_PAGES_PER_PASS)
                keys, values = _gather_pages(pages, tables.take(columns, axis=1, mode="clip"))
                key_indices = step * keys_per_pass + jnp.arange(keys_per_pass)
                is_visible = key_indices < key_counts[..., None]
                values = jnp.where(is_visible.any(axis=1)[:, None, :, None], values, 0)
                distance = positions[..., None] - key_indices
                return softmax.add_keys(
                    tile_queries, keys, values, is_visible, distance, scoring, relative_bias
                )

            first_step, step_count = jnp.int32(0), -(-key_counts.max() // keys_per_pass)
            if scoring.window:
                first_position = jnp.where(key_counts > 0, positions, key_counts.max()).min()
                first_step = jnp.maximum(first_position + 1 - scoring.window, 0) // keys_per_pass
            empty = PartialSoftmax.create_empty(tile_queries, heads.sinks)
            softmax = jax.lax.fori_loop(first_step, step_count, add_pages, empty)
            return outputs.at[tokens].set(softmax.normalise(), mode="drop")

        batch_count = -(-len(token_indices) // batch_size)
        return jax.lax.fori_loop(0, batch_count, attend_tiles, jnp.zeros_like(queries))


def _gather_pages(pages: Pages, page_ids: Int[Array, "tiles pages"]) -> list[Array]:
    """Returns keys and values, each [tiles, kv_heads, pages * slots, head_dim]."""
    page_count, head_count = pages[0].shape[:2]
    rows = jnp.minimum(page_ids, page_count - 1)[:, None] * head_count + jnp.arange(head_count)[:, None]
    parts = [jax.lax.collapse(jax.lax.collapse(pool, 0, 2)[rows], 2, 4) for pool in pages]
    if pages[0].dtype.itemsize == 1:
        pairs = zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)
        parts = [(vectors.astype(jnp.float32) * scales).astype(jnp.bfloat16) for vectors, scales in pairs]
    if len(parts) == 1:  # A latent. As in `encode_nans`, an invalid token's key is zero.
        return [jnp.where(jnp.abs(parts[0]) < MAX_VALID_MAGNITUDE, parts[0], 0), parts[0]]
    return parts
