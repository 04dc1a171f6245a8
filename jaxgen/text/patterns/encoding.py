"""Turns an automaton over code points into one over bytes: plain UTF-8, or the inside of a JSON string."""

import functools
import json
from collections.abc import Callable, Iterator

from jaxgen.text.patterns.characters import intersect_ranges, list_ranges, merge_ranges, negate_ranges
from jaxgen.text.patterns.dfa import Dfa, Ranges, compute_distances
from jaxgen.text.patterns.nfa import END, EPSILON, START, STRING_COUNTER, Action, Counting, Fragment

type Spelling = tuple[Ranges, ...]  # The bytes allowed at each position of a character's encoding.

_CONTROLS: Ranges = ((0, 0x1F),)
_ESCAPED = merge_ranges(_CONTROLS + list_ranges('"\\'))
_UNESCAPED, _NON_ASCII = negate_ranges(_ESCAPED), negate_ranges(((0, 0x7F),))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_HEX = "0123456789abcdef"


def encode_text(dfa: Dfa) -> Fragment:
    fragment = Fragment()
    for state in _add_characters(fragment, dfa, _spell_utf8, START, EPSILON, None):
        fragment.add_edge(state, EPSILON, END)
    return fragment


def encode_json_string(
    dfa: Dfa, maximum: Counting | None = None, minimum: Counting | None = None
) -> Fragment:
    """Matches the quoted string. With `maximum`, its characters are counted; `minimum` guards its end."""
    fragment = Fragment()
    closed = fragment.add_state(minimum)
    fragment.add_edge(closed, EPSILON, END)
    for state in _add_characters(fragment, dfa, _spell_json, START, ord('"'), maximum):
        fragment.add_edge(state, ord('"'), closed)
    return fragment


def _add_characters(
    fragment: Fragment,
    dfa: Dfa,
    spell: Callable[[Ranges], list[Spelling]],
    source: int,
    opening_symbol: int,
    counting: Counting | None,
) -> list[int]:
    """Adds `dfa` after an edge from `source`, and returns the accepting states."""
    distances = compute_distances(dfa)

    def add_state(action: Action, distance: int) -> int:
        return fragment.add_state(
            counting and Counting(action, STRING_COUNTER, counting.bound, distance, counting.source)
        )

    states = [add_state(Action.INCREMENT, distances[index]) for index in range(len(dfa))]
    suffix_states: dict[tuple[Spelling, int], int] = {}

    def get_suffix_state(suffix: Spelling, target: int) -> int:
        if not suffix:
            return states[target]
        if (suffix, target) not in suffix_states:
            state = suffix_states[suffix, target] = add_state(Action.NONE, distances[target] + 1)
            fragment.add_ranges(state, suffix[0], get_suffix_state(suffix[1:], target))
        return suffix_states[suffix, target]

    for state, edges in zip(states, dfa.edges, strict=True):
        ranges_by_target: dict[int, Ranges] = {}
        for low, high, target in edges:
            ranges_by_target[target] = (*ranges_by_target.get(target, ()), (low, high))
        for target, ranges in ranges_by_target.items():
            for spelling in spell(ranges):
                fragment.add_ranges(state, spelling[0], get_suffix_state(spelling[1:], target))
    if dfa:
        fragment.add_edge(source, opening_symbol, opened := add_state(Action.RESET, distances[0]))
        fragment.add_edge(opened, EPSILON, states[0])
    return [state for state, is_accepting in zip(states, dfa.accepting, strict=True) if is_accepting]


@functools.lru_cache(4096)
def _spell_utf8(ranges: Ranges) -> list[Spelling]:
    return [spelling for low, high in ranges for spelling in _split_utf8_range(low, high)]


def _split_utf8_range(low: int, high: int) -> Iterator[Spelling]:
    """Splits a range until the bytes of each part are independent of one another."""
    splits = [last for last in (0x7F, 0x7FF, 0xFFFF) if low <= last < high]
    for mask in (0x3F, 0xFFF, 0x3FFFF):
        if high > 0x7F and low | mask != high | mask:
            splits += [low | mask] if low & mask else [(high & ~mask) - 1] if ~high & mask else []
    if splits:
        yield from _split_utf8_range(low, splits[0])
        yield from _split_utf8_range(splits[0] + 1, high)
    else:
        yield tuple((pair,) for pair in zip(chr(low).encode(), chr(high).encode(), strict=True))


@functools.lru_cache(4096)
def _spell_json(ranges: Ranges) -> list[Spelling]:
    """A numeric escape is allowed for a control character, and for non-ASCII text if all of it is allowed."""
    spellings = list(_spell_utf8(intersect_ranges(ranges, _UNESCAPED)))
    if letters := [
        letter
        for character, letter in _SHORT_ESCAPES.items()
        if intersect_ranges(ranges, list_ranges(character))
    ]:
        spellings.append((list_ranges("\\"), list_ranges(letters)))
    if (controls := intersect_ranges(ranges, _CONTROLS)) == _CONTROLS:
        spellings.append(_spell_escape("0", "0", "01", _HEX))
    else:
        escapes = (json.dumps(chr(code))[1:-1] for low, high in controls for code in range(low, high + 1))
        spellings += [_spell_escape(*escape[2:]) for escape in escapes if escape[1] == "u"]
    if intersect_ranges(ranges, _NON_ASCII) == _NON_ASCII:
        spellings += [
            _spell_escape("0", "0", _HEX[8:], _HEX),
            _spell_escape("0", _HEX[1:], _HEX, _HEX),
            _spell_escape("123456789abcef", _HEX, _HEX, _HEX),
            _spell_escape("d", _HEX[:8], _HEX, _HEX),
            _spell_escape("d", "89ab", _HEX, _HEX) + _spell_escape("d", "cdef", _HEX, _HEX),
        ]
    return spellings


def _spell_escape(*digits: str) -> Spelling:
    return tuple(map(list_ranges, ("\\", "u", *(choices + choices.upper() for choices in digits))))
