"""Constrained decoding: walks each row's automaton on the device, and masks the tokens that it forbids."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxgen.text.patterns.automaton import (
    DEAD,
    EDGE_SIZE,
    GUARDED_MASK_COUNT,
    MAX_LISTED_TOKENS,
    MaskSetField,
    StateField,
)
from jaxgen.text.patterns.nfa import COUNTER_COUNT, FIRST_TOKEN_SYMBOL, STRING_COUNTER, Action
from jaxgen.transforms.base import History, Logits, Request, Stage, Transform, match_ids, pad_ids, static
from jaxgen.transforms.grammar_tables import GrammarTables, TableAllocator
from jaxgen.transforms.length import EndOfSequence

type Mask = UInt8[Array, "rows bytes"]  # A bit for each token, laid out as in `Automaton`.

# An edge is found in two rounds, so a state can have the square of this many.
_BYTE_SEARCH_WIDTH, _TOKEN_SEARCH_WIDTH = 16, 512


class _Cursor(NamedTuple):
    offset: Int[Array, "rows"]  # Of the row's automaton in the tables. 0 for a row with no constraint.
    state: Int[Array, "rows"]
    counters: Int[Array, "rows counters"]
    eos_ids: Int[Array, "rows count"]


class Grammar(Transform):
    """Allows only the tokens that can lead to a match, and EOS only at a match.

    At a match, EOS gets the probability of every token that does not continue it. A match that nothing can
    continue always ends the row: by EOS, even below `min_new_tokens`, or as a stop if there is no EOS.
    """

    stage = Stage.GRAMMAR
    count: int = static(4)
    tables: GrammarTables | None = None
    allocator: TableAllocator | None = static(None)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return cls(EndOfSequence.create_for(request).count) if request.automaton else None

    def load_tables(self, requests: Iterable[Request], mesh: Mesh) -> Self:
        automata = {request.automaton.key: request.automaton for request in requests if request.automaton}
        if not automata:
            return self
        allocator = self.allocator or TableAllocator()
        return self.replace(tables=allocator.load_automata(self.tables, automata, mesh), allocator=allocator)

    def options(self, request: Request) -> tuple:
        if not request.automaton or not self.allocator:
            return 0, DEAD, pad_ids((), self.count)
        eos_ids = pad_ids(dict.fromkeys(request.config.eos_token_id or ()), self.count)
        return self.allocator.get_offset(request.automaton), request.automaton.start, eos_ids

    def start(self, options: tuple[Array, Array, Array], history: History) -> _Cursor:
        offset, state, eos_ids = options
        return _Cursor(offset, state, jnp.zeros((len(state), COUNTER_COUNT), jnp.int32), eos_ids)

    def apply(self, cursor: _Cursor, logits: Logits, history: History) -> Logits:
        if self.tables is None:
            return logits
        is_active = (cursor.offset > 0) & (history.generated >= 0)
        mask = jnp.where(is_active[:, None], self._compute_mask(cursor), 0xFF)
        # Without the barrier, XLA would compute each byte again for each of its eight tokens.
        mask = jax.lax.optimization_barrier(mask)
        eos_id, eos_logit = self._compute_ending(cursor, logits, mask, is_active)
        masked = jnp.where(_unpack_bits(mask, logits.shape[1]), logits, -jnp.inf)
        return jnp.where(match_ids(eos_id[:, None], logits), eos_logit[:, None], masked)

    def update(self, cursor: _Cursor, token: Int[Array, "rows"], history: History) -> _Cursor:
        if self.tables is None:
            return cursor
        table, is_active = history.table, (cursor.offset > 0) & (history.generated >= 0)
        target = self._follow_edge(cursor, FIRST_TOKEN_SYMBOL + token, _TOKEN_SEARCH_WIDTH)
        has_token_edge = is_active & (target != DEAD)
        piece = table.pieces[token].astype(jnp.int32)
        size = jnp.where(is_active & ~has_token_edge & ~table.special[token], table.sizes[token], 0)

        def read_byte(index: Int[Array, ""], cursor: _Cursor) -> _Cursor:
            target = self._follow_edge(cursor, piece[:, index], _BYTE_SEARCH_WIDTH)
            cursor = cursor._replace(state=jnp.where(index < size, target, cursor.state))
            action = jnp.where(index < size, self._read_state(cursor, StateField.ACTION), Action.NONE)[
                :, None
            ]
            is_selected = self._read_state(cursor, StateField.COUNTER)[:, None] == jnp.arange(COUNTER_COUNT)
            counted = jnp.where(action == Action.RESET, 0, cursor.counters + (action == Action.INCREMENT))
            return cursor._replace(counters=jnp.where(is_selected, counted, cursor.counters))

        cursor = cursor._replace(state=jnp.where(has_token_edge, target, cursor.state))
        return jax.lax.fori_loop(0, size.max(), read_byte, cursor)

    def finished(self, cursor: _Cursor, history: History) -> Bool[Array, "rows"] | bool:
        return self.tables is not None and self._is_complete(cursor) & (cursor.eos_ids[:, 0] < 0)

    def _is_complete(self, cursor: _Cursor) -> Bool[Array, "rows"]:
        is_accepting = self._read_state(cursor, StateField.IS_ACCEPTING) > 0
        return is_accepting & (self._read_state(cursor, StateField.EDGE_COUNT) == 0)

    def _compute_mask(self, cursor: _Cursor) -> Mask:
        """Returns the tokens that continue each row's text."""
        assert self.tables
        masks, rows = self.tables.masks, jnp.arange(len(cursor.state))[:, None]
        mask_set_size = MaskSetField.GUARDS + GUARDED_MASK_COUNT
        mask_set = self._read_record(cursor, self._read_state(cursor, StateField.MASK_SET), mask_set_size)
        guards = self._read_record(cursor, mask_set[:, MaskSetField.GUARDS :], 2 * COUNTER_COUNT)
        (minimums, maximums), counters = jnp.split(guards, 2, axis=-1), cursor.counters[:, None]
        passes = ((minimums <= counters) & (counters <= maximums)).all(axis=-1)
        guarded = jnp.zeros((len(rows), masks.shape[1]), jnp.uint8)
        for index in range(GUARDED_MASK_COUNT):
            guarded |= jnp.where(passes[:, index, None], masks[mask_set[:, MaskSetField.MASKS + index]], 0)
        mask = guarded & self._mask_long_tokens(cursor, mask_set[:, MaskSetField.LIMIT])
        detours = masks[mask_set[:, MaskSetField.DETOUR_MASK]]
        mask |= detours & self._mask_long_tokens(cursor, mask_set[:, MaskSetField.DETOUR_LIMIT])

        # A state with a list of tokens has empty masks, so adding their bits sets them.
        tokens = self._read_record(cursor, self._read_state(cursor, StateField.TOKENS), MAX_LISTED_TOKENS)
        is_listed = jnp.arange(MAX_LISTED_TOKENS) < self._read_state(cursor, StateField.TOKEN_COUNT)[:, None]
        columns, bits = _locate_bits(tokens, is_listed, masks.shape[1])
        mask = mask.at[rows, columns].add(bits)
        # An EOS that is ordinary text still ends the row. Its ids are distinct, so subtracting clears them.
        columns, bits = _locate_bits(cursor.eos_ids, cursor.eos_ids >= 0, masks.shape[1])
        return mask.at[rows, columns].subtract(mask[rows, columns] & bits)

    def _mask_long_tokens(self, cursor: _Cursor, limit: Int[Array, "rows"]) -> Mask:
        """Returns the tokens whose characters keep the string's counter within `limit`."""
        assert self.tables
        bound = (limit - cursor.counters[:, STRING_COUNTER] + 1).clip(0, 0xFF).astype(jnp.uint8)[:, None]
        planes = self.tables.character_counts.reshape(8, -1)
        bits = [jnp.where(planes[bit] < bound, jnp.uint8(1 << bit), jnp.uint8(0)) for bit in range(8)]
        return functools.reduce(jnp.bitwise_or, bits)

    def _compute_ending(
        self,
        cursor: _Cursor,
        logits: Logits,
        mask: Mask,
        is_active: Bool[Array, "rows"],
    ) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
        """Returns each row's likeliest EOS, or -1 if it cannot end, and the logit of ending."""
        eos_logits = jnp.where(
            cursor.eos_ids >= 0, jnp.take_along_axis(logits, cursor.eos_ids, axis=1), -jnp.inf
        )
        eos_id = jnp.take_along_axis(cursor.eos_ids, eos_logits.argmax(axis=1)[:, None], axis=1)[:, 0]
        is_complete = self._is_complete(cursor)
        is_accepting = is_active & (self._read_state(cursor, StateField.IS_ACCEPTING) > 0)
        has_option = is_accepting & ~is_complete & (eos_logits.max(axis=1) != -jnp.inf)
        # Most steps have no row that may both end and continue, and skip this pass over the logits.
        mass = jax.lax.cond(
            has_option.any(),
            lambda: jax.nn.logsumexp(
                jnp.where(_unpack_bits(mask, logits.shape[1]), -jnp.inf, logits), axis=1
            ),
            lambda: jnp.zeros(len(logits), logits.dtype),
        )
        return jnp.where(has_option | (is_active & is_complete), eos_id, -1), jnp.where(is_complete, 0, mass)

    def _follow_edge(self, cursor: _Cursor, symbol: Int[Array, "rows"], width: int) -> Int[Array, "rows"]:
        """Returns the state after `symbol`, or DEAD. It searches the first `width ** 2` edges."""
        first = self._read_state(cursor, StateField.EDGES)
        count, index = self._read_state(cursor, StateField.EDGE_COUNT), jnp.zeros_like(first)
        for stride in (width, 1):
            candidates = index[:, None] + stride * jnp.arange(1, width)
            lows = self._read_words(cursor, first[:, None] + EDGE_SIZE * candidates)
            index += stride * ((candidates < count[:, None]) & (lows <= symbol[:, None])).sum(axis=1)
        low, high, target = self._read_record(cursor, first + EDGE_SIZE * index, EDGE_SIZE).T
        return jnp.where((count > 0) & (low <= symbol) & (symbol <= high), target, DEAD)

    def _read_state(self, cursor: _Cursor, field: StateField) -> Int[Array, "rows"]:
        return self._read_words(cursor, cursor.state + field)

    def _read_record(
        self, cursor: _Cursor, offsets: Int[Array, "rows ..."], size: int
    ) -> Int[Array, "rows ... size"]:
        return self._read_words(cursor, offsets[..., None] + jnp.arange(size))

    def _read_words(self, cursor: _Cursor, offsets: Int[Array, "rows ..."]) -> Int[Array, "rows ..."]:
        assert self.tables
        starts = jnp.expand_dims(cursor.offset, range(1, offsets.ndim))
        return self.tables.pages.ravel().at[starts + offsets].get(mode="clip", wrap_negative_indices=False)


def _locate_bits(
    tokens: Int[Array, "rows count"], is_valid: Bool[Array, "rows count"], size: int
) -> tuple[Array, Array]:
    """Returns each token's byte in a mask of `size` bytes, and its bit there, or 0 where it is not valid."""
    bits, columns = jnp.divmod(tokens * is_valid, size)
    return columns, (is_valid << bits).astype(jnp.uint8)


def _unpack_bits(mask: Mask, vocab: int) -> Bool[Array, "rows vocab"]:
    """Ids past the mask have no token, and are masked by the step itself."""
    bits = jnp.hstack([mask & (1 << bit) for bit in range(8)])[:, :vocab]
    return jnp.pad(bits, ((0, 0), (0, vocab - bits.shape[1]))) > 0
