"""Runs a recurrent layer over packed tokens, with its state in pages.

A row's page in one column holds its state as of the last token that was written in that column. A full
column's page is thus a snapshot, which shared prefixes and beams use as they use a page of keys and values.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxgen.cache.kinds import RecurrentState
from jaxgen.cache.paged import NO_PAGE, BlockTable, Cache, Pages
from jaxgen.cache.tokens import Tokens
from jaxgen.sharding import constrain, partition

# `update(parameters, state, inputs, count) -> (outputs, state)` takes one row past the first `count` of some
# tokens. Inputs and outputs are [tokens, heads, ...], and the other arrays start with the heads.
type Update = Callable[[Any, Pages, Any, Int[Array, ""]], tuple[Array, Pages]]

_BY_HEAD, _BY_TOKEN = partition("pages", "heads"), partition("pages")
_MAX_ROWS_PER_PASS = 64  # Bounds the memory of the gathered states.


class RecurrentRoute(struct.PyTreeNode):
    positions: Int[Array, "tokens"]
    rows: Int[Array, "tokens"] | None  # As in `Tokens`.
    table: BlockTable  # Of width 0 if nothing is stored. Each of its rows then has a whole sequence.
    kind: RecurrentState = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)
    max_rows_per_pass: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, tokens: Tokens, cache: Cache, kind: RecurrentState) -> Self:
        # On a CPU, one row's state stays in the processor's cache, and empty slots cost nothing.
        row_count = 1 if cache.kernels.matmul.skips_padding else _MAX_ROWS_PER_PASS
        page_size = cache.kernels.attention.page_size
        return cls(tokens.positions, tokens.rows, cache.table, kind, cache.mesh, page_size, row_count)

    def find_pages(self, rows: Array, positions: Array) -> Array:
        """Returns NO_PAGE for a negative position."""
        pages = self.table.at[rows, positions // self.page_size].get(mode="fill", fill_value=NO_PAGE)
        return jnp.where(positions >= 0, pages, NO_PAGE)


class Recurrence(struct.PyTreeNode):
    """A layer's operands. After a step with draft tokens, it replaces `pages` until `commit_states`."""

    update: Update = struct.field(pytree_node=False)
    parameters: Any
    inputs: Any
    pages: Pages
    route: RecurrentRoute

    def run(self) -> tuple[Array, "Pages | Recurrence"]:
        """Returns each token's outputs, which are undefined for padding, and the layer's new pages."""
        route = self.route
        if not route.table.shape[1]:
            return self._run_whole_rows(), self.pages
        if route.rows is not None:
            return self._shard(Recurrence._run_prefill)
        counts = (route.positions.reshape(len(route.table), -1) >= 0).sum(axis=1)
        if len(route.positions) == len(route.table):
            return self._shard(Recurrence._run_step, counts, counts)
        return self._shard(Recurrence._run_step, counts, None)[0], self

    def commit(self, counts: Int[Array, "rows"]) -> Pages:
        """Returns the pages with each row's state after the first `counts` of its tokens."""
        return self._shard(Recurrence._run_step, counts, counts)[1]

    def _shard(self, function: Callable, *by_row: Array | None) -> tuple[Array, Pages]:
        mesh = self.route.mesh
        specs = self.replace(parameters=partition("heads"), inputs=_BY_HEAD, pages=_BY_HEAD, route=_BY_TOKEN)
        run_on_device = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(specs, *[_BY_TOKEN] * len(by_row)),
            out_specs=_BY_HEAD,
            check_vma=False,
        )
        outputs, pages = run_on_device(
            self.replace(inputs=constrain(self.inputs, mesh, "tokens", "heads")), *by_row
        )
        return constrain(outputs, mesh, "tokens", "heads"), pages

    def _run_prefill(self) -> tuple[Array, Pages]:
        """Takes one row's tokens in one column at a time, in order, so a row can follow another's prefix."""
        route, size = self.route, self.route.page_size
        positions, rows, is_live = route.positions, route.rows, route.positions >= 0
        assert rows is not None
        starts_tile = is_live & ((positions % size == 0) | (jnp.diff(rows, prepend=-1) != 0))
        (starts,) = jnp.nonzero(starts_tile, size=len(rows))
        counts = jax.ops.segment_sum(is_live.astype(int), starts_tile.cumsum() - 1, len(rows))
        sources, targets = (route.find_pages(rows[starts], positions[starts] - back) for back in (1, 0))
        inputs = jax.tree.map(lambda leaf: _pad_tokens(leaf, size), self.inputs)

        def run_tile(tile: Int[Array, ""], carry: tuple[Array, Pages]) -> tuple[Array, Pages]:
            outputs, pages = carry
            tokens = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, starts[tile], size), inputs)
            tile_outputs, state = self._advance(_read_states(pages, sources[tile]), tokens, counts[tile])
            outputs = jax.lax.dynamic_update_slice_in_dim(outputs, tile_outputs, starts[tile], 0)
            return outputs, _write_states(pages, targets[tile], state)

        carry = self._create_outputs(len(rows) + size), self.pages
        outputs, pages = jax.lax.fori_loop(0, starts_tile.sum(), run_tile, carry)
        return outputs[: len(rows)], pages

    def _run_step(self, counts: Int[Array, "rows"], stored_counts: Array | None) -> tuple[Array, Pages]:
        """Takes a few live rows at a time. Without `stored_counts`, it leaves the pages as they are."""
        route, row_count = self.route, len(counts)
        rows, first_positions = jnp.arange(row_count), route.positions.reshape(row_count, -1)[:, 0]
        sources = route.find_pages(rows, first_positions - 1)
        targets = route.find_pages(rows, jnp.where(counts > 0, first_positions + counts - 1, -1))
        inputs = jax.tree.map(lambda leaf: leaf.reshape(row_count, -1, *leaf.shape[1:]), self.inputs)
        blocks = jnp.argsort(counts == 0).reshape(-1, math.gcd(row_count, route.max_rows_per_pass))

        def run_block(number: Int[Array, ""], carry: tuple[Array, Pages]) -> tuple[Array, Pages]:
            (outputs, pages), block = carry, blocks[number]
            tokens = jax.tree.map(lambda leaf: leaf[block], inputs)
            block_outputs, states = jax.vmap(self._advance)(
                _read_states(pages, sources[block]), tokens, counts[block]
            )
            pages = pages if stored_counts is None else _write_states(pages, targets[block], states)
            return outputs.at[block].set(block_outputs), pages

        outputs = self._create_outputs(len(route.positions))
        carry = outputs.reshape(row_count, -1, *outputs.shape[1:]), self.pages
        outputs, pages = jax.lax.fori_loop(0, -(-(counts > 0).sum() // blocks.shape[1]), run_block, carry)
        return jax.lax.collapse(outputs, 0, 2), pages

    def _run_whole_rows(self) -> Array:
        """The differentiable form."""
        kind, size, row_count = self.route.kind, self.route.page_size, len(self.route.table)

        @jax.checkpoint
        def run_tile(state: Pages, tile: tuple[Any, Array]) -> tuple[Pages, Array]:
            return self._advance(state, tile[0], tile[1].sum())[::-1]

        def run_row(*row: Any) -> Array:
            length = len(row[1])
            tiles = jax.tree.map(
                lambda leaf: _pad_tokens(leaf, -length % size).reshape(-1, size, *leaf.shape[1:]), row
            )
            state = tuple(jnp.zeros((kind.heads, *shape), jnp.float32) for shape in kind.shapes)
            return jax.lax.collapse(jax.lax.scan(run_tile, state, tiles)[1], 0, 2)[:length]

        by_token = self.inputs, self.route.positions >= 0
        by_row = jax.tree.map(lambda leaf: leaf.reshape(row_count, -1, *leaf.shape[1:]), by_token)
        return jax.lax.collapse(jax.vmap(run_row)(*by_row), 0, 2)

    def _advance(self, state: Pages, inputs: Any, count: Int[Array, ""]) -> tuple[Array, Pages]:
        """Tokens past `count` are padding or another row's, so they may hold NaNs."""
        inputs = jax.tree.map(lambda leaf: _keep_where(jnp.arange(len(leaf)) < count, leaf), inputs)
        return self.update(self.parameters, state, inputs, count)

    def _create_outputs(self, token_count: int) -> Array:
        state, token = (
            jax.tree.map(lambda pool: pool[0], self.pages),
            jax.tree.map(lambda leaf: leaf[:1], self.inputs),
        )
        shape = jax.eval_shape(self._advance, state, token, 1)[0]
        return jnp.zeros((token_count, *shape.shape[1:]), shape.dtype)


def commit_states(cache: Cache, counts: Int[Array, "rows"]) -> Cache:
    """Ends a step with draft tokens, of whose tokens each row has accepted the first `counts`."""
    layers = (layer.commit(counts) if isinstance(layer, Recurrence) else layer for layer in cache.layers)
    return cache.replace(layers=tuple(layers))


def _read_states(pages: Pages, page_ids: Array) -> Pages:
    """NO_PAGE gives the state before a row's first token."""
    states = tuple(_keep_where(page_ids != NO_PAGE, pool.at[page_ids].get(mode="clip")) for pool in pages)
    return jax.lax.optimization_barrier(states)  # A read that is fused past the write would copy the pool.


def _write_states(pages: Pages, page_ids: Array, states: Pages) -> Pages:
    return tuple(pool.at[page_ids].set(state, mode="drop") for pool, state in zip(pages, states, strict=True))


def _keep_where(mask: Array, values: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, values.ndim)), values, 0)


def _pad_tokens(values: Array, count: int) -> Array:
    return jnp.pad(values, [(0, count)] + [(0, 0)] * (values.ndim - 1))
