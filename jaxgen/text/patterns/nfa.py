"""Composable fragments of a nondeterministic automaton, and the subset construction.

A constraint is a `Fragment` over bytes and token ids. These functions compose one:

>>> fragment = concatenate(match_token(7), alternate(match_bytes(b"yes"), match_bytes(b"no")))
>>> len(determinise(fragment).dfa)
6
"""

import enum
import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, Self

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.dfa import MAX_STATES, Dfa, Edge, Ranges, TooLargeError, explore_states, split_edges

START, END = 0, 1
EPSILON, TEXT_START, TEXT_END = -1, -2, -3  # Symbols that consume no input.
FIRST_TOKEN_SYMBOL = 256  # Token id t is symbol 256 + t. Where it has an edge, its bytes are not read.
COUNTER_COUNT = 8
STRING_COUNTER = 0  # The others count an array's commas, one for each level of nested arrays.
UNBOUNDED = 2**30

MAX_FRAGMENT_SIZE = 4 * MAX_STATES
_MAX_SUBSET_STEPS = 4_000_000


class Action(enum.IntEnum):
    NONE = 0
    RESET = 1
    INCREMENT = 2  # An array's counter must be at most `bound` beforehand.
    CHECK = 3  # The counter must be at least `bound`.


class Counting(NamedTuple):
    """What entering a state does to a counter. Counters replace the unrolling of long strings and arrays."""

    action: Action
    counter: int
    bound: int  # Inside a string, its maximum length.
    distance: int = 0  # Inside a string, the fewest characters that complete it.
    source: Hashable = None


class CounterConflictError(JaxgenError):
    """Alternatives with a common prefix count differently, so the `sources` must be unrolled."""

    def __init__(self, sources: set[Hashable]) -> None:
        super().__init__("alternatives with a common prefix have different limits on their length")
        self.sources = sources


