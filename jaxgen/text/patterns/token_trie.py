"""Finds the tokens that a state allows, by walking the vocabulary's trie through the automaton in Numba."""

import functools
import re
from typing import Any, NamedTuple

import numba
import numpy as np

from jaxgen.text.patterns.automaton import MAX_LISTED_TOKENS
from jaxgen.text.patterns.nfa import STRING_COUNTER, UNBOUNDED, Action
from jaxgen.text.vocabulary import Vocabulary

GUARD_BITS = 20  # A group's key holds up to three states whose counter checks its tokens must pass.
_MAX_GROUPS = 256
_ESCAPE = re.compile(rb"\\(u.{0,4}|.?)", re.DOTALL)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_RESET, _INCREMENT, _CHECK = int(Action.RESET), int(Action.INCREMENT), int(Action.CHECK)


class TokenTrie(NamedTuple):
    """Nodes are in depth-first order, without the root. Special tokens are left out."""

    symbols: np.ndarray  # [nodes]
    depths: np.ndarray  # [nodes] From 1.
    subtree_ends: np.ndarray  # [nodes]
    first_tokens: np.ndarray  # [nodes + 1] Indices into `tokens`. Several ids may have the same bytes.
    tokens: np.ndarray  # [tokens] Sorted by their bytes.
    character_counts: np.ndarray  # [vocab, padded to 8] What a token adds to a JSON string, up to a quote.


class StateTables(NamedTuple):
    targets: np.ndarray  # [states, 256] -1 where there is no edge.
    actions: np.ndarray  # [states]
    counters: np.ndarray  # [states]
    max_counts: np.ndarray  # [states] The most characters that still let a counted string be completed.


class TokenGroups(NamedTuple):
    """The tokens of one state, grouped by what they demand of the counters."""

    guards: np.ndarray  # [groups]
    length_limits: np.ndarray  # [groups] For the string's counter plus the token's character count.
    sizes: np.ndarray  # [groups]
    shortest: np.ndarray  # [groups] The bytes of the group's shortest token.
    first_tokens: np.ndarray  # [groups, MAX_LISTED_TOKENS]
    masks: np.ndarray  # [groups, bytes] Filled only for a group that has more tokens than are listed.

    @classmethod
    def allocate(cls, mask_size: int) -> "TokenGroups":
        return cls(
            *np.zeros((4, _MAX_GROUPS), np.int64),
            np.zeros((_MAX_GROUPS, MAX_LISTED_TOKENS), np.int32),
            np.zeros((_MAX_GROUPS, mask_size), np.uint8),
        )  # type: ignore[call-arg]


@functools.lru_cache(4)
def get_token_trie(vocabulary: Vocabulary) -> TokenTrie:
    pieces = vocabulary.pieces
    usable = (token for token, piece in enumerate(pieces) if piece and token not in vocabulary.special)
    tokens = sorted(usable, key=pieces.__getitem__)
    text = np.frombuffer(b"".join([pieces[token] for token in tokens]), np.uint8)
    offsets = np.cumsum([0, *[len(pieces[token]) for token in tokens]])
    counts = [
        len(
            (_ESCAPE.sub(b"x", piece) if b"\\" in piece else piece)
            .partition(b'"')[0]
            .translate(None, _CONTINUATION_BYTES)
        )
        for piece in pieces
    ]
    padded_counts = np.pad(np.minimum(counts, 0xFE).astype(np.uint8), (0, -len(counts) % 8))
    return TokenTrie(*_build_nodes(text, offsets), np.array(tokens, np.int32), padded_counts)  # type: ignore[call-arg]


@numba.njit(cache=True, nogil=True)
def _build_nodes(text: Any, offsets: Any) -> tuple[Any, Any, Any, Any]:
    symbols = np.empty(len(text), np.uint8)
    depths, ends = np.empty(len(text), np.int32), np.empty(len(text), np.int32)
    first_tokens, path = np.empty(len(text) + 1, np.int32), np.empty(len(text), np.int32)
    node_count = path_length = 0
    for index in range(len(offsets)):
        start = offsets[index]
        size = offsets[index + 1] - start if index + 1 < len(offsets) else 0  # The last pass closes the path.
        shared = 0
        while shared < size and shared < path_length and symbols[path[shared]] == text[start + shared]:
            shared += 1
        for depth in range(shared, path_length):
            ends[path[depth]] = node_count
        for depth in range(shared, size):
            symbols[node_count], depths[node_count] = text[start + depth], depth + 1
            first_tokens[node_count], path[depth] = index, node_count
            node_count += 1
        path_length = size
    first_tokens[node_count] = len(offsets) - 1
    return symbols[:node_count], depths[:node_count], ends[:node_count], first_tokens[: node_count + 1]


