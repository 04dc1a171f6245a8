"""Builds and fills the pure function's KV cache. Adjacent rows with equal prompts share pages and prefill."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxgen.cache.paged import NO_PAGE, Cache, count_pages, get_table_width
from jaxgen.cache.tokens import Tokens
from jaxgen.decode.encoder import Sources, encode_sources
from jaxgen.decode.page_rings import choose_rings
from jaxgen.decode.rows import Embeddings, find_leaders
from jaxgen.decode.step import prefill
from jaxgen.kernels.attend import copy_pages, create_zeroed_layers
from jaxgen.kernels.interface import Kernels
from jaxgen.models.protocol import Model
from jaxgen.sharding import count_shards


def prefill_cache(
    model: Model,
    kernels: Kernels,
    mesh: Mesh,
    tokens: Int[Array, "rows buffer"],
    lengths: Int[Array, "rows"],
    embeddings: Embeddings,
    sources: Sources | None,
    chunk_size: int,
) -> Cache:
    """`tokens` has a row for each beam, and `embeddings` and `sources` have one for each search."""
    (row_count, buffer_length), group_count = tokens.shape, count_shards(mesh, "pages")
    page_size = kernels.attention.page_size
    local_count, width = row_count // group_count, count_pages(buffer_length, page_size)
    source_width = count_pages(sources.tokens.shape[1], page_size) if sources else 0
    page_count = local_count * width + (len(sources.tokens) // group_count * source_width if sources else 0)

    table = jnp.arange(row_count)[:, None] % local_count * width + jnp.arange(width)
    table = jnp.pad(
        table, ((0, 0), (0, get_table_width(buffer_length, page_size) - width)), constant_values=NO_PAGE
    )
    spec = model.spec
    rings = choose_rings(spec.retentions, local_count, width, chunk_size, page_size)
    layers = create_zeroed_layers(
        spec, page_count, mesh, kernels.attention, {ring.retention: ring.page_count for ring in rings}
    )
    retentions = tuple(
        kept if any(kept == ring.retention for ring in rings) else None for kept in spec.retentions
    )
    cache = Cache(layers, table, mesh, kernels, retentions=retentions)
    if sources:  # The decoder's prompt is then one token, which the first step stores.
        return encode_sources(model, cache, sources, local_count * width, source_width)

    row_embeddings = None if embeddings is None else embeddings.repeat(row_count // len(embeddings), axis=0)
    leaders = find_leaders((tokens, lengths, row_embeddings), group_count)
    is_leader, stored_length = leaders == jnp.arange(row_count), jnp.maximum(lengths - 1, 0)
    token_counts = stored_length * is_leader
    cache = cache.replace(
        bounded_tables={
            ring.retention: ring.build_prefill_table(token_counts, table.shape[1]) for ring in rings
        }
    )
    cache = _prefill_rows(model, cache, tokens, row_embeddings, token_counts, chunk_size)

    bounded_tables = {ring.retention: ring.build_table(row_count, table.shape[1]) for ring in rings}
    for ring in rings:  # A row overwrites its ring, so it cannot share that.
        own = ring.build_table(row_count, ring.size)
        targets = jnp.where(is_leader[:, None], NO_PAGE, own)
        cache = copy_pages(cache, own[leaders].ravel(), targets.ravel(), ring.retention)

    open_column = stored_length // page_size
    open_pages = table[jnp.arange(row_count), open_column]
    cache = copy_pages(cache, open_pages[leaders], jnp.where(is_leader, NO_PAGE, open_pages))
    return cache.replace(
        table=jnp.where(jnp.arange(table.shape[1]) < open_column[:, None], table[leaders], table),
        bounded_tables=bounded_tables,
    )


def _prefill_rows(
    model: Model,
    cache: Cache,
    token_ids: Int[Array, "rows buffer"],
    embeddings: Embeddings,
    token_counts: Int[Array, "rows"],
    chunk_size: int,
) -> Cache:
    """Packs each group's prompts on the device, so that their padding costs nothing."""
    sizes = token_counts.reshape(count_shards(cache.mesh, "pages"), -1)
    (group_count, local_count), ends = sizes.shape, sizes.cumsum(axis=1)

    def prefill_chunk(number: Int[Array, ""], cache: Cache) -> Cache:
        index = number * chunk_size + jnp.arange(chunk_size)
        local_rows = jnp.minimum((index[:, None] >= ends[:, None]).sum(axis=-1), local_count - 1)
        offsets = jnp.take_along_axis(ends - sizes, local_rows, axis=1)
        positions = jnp.where(index < ends[:, -1:], index - offsets, -1).ravel()
        rows = (local_rows + local_count * jnp.arange(group_count)[:, None]).ravel()
        vectors = None if embeddings is None else embeddings[rows, positions]
        tokens = Tokens(
            token_ids[rows, positions], positions, local_rows.ravel(), token_counts[rows] + 1, vectors
        )
        return prefill(model, cache, tokens)

    return jax.lax.fori_loop(0, -(-ends[:, -1].max() // chunk_size), prefill_chunk, cache)