class Fragment:
    """An automaton from START to END. It refers to its parts, so its size is known before they are copied."""

    def __init__(self) -> None:
        self.edges: list[list[Edge[int]]] = [[], []]
        self.parts: list[tuple[int, Fragment, int]] = []
        self.countings: dict[int, Counting] = {}
        self.size = 2

    @classmethod
    def from_dfa(cls, dfa: Dfa) -> Self:
        fragment = cls()
        states = [fragment.add_state() for _ in dfa.edges]
        for state, edges, is_accepting in zip(states, dfa.edges, dfa.accepting, strict=True):
            fragment.edges[state] = [(low, high, states[target]) for low, high, target in edges]
            if is_accepting:
                fragment.add_edge(state, EPSILON, END)
        if states:
            fragment.add_edge(START, EPSILON, states[0])
        return fragment

    def add_state(self, counting: Counting | None = None) -> int:
        if counting:
            self.countings[len(self.edges)] = counting
        self.edges.append([])
        self._grow(1)
        return len(self.edges) - 1

    def add_edge(self, source: int, symbol: int, target: int) -> None:
        self.edges[source].append((symbol, symbol, target))

    def add_ranges(self, source: int, ranges: Ranges, target: int) -> None:
        self.edges[source] += [(low, high, target) for low, high in ranges]
        self._grow(len(ranges) // 4)  # A Unicode class has hundreds, and takes the memory of many states.

    def add_part(self, source: int, part: "Fragment", target: int | None = None) -> int:
        """Leads from `source` through `part` to `target`, by default a new state. Returns the target."""
        target = self.add_state() if target is None else target
        self.parts.append((source, part, target))
        self._grow(part.size)
        return target

    def _grow(self, state_count: int) -> None:
        self.size += state_count
        if self.size > MAX_FRAGMENT_SIZE:
            raise TooLargeError


def match_symbols(symbols: Iterable[int]) -> Fragment:
    fragment, state = Fragment(), START
    for symbol in symbols:
        fragment.add_edge(state, symbol, state := fragment.add_state())
    fragment.add_edge(state, EPSILON, END)
    return fragment


def match_bytes(text: bytes) -> Fragment:
    return match_symbols(text)


def match_token(token_id: int) -> Fragment:
    """Matches exactly this token, which may be special."""
    return match_symbols([FIRST_TOKEN_SYMBOL + token_id])


def concatenate(*parts: Fragment) -> Fragment:
    fragment = Fragment()
    fragment.add_edge(functools.reduce(fragment.add_part, parts, START), EPSILON, END)
    return fragment


def alternate(*parts: Fragment) -> Fragment:
    if len(parts) == 1:
        return parts[0]
    fragment = Fragment()
    for part in parts:
        fragment.add_part(START, part, END)
    return fragment


def repeat(part: Fragment, minimum: int = 0, maximum: int | None = None) -> Fragment:
    fragment, state = Fragment(), START
    for count in range(minimum if maximum is None else maximum):
        if count >= minimum:
            fragment.add_edge(state, EPSILON, END)
        state = fragment.add_part(state, part)
    if maximum is None:
        fragment.add_edge(state, EPSILON, state := fragment.add_state())
        fragment.add_part(state, part, state)
    fragment.add_edge(state, EPSILON, END)
    return fragment


class CounterDfa(NamedTuple):
    dfa: Dfa
    countings: list[Counting | None]  # By state.


def determinise(fragment: Fragment, *, accepts_any_suffix: bool = False) -> CounterDfa:
    """The subset construction. With `accepts_any_suffix`, END must loop on every symbol."""
    return _SubsetConstruction(fragment, accepts_any_suffix).run()


class _Subset(NamedTuple):
    states: frozenset[int]  # Only those that consume a symbol.
    is_accepting: bool
    counting: Counting | None


class _SubsetConstruction:
    def __init__(self, root: Fragment, accepts_any_suffix: bool) -> None:
        self._accepts_any_suffix = accepts_any_suffix
        self._edges: list[list[Edge[int]]] = []
        self._empty_edges: list[list[tuple[int, int]]] = []
        self._countings: dict[int, Counting] = {}
        self._subsets: dict[tuple[int, ...], _Subset] = {}
        self._conflicts: set[Hashable] = set()
        self._step_count = 0
        pending = [(root, self._copy_states(root))]
        while pending:
            fragment, offset = pending.pop()
            for source, part, target in fragment.parts:
                pending.append((part, part_offset := self._copy_states(part)))
                self._empty_edges[offset + source].append((EPSILON, part_offset + START))
                self._empty_edges[part_offset + END].append((EPSILON, offset + target))

    def run(self) -> CounterDfa:
        start = self._build_subset((START,), {EPSILON, TEXT_START})
        dfa, subsets = explore_states(start, self._list_edges, lambda subset: subset.is_accepting)
        if self._conflicts:
            raise CounterConflictError(self._conflicts)
        return CounterDfa(dfa, [subset.counting for subset in subsets])

    def _copy_states(self, fragment: Fragment) -> int:
        offset = len(self._edges)
        for edges in fragment.edges:
            self._edges.append([(low, high, offset + to) for low, high, to in edges if low >= 0])
            self._empty_edges.append([(low, offset + to) for low, _, to in edges if low < 0])
        self._countings.update((offset + state, counting) for state, counting in fragment.countings.items())
        return offset

    def _list_edges(self, subset: _Subset) -> Iterator[Edge[_Subset]]:
        for low, high, targets in split_edges(
            [edge for state in subset.states for edge in self._edges[state]]
        ):
            self._step_count += len(targets)
            if (kernel := tuple(targets)) not in self._subsets:
                self._subsets[kernel] = self._build_subset(kernel, {EPSILON})
            yield low, high, self._subsets[kernel]
        if self._step_count > _MAX_SUBSET_STEPS:
            raise TooLargeError(f"its automaton takes more than {_MAX_SUBSET_STEPS:,} steps to build")

    def _build_subset(self, kernel: tuple[int, ...], symbols: set[int]) -> _Subset:
        closure, has_anchor = self._compute_closure(kernel, symbols)
        if self._accepts_any_suffix and END in closure:
            closure = {END}
        final_closure = self._compute_closure(closure, symbols | {TEXT_END})[0] if has_anchor else closure
        states = frozenset(state for state in closure if self._edges[state])
        return _Subset(states, END in final_closure, self._merge_countings(kernel))

    def _compute_closure(self, states: Iterable[int], symbols: set[int]) -> tuple[set[int], bool]:
        """Follows the edges of `symbols`. Also returns whether an edge with another anchor was met."""
        closure, has_anchor = set(states), False
        pending = list(closure)
        for state in pending:
            for symbol, target in self._empty_edges[state]:
                if symbol not in symbols:
                    has_anchor = True
                elif target not in closure:
                    closure.add(target)
                    pending.append(target)
        self._step_count += len(closure)
        return closure, has_anchor

    def _merge_countings(self, kernel: tuple[int, ...]) -> Counting | None:
        countings = [self._countings[state] for state in kernel if state in self._countings]
        if not countings:
            return None
        if len(countings) < len(kernel) or any(counting[:3] != countings[0][:3] for counting in countings):
            self._conflicts.update(counting.source for counting in countings)
        return min(countings, key=lambda counting: counting.distance)._replace(source=None)