def group_tokens(
    trie: TokenTrie, tables: StateTables, start: int, groups: TokenGroups, path: np.ndarray
) -> int:
    """Fills `groups` for the state `start`, and returns their number. `path` is scratch, [depths, 6]."""
    return _group_tokens(*trie, *tables, start, *groups, path)


# Numba dispatches on plain arrays far faster than on tuples of them.
@numba.njit(cache=True, nogil=True, error_model="numpy")
def _group_tokens(
    symbols: Any, depths: Any, subtree_ends: Any, first_tokens: Any, tokens: Any, character_counts: Any,
    targets: Any, actions: Any, counters: Any, max_counts: Any, start: int,
    guards: Any, length_limits: Any, sizes: Any, shortest: Any, listed: Any, masks: Any, path: Any,
) -> int:  # fmt: skip
    # For each depth: the state; its guard; bits for the counters that were reset, and for those changed;
    # the characters read of the current string; and the most that the first string may have had before.
    path[0, 0], path[0, 1], path[0, 2], path[0, 3], path[0, 4], path[0, 5] = (
        start,
        0,
        0,
        0,
        0,
        max_counts[start],
    )
    is_counted, mask_size = max_counts[start] < UNBOUNDED, np.uint32(masks.shape[1])
    group_count = group = node = 0
    while node < len(symbols):
        depth = depths[node]
        state = targets[path[depth - 1, 0], symbols[node]]
        if state < 0:
            node = subtree_ends[node]
            continue
        guard, reset, changed = path[depth - 1, 1], path[depth - 1, 2], path[depth - 1, 3]
        characters, room = path[depth - 1, 4], path[depth - 1, 5]
        action, bit, is_allowed = actions[state], 1 << counters[state], True
        if action == _RESET:
            reset, changed = reset | bit, changed | bit
            characters = 0 if counters[state] == STRING_COUNTER else characters
        elif action == _INCREMENT and counters[state] == STRING_COUNTER:
            characters += 1
        elif action == _INCREMENT or action == _CHECK:  # noqa: SIM109 (a tuple is slower to compile)
            # The device checks the counters as they were before the token, which holds only in these cases.
            is_allowed = (
                not (changed if action == _INCREMENT else reset) & bit and not guard >> 2 * GUARD_BITS
            )
            guard, changed = guard << GUARD_BITS | (state + 1), changed | bit
        if max_counts[state] < UNBOUNDED:
            if reset & 1 << STRING_COUNTER:
                is_allowed = is_allowed and characters <= max_counts[state]
            elif max_counts[state] - characters < room:
                room = max_counts[state] - characters
        if not is_allowed:
            node = subtree_ends[node]
            continue
        path[depth, 0], path[depth, 1], path[depth, 2] = state, guard, reset
        path[depth, 3], path[depth, 4], path[depth, 5] = changed, characters, room

        for index in range(first_tokens[node], first_tokens[node + 1]):
            token = tokens[index]
            limit = room + character_counts[token] if is_counted else UNBOUNDED
            if group == group_count or guards[group] != guard or length_limits[group] != limit:
                group = 0
                while group < group_count and (guards[group] != guard or length_limits[group] != limit):
                    group += 1
                if group == len(guards):
                    continue
                if group == group_count:
                    guards[group], length_limits[group], sizes[group], shortest[group] = (
                        guard,
                        limit,
                        0,
                        depth,
                    )
                    group_count += 1
            size = sizes[group]
            sizes[group] = size + 1
            if depth < shortest[group]:
                shortest[group] = depth
            if size < MAX_LISTED_TOKENS:
                listed[group, size] = token
                continue
            if size == MAX_LISTED_TOKENS:
                for column in range(mask_size):
                    masks[group, column] = 0
                for earlier in listed[group]:
                    masks[group, earlier % mask_size] |= 1 << earlier // mask_size
            masks[group, np.uint32(token) % mask_size] |= 1 << np.uint32(token) // mask_size
        node += 1
    return group_count
