"""Automata of JSON numbers within bounds. A number is valid both as written and as the nearest float."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from fractions import Fraction

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.dfa import Dfa, Edge, explore_states, intersect
from jaxgen.text.patterns.nfa import Fragment, alternate
from jaxgen.text.patterns.regular_expressions import compile_regex
from jaxgen.text.patterns.schema.model import Bound, Constraints, Number

MAX_MODULUS = 10_000

_INTEGER = r"0|-?[1-9]\d*"
_DECIMAL = r"-?(0|[1-9]\d*)\.\d+"
_ANY_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?"
# With at most 15 digits, distinct decimals are distinct floats.
_SHORT_INTEGER = r"0|-?[1-9]\d{0,14}"
_SHORT_DECIMAL = r"-?(0|[1-9]\d{0,8})\.\d{1,6}"
_SHORT_FRACTION = r"-?(0|[1-9]\d{0,8})\.\d{0,5}[1-9]"
_LARGEST_MAGNITUDE = 1e30  # Of a bound on decimals. Integers have no such limit.
_SMALLEST_MAGNITUDE = 1e-30  # Next to an exclusive bound of 0. The next float would take 324 digits.


def build_number(constraints: Constraints) -> Fragment | None:
    excluded = tuple(value for kind, value in constraints.excluded if kind in ("integer", "fraction"))
    kinds = constraints.kinds & {"integer", "fraction"}
    return _build_number(kinds, constraints.lower, constraints.upper, constraints.divisors, excluded)


@functools.lru_cache(1024)
def _build_number(
    kinds: frozenset[str],
    lower: Bound | None,
    upper: Bound | None,
    divisors: tuple[Number, ...],
    excluded: tuple[Number, ...],
) -> Fragment | None:
    if len(kinds) == 2 and not (lower or upper or divisors or excluded):
        return Fragment.from_dfa(compile_regex(_ANY_NUMBER))
    syntaxes: list[tuple[str, Callable[[Bound], Number]]] = []
    if "integer" in kinds:  # A validator divides by a float in floating point.
        syntaxes.append((_SHORT_INTEGER if float in map(type, divisors) else _INTEGER, _round_to_integer))
    is_huge = (lower and lower.value > _LARGEST_MAGNITUDE) or (upper and upper.value < -_LARGEST_MAGNITUDE)
    if "fraction" in kinds and not is_huge and all(divisor % 1 for divisor in divisors):
        decimal = _SHORT_DECIMAL if divisors or excluded else _DECIMAL
        syntaxes.append((decimal if "integer" in kinds else _SHORT_FRACTION, _round_to_float))

    parts = []
    for syntax, round_bound in syntaxes:
        filters = [
            *map(_match_multiples, divisors),
            *(_compare_with(value, operator.ne) for value in excluded),
        ]
        if lower:
            filters.append(_compare_with(round_bound(lower), operator.ge))
        if upper:
            filters.append(_compare_with(-round_bound(Bound(-upper.value, upper.is_exclusive)), operator.le))
        if dfa := functools.reduce(intersect, filters, compile_regex(syntax)):
            parts.append(Fragment.from_dfa(dfa))
    return alternate(*parts) if parts else None


def _round_to_integer(lower: Bound) -> int:
    return math.floor(lower.value) + 1 if lower.is_exclusive else math.ceil(lower.value)


def _round_to_float(lower: Bound) -> float:
    """Returns the smallest float within `lower`. Parsing is monotonic, so larger decimals are too."""
    value = float(max(lower.value, -_LARGEST_MAGNITUDE))
    if lower.is_exclusive or value < lower.value:
        return math.nextafter(value, math.inf) if value else _SMALLEST_MAGNITUDE
    return value


def _compare_with(bound: Number, relation: Callable[[int, int], bool]) -> Dfa:
    """Matches the decimals x for which `relation(x, bound)` holds."""
    whole, _, fraction = format(Decimal(repr(bound)).copy_abs(), "f").partition(".")
    fraction = fraction.rstrip("0")

    # The sign, whether the point was read, the index of the next digit, and how the digits compare so far.
    type State = tuple[int, bool, int, int]

    def end_whole_part(index: int, order: int) -> int:
        return _compare(index, len(whole)) or order

    def read_character(state: State, character: str) -> State:
        sign, is_in_fraction, index, order = state
        if character == "-":
            return -1, False, 0, 0
        if character == ".":
            return sign, True, 0, order if is_in_fraction else end_whole_part(index, order)
        if not is_in_fraction:
            order = order or _compare(character, whole[index : index + 1])
            return (sign, False, index + 1, order) if index < len(whole) else (sign, True, 0, 1)
        order = order or _compare(character, fraction[index : index + 1] or "0")
        return sign, True, 0 if order else min(index + 1, len(fraction)), order

    def is_accepting(state: State) -> bool:
        sign, _, index, order = state if state[1] else read_character(state, ".")
        order = order or -(index < len(fraction))
        return relation(sign if sign * bound < 0 else sign * order, 0)

    return _explore_decimals((1, False, 0, 0), read_character, is_accepting)


def _compare[T: (int, str)](first: T, second: T) -> int:
    return (first > second) - (first < second)


def _match_multiples(divisor: Number) -> Dfa:
    exact = Fraction(repr(divisor))
    decimal_count = exact.denominator.bit_length() - 1
    modulus = int(exact * 10**decimal_count)
    if exact != divisor:
        raise JaxgenError(
            f"`multipleOf` {divisor} is not supported: it is inexact as a float, so validators disagree"
        )
    if modulus > MAX_MODULUS:
        raise JaxgenError(f"`multipleOf` {divisor} has more digits than the limit of {MAX_MODULUS:,}")

    type State = tuple[int, int | None]  # The remainder of the digits, and how many follow the point.

    def read_character(state: State, character: str) -> State | None:
        remainder, count = state
        if not character.isdigit():
            return (remainder, 0) if character == "." else state
        if count == decimal_count:
            return state if character == "0" else None
        return (10 * remainder + int(character)) % modulus, None if count is None else count + 1

    def is_accepting(state: State) -> bool:
        return not state[0] * 10 ** (decimal_count - (state[1] or 0)) % modulus

    start: State = (0, None)
    return _explore_decimals(start, read_character, is_accepting)


def _explore_decimals[State: Hashable](
    start: State, read_character: Callable[[State, str], State | None], is_accepting: Callable[[State], bool]
) -> Dfa:
    """The result is meaningful only on well-formed decimals, so it must be intersected with their syntax."""

    def list_edges(state: State) -> Iterator[Edge[State]]:
        for character in "-.0123456789":
            if target := read_character(state, character):
                yield ord(character), ord(character), target

    return explore_states(start, list_edges, is_accepting)[0]
