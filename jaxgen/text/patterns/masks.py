"""Computes which tokens each state allows, and packs the result into an `Automaton`."""

import hashlib
import weakref

import numpy as np

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.automaton import (
    EDGE_SIZE,
    GUARDED_MASK_COUNT,
    MAX_LISTED_TOKENS,
    Automaton,
    MaskSetField,
    StateField,
    get_mask_size,
)
from jaxgen.text.patterns.nfa import (
    COUNTER_COUNT,
    FIRST_TOKEN_SYMBOL,
    STRING_COUNTER,
    UNBOUNDED,
    Action,
    CounterDfa,
)
from jaxgen.text.patterns.token_trie import (
    GUARD_BITS,
    StateTables,
    TokenGroups,
    get_token_trie,
    group_tokens,
)
from jaxgen.text.vocabulary import Vocabulary

MAX_MASKS = 8192

_shared_masks: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()


def build_automaton(source: CounterDfa, vocabulary: Vocabulary, start: int = 0) -> Automaton:
    return _AutomatonBuilder(source, vocabulary).build(start)


class _AutomatonBuilder:
    def __init__(self, source: CounterDfa, vocabulary: Vocabulary) -> None:
        self._dfa, self._countings = source
        self._trie, self._tables = get_token_trie(vocabulary), _build_state_tables(source)
        self._mask_size = get_mask_size(len(vocabulary.pieces))
        self._groups = TokenGroups.allocate(self._mask_size)
        self._path = np.zeros((vocabulary.longest_piece + 1, 6), np.int64)
        self._words = [0] * len(StateField) * (len(self._dfa) + 1)  # The states come first, after DEAD.
        self._offsets: dict[tuple[int, ...], int] = {}
        self._masks: dict[bytes, np.ndarray] = {}
        self._mask_indices: dict[bytes, int] = {}
        self._mask_sets: set[int] = set()

    def build(self, start: int) -> Automaton:
        self._add_mask(np.zeros(self._mask_size, np.uint8))
        self._words[StateField.MASK_SET] = empty_mask_set = self._add_mask_set(UNBOUNDED, UNBOUNDED, 0, [])
        for state, edges in enumerate(self._dfa.edges):
            tokens, mask_set = self._describe_tokens(state)
            edge_words = tuple(word for low, high, to in edges for word in (low, high, _get_state_offset(to)))
            action, counter, *_ = self._countings[state] or (Action.NONE, 0)
            self._words[_get_state_offset(state) : _get_state_offset(state + 1)] = (
                self._add_record(edge_words),
                len(edge_words) // EDGE_SIZE,
                self._add_record(tuple(tokens)),
                len(tokens),
                mask_set or empty_mask_set,
                self._dfa.accepting[state],
                action,
                counter,
            )
        words = np.array(self._words, np.int32)
        mask_fields = np.add.outer(
            sorted(self._mask_sets), range(MaskSetField.DETOUR_MASK, MaskSetField.GUARDS)
        )
        key = hashlib.sha256(b"".join([words.tobytes(), *self._masks])).digest()
        return Automaton(
            key,
            _get_state_offset(start),
            words,
            self._masks,
            mask_fields.ravel(),
            self._trie.character_counts,
        )

    def _describe_tokens(self, state: int) -> tuple[list[int], int | None]:
        """Returns a list of tokens if they are few and depend on no counter, or else a mask set."""
        groups, edges = self._groups, self._dfa.edges[state]
        count = group_tokens(self._trie, self._tables, state, groups, self._path)
        tokens = [
            symbol - FIRST_TOKEN_SYMBOL
            for low, high, _ in edges
            for symbol in range(max(low, FIRST_TOKEN_SYMBOL), high + 1)
        ]
        if not count and len(tokens) <= MAX_LISTED_TOKENS:
            return tokens, None
        if count == 1 and not tokens and not groups.guards[0]:  # By far the most common case.
            limit, size = int(groups.length_limits[0]), groups.sizes[0]
            if size > MAX_LISTED_TOKENS:
                return [], self._add_mask_set(
                    limit, limit, 0, [(self._add_mask(groups.masks[0]), self._add_guard(0))]
                )
            if limit == UNBOUNDED:
                return groups.first_tokens[0, :size].tolist(), None
        return [], self._merge_groups(count, self._pack_tokens(tokens))

    def _merge_groups(self, count: int, unguarded: np.ndarray) -> int:
        """Merges the groups of the last walk into a mask set. Merging only ever tightens a limit."""
        groups = self._groups
        guards, limits, sizes, shortest = (field[:count].tolist() for field in groups[:4])
        # The byte that starts the shortest completion keeps its exact limit, so a row never has a dead end.
        order = sorted(range(count), key=lambda group: (shortest[group], -limits[group], -sizes[group]))
        main_limit = limits[order[0]] if order else UNBOUNDED
        masks, detours, detour_limit = {self._add_guard(0): unguarded}, np.zeros_like(unguarded), UNBOUNDED
        for group in order:
            mask, guard = groups.masks[group], self._add_guard(guards[group])
            if sizes[group] <= MAX_LISTED_TOKENS:
                mask = self._pack_tokens(groups.first_tokens[group, : sizes[group]])
            if limits[group] < main_limit and not guards[group]:
                detours, detour_limit = detours | mask, min(detour_limit, limits[group])
            elif limits[group] >= main_limit and (guard in masks or len(masks) < GUARDED_MASK_COUNT):
                masks[guard] = masks.get(guard, 0) | mask
        guarded = [(self._add_mask(mask), guard) for guard, mask in masks.items()]
        return self._add_mask_set(main_limit, detour_limit, self._add_mask(detours), guarded)

    def _pack_tokens(self, tokens: list[int] | np.ndarray) -> np.ndarray:
        mask = np.zeros(self._mask_size, np.uint8)
        bits, columns = np.divmod(np.asarray(tokens, int), self._mask_size)
        np.bitwise_or.at(mask, columns, (1 << bits).astype(np.uint8))
        return mask

    def _add_mask(self, mask: np.ndarray) -> int:
        if (digest := hashlib.sha256(mask.data).digest()) not in self._masks:
            if len(self._masks) == MAX_MASKS:
                raise JaxgenError(f"The constraint exceeds the limit of {MAX_MASKS:,} distinct token masks.")
            self._mask_indices[digest] = len(self._masks)
            self._masks[digest] = _shared_masks.setdefault(digest, mask.copy())
        return self._mask_indices[digest]

    def _add_guard(self, guard: int) -> int:
        minimums, maximums = [0] * COUNTER_COUNT, [UNBOUNDED] * COUNTER_COUNT
        while guard:
            guard, state = divmod(guard, 1 << GUARD_BITS)
            counting = self._countings[state - 1]
            assert counting
            (minimums if counting.action == Action.CHECK else maximums)[counting.counter] = counting.bound
        return self._add_record((*minimums, *maximums))

    def _add_mask_set(
        self, limit: int, detour_limit: int, detour_mask: int, guarded: list[tuple[int, int]]
    ) -> int:
        masks, guards = zip(*guarded, *[(0, 0)] * (GUARDED_MASK_COUNT - len(guarded)), strict=True)
        # Its words are rewritten on upload, so the tag keeps it apart from equal records of other types.
        self._mask_sets.add(
            offset := self._add_record((limit, detour_limit, detour_mask, *masks, *guards, -1))
        )
        return offset

    def _add_record(self, words: tuple[int, ...]) -> int:
        if words not in self._offsets:
            self._offsets[words] = len(self._words)
            self._words += words
        return self._offsets[words]


def _get_state_offset(state: int) -> int:
    return (state + 1) * len(StateField)


def _build_state_tables(source: CounterDfa) -> StateTables:
    targets = np.full((len(source.dfa), FIRST_TOKEN_SYMBOL), -1, np.int32)
    actions, counters, max_counts = np.zeros((3, len(targets)), np.int32)
    max_counts[:] = UNBOUNDED
    for state, (edges, counting) in enumerate(zip(source.dfa.edges, source.countings, strict=True)):
        for low, high, target in edges:
            targets[state, low : high + 1] = target
        if counting:
            actions[state], counters[state] = counting.action, counting.counter
            if (
                counting.counter == STRING_COUNTER
                and counting.action != Action.CHECK
                and counting.bound < UNBOUNDED
            ):
                max_counts[state] = counting.bound - counting.distance
    return StateTables(targets, actions, counters, max_counts)
