"""Runs the attention back end on a mesh. Each device has its own heads of its attention group's tokens.

Everything that touches a pool runs under `shard_map`, because plain indexing would make XLA gather it.
"""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen.cache.kinds import LayerCache, RecurrentState, Retention, get_retention
from jaxgen.cache.paged import BlockTable, Cache, Pages, get_pool_axes
from jaxgen.cache.spec import ModelSpec
from jaxgen.cache.tokens import Tokens
from jaxgen.kernels.dense_attention import DenseRoute, compute_dense_attention
from jaxgen.kernels.interface import AttentionMetadata, Kernels, Matmul, PagedAttention
from jaxgen.kernels.operands import Heads, RelativeBias, Scoring
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.recurrence import RecurrentRoute
from jaxgen.sharding import constrain, count_shards, partition

type Queries = Float[Array, "tokens kv_heads group head_dim"]

_BY_HEAD, _BY_TOKEN = partition("pages", "heads"), partition("pages")


class PagedRoute(struct.PyTreeNode):
    plan: Any  # From `backend.plan`.
    mesh: Mesh = struct.field(pytree_node=False)
    backend: PagedAttention = struct.field(pytree_node=False)


type Route = PagedRoute | DenseRoute


def route(tokens: Tokens, cache: Cache, *, causal: bool = True) -> Route:
    """Computes where each token is stored and which keys it reads, once for all layers."""
    if cache.is_paged:
        return _plan_route(tokens, cache, cache.table, None, causal)
    shape = len(cache.table), -1
    rows = jnp.zeros_like(tokens.positions) if tokens.rows is None else tokens.rows
    return DenseRoute(tokens.positions.reshape(shape), rows.reshape(shape))


def route_layer(tokens: Tokens, cache: Cache, kind: LayerCache, *, causal: bool = True) -> Any:
    """Returns the route of the layers that keep `kind`. For `SharedPages`, pass the other layer's."""
    cache = cache.replace(table=cache.tables.get(get_retention(kind), cache.table))
    if isinstance(kind, RecurrentState):
        return RecurrentRoute.create(tokens, cache, kind)
    return route(tokens, cache, causal=causal)


def route_to_encoder(tokens: Tokens, cache: Cache) -> PagedRoute:
    """For cross-attention, in which each token reads all of its row's encoder output."""
    assert cache.encoder
    return _plan_route(tokens, cache, *cache.encoder, causal=False)


def _plan_route(
    tokens: Tokens, cache: Cache, table: BlockTable, row_lengths: Int[Array, "rows"] | None, causal: bool
) -> PagedRoute:
    backend = cache.kernels.attention

    @jax.shard_map(mesh=cache.mesh, in_specs=_BY_TOKEN, out_specs=_BY_TOKEN, check_vma=False)
    def plan_group(tokens: Tokens, table: BlockTable, row_lengths: Int[Array, "rows"] | None) -> Any:
        positions, is_decode = tokens.positions, tokens.rows is None
        rows = jnp.arange(len(table)).repeat(len(positions) // len(table)) if is_decode else tokens.rows
        lengths = tokens.lengths if row_lengths is None else row_lengths[rows]
        key_counts = positions + 1 if causal else jnp.where(positions >= 0, lengths, 0)  # type: ignore[arg-type]
        return backend.plan(
            AttentionMetadata(positions, key_counts, rows, table, is_decode, causal, cache.use_cascade)  # type: ignore[arg-type]
        )

    return PagedRoute(plan_group(tokens, table, row_lengths), cache.mesh, backend)


def attend(
    queries: Queries,
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"],
    pages: Pages,
    route: Route,
    scoring: Scoring,
    relative: RelativeBias = None,
) -> tuple[Queries, Pages]:
    """Stores the tokens' keys and values, then lets each token attend to its row so far."""
    projected = jnp.concatenate([queries, keys[:, :, None], values[:, :, None]], axis=2)
    return compute_attention(Heads(projected.astype(jnp.float32)), pages, route, scoring, relative)


def compute_attention(
    heads: Heads, pages: Pages, route: Route, scoring: Scoring, relative_bias: RelativeBias = None
) -> tuple[Queries, Pages]:
    if isinstance(route, DenseRoute):
        return compute_dense_attention(heads, route, scoring, relative_bias, pages[0].dtype), pages
    pool = partition(*route.backend.axes)
    head_specs = heads.replace(
        projected=_BY_HEAD, rotation=_BY_TOKEN, norms=partition(), sinks=partition("heads")
    )
    specs = head_specs, pool, _BY_TOKEN, partition("heads")

    @jax.shard_map(mesh=route.mesh, in_specs=specs, out_specs=(_BY_HEAD, pool), check_vma=False)
    def attend_on_device(heads: Heads, pages: Pages, plan: Any, bias: RelativeBias) -> tuple[Queries, Pages]:
        return route.backend(heads, pages, plan, scoring, bias)

    # Outside attention, a replica's devices hold all its tokens. Otherwise XLA might gather weights instead.
    heads = heads.replace(projected=constrain(heads.projected, route.mesh, "tokens", "heads"))
    attended, pages = attend_on_device(heads, pages, route.plan, relative_bias)
    return constrain(attended, route.mesh, "tokens", "heads"), pages


def copy_pages(
    cache: Cache,
    sources: Int[Array, "copies"],
    targets: Int[Array, "copies"],
    retention: Retention | None = None,
) -> Cache:
    """Copies pages in the layers of one block table. Each attention group has an equal share of the pairs."""
    backend, layers = cache.kernels.attention, list(cache.layers)
    indices = [
        index for index, kept in zip_longest(range(len(layers)), cache.retentions) if kept == retention
    ]
    pool = partition(*get_pool_axes(backend, retention))
    copy_on_device = jax.shard_map(
        backend.copy_pages,
        mesh=cache.mesh,
        in_specs=(pool, _BY_TOKEN, _BY_TOKEN),
        out_specs=pool,
        check_vma=False,
    )
    copied = copy_on_device(tuple(layers[index] for index in indices), sources, targets)
    for index, pages in zip(indices, copied, strict=True):
        layers[index] = pages
    return cache.replace(layers=tuple(layers))


def create_dense_cache(
    layer_count: int, dtype: DTypeLike, mesh: Mesh, matmul: Matmul, segment_count: int
) -> Cache:
    """Returns a cache that stores nothing, under which a forward pass takes a `DenseRoute`."""
    layers = ((jnp.zeros(0, dtype),),) * layer_count
    return Cache(layers, jnp.zeros((segment_count, 0), int), mesh, Kernels(matmul, XlaPagedAttention()))


def create_zeroed_layers(
    spec: ModelSpec,
    page_count: int,
    mesh: Mesh,
    backend: PagedAttention,
    bounded_counts: Mapping[Retention | None, int] | None = None,
) -> tuple[Pages, ...]:
    """Returns pools inside a program. An attention group has `page_count` pages, or its `bounded_counts`."""

    def create_pools(layer: ModelSpec, retention: Retention | None) -> Pages:
        total_count = count_shards(mesh, "pages") * (bounded_counts or {}).get(retention, page_count)
        pools = tuple(map(jnp.zeros_like, backend.get_layer_shapes(layer, total_count)))
        return constrain(pools, mesh, *get_pool_axes(backend, retention))

    return tuple(map(create_pools, spec.layer_specs, spec.retentions))
