"""Sets of characters as ranges of code points: the classes of regular expressions."""

import functools
import re
from collections.abc import Iterable

import numpy as np
import regex

from jaxgen.text.patterns.dfa import UNICODE, Ranges

_ECMA_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_LAST_CASED_CODE_POINT = 0x1FFFF


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            low, previous_high = merged.pop()
            high = max(high, previous_high)
        merged.append((low, high))
    return tuple(merged)


def intersect_ranges(first: Ranges, second: Ranges) -> Ranges:
    overlaps = ((max(low, start), min(high, end)) for low, high in first for start, end in second)
    return tuple((low, high) for low, high in overlaps if low <= high)


def negate_ranges(ranges: Ranges) -> Ranges:
    lows, highs = [0, *(high + 1 for _, high in ranges)], [*(low - 1 for low, _ in ranges), UNICODE[-1][1]]
    return intersect_ranges(tuple(zip(lows, highs, strict=True)), UNICODE)


def list_ranges(characters: Iterable[str]) -> Ranges:
    return merge_ranges((code, code) for code in map(ord, characters))


def format_ranges(ranges: Ranges) -> str:
    """Returns the inside of a character class."""
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@functools.cache
def get_category(letter: str, is_wide: bool) -> Ranges:
    r"""Returns `\d`, `\s` or `\w` as both ECMA-262 and Python read it, or if `is_wide` as either does."""
    if letter == "s":
        spaces = {character for character in map(chr, range(0x3001)) if character.isspace()}
        return list_ranges(spaces.union(_ECMA_SPACES) if is_wide else spaces.intersection(_ECMA_SPACES))
    characters = _list_code_points() if is_wide else "".join(map(chr, range(128)))
    return tuple((run.start(), run.end() - 1) for run in re.finditer(rf"\{letter}+", characters))


@functools.lru_cache(64)
def get_property(expression: str) -> Ranges:
    r"""Returns the characters of a Unicode property, such as `\p{Greek}`."""
    return tuple(
        (run.start(), run.end() - 1) for run in regex.finditer(f"{expression}+", _list_code_points())
    )


@functools.lru_cache(1024)
def add_other_cases(ranges: Ranges) -> Ranges:
    matches = re.findall(f"(?i)[{format_ranges(ranges)}]", _list_cased_characters()) if ranges else []
    return merge_ranges(ranges + list_ranges(matches))


@functools.cache
def _list_code_points() -> str:
    return np.arange(UNICODE[-1][1] + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def _list_cased_characters() -> str:
    characters = map(chr, range(_LAST_CASED_CODE_POINT))
    return "".join(character for character in characters if character.lower() != character.upper())
