"""Deterministic finite automata over ranges of integer symbols, and the set operations on them."""

import bisect
import graphlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxgen.errors import JaxgenError

type Ranges = tuple[tuple[int, int], ...]  # Inclusive, sorted and disjoint.
type Edge[Target] = tuple[int, int, Target]  # The lowest symbol, the highest, and the target.

MAX_STATES = 100_000
MAX_EDGES = 10 * MAX_STATES
UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 cannot encode a surrogate.
_MAX_MINIMISED_STATES = 400  # Moore's algorithm is quadratic.


class TooLargeError(JaxgenError):
    def __init__(
        self, reason: str = f"its automaton exceeds {MAX_STATES:,} states or {MAX_EDGES:,} edges"
    ) -> None:
        super().__init__(reason)


@dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 is the start, and every state reaches an accepting one. The empty language has no states."""

    edges: list[list[Edge[int]]]  # By state, sorted by symbol.
    accepting: list[bool]

    def __len__(self) -> int:
        return len(self.edges)

    def matches(self, text: str) -> bool:
        state = 0 if self else None
        for symbol in map(ord, text):
            if state is not None:
                state = next((to for low, high, to in self.edges[state] if low <= symbol <= high), None)
        return state is not None and self.accepting[state]


ANY_TEXT = Dfa([[(low, high, 0) for low, high in UNICODE]], [True])


def explore_states[Key: Hashable](
    start: Key, list_edges: Callable[[Key], Iterable[Edge[Key]]], is_accepting: Callable[[Key], bool]
) -> tuple[Dfa, list[Key]]:
    """Returns the automaton of the live states that `start` reaches, and the key of each state."""
    keys, indices, edges, edge_count = [start], {start: 0}, [], 0
    for key in keys:
        row: list[Edge[int]] = []
        for low, high, target in list_edges(key):
            if (index := indices.setdefault(target, len(keys))) == len(keys):
                keys.append(target)
            if row and row[-1][1:] == (low - 1, index):
                low = row.pop()[0]
            row.append((low, high, index))
        edges.append(row)
        edge_count += len(row)
        if len(keys) > MAX_STATES or edge_count > MAX_EDGES:
            raise TooLargeError
    accepting = list(map(is_accepting, keys))
    live = sorted(compute_distances(Dfa(edges, accepting)))
    if len(live) < len(keys):
        renumbered = {old: new for new, old in enumerate(live)}
        edges = [
            [(low, high, renumbered[to]) for low, high, to in edges[old] if to in renumbered] for old in live
        ]
    return Dfa(edges, [accepting[old] for old in live]), [keys[old] for old in live]


def compute_distances(dfa: Dfa) -> dict[int, int]:
    """Returns the length of the shortest path to acceptance, for each state that has one."""
    sources: list[list[int]] = [[] for _ in dfa.edges]
    for source, row in enumerate(dfa.edges):
        for _, _, target in row:
            sources[target].append(source)
    queue = list(itertools.compress(itertools.count(), dfa.accepting))
    distances = dict.fromkeys(queue, 0)
    for state in queue:
        for source in sources[state]:
            if source not in distances:
                distances[source] = distances[state] + 1
                queue.append(source)
    return distances


def split_edges[Target](edges: Sequence[Edge[Target]]) -> Iterator[Edge[list[Target]]]:
    """Splits overlapping edges into disjoint ranges, each with all of its targets."""
    bounds = sorted({bound for low, high, _ in edges for bound in (low, high + 1)})
    targets: list[list[Target]] = [[] for _ in bounds]
    for low, high, target in edges:
        index = bisect.bisect_left(bounds, low)
        while bounds[index] <= high:
            targets[index].append(target)
            index += 1
    return ((bounds[index], bounds[index + 1] - 1, found) for index, found in enumerate(targets) if found)


def intersect(first: Dfa, second: Dfa) -> Dfa:
    if not first or second is ANY_TEXT:
        return first
    if not second or first is ANY_TEXT:
        return second

    def list_edges(pair: tuple[int, int]) -> Iterator[Edge[tuple[int, int]]]:
        edges = split_edges(first.edges[pair[0]] + second.edges[pair[1]])
        return ((low, high, (targets[0], targets[1])) for low, high, targets in edges if len(targets) == 2)

    return explore_states(
        (0, 0), list_edges, lambda pair: first.accepting[pair[0]] and second.accepting[pair[1]]
    )[0]


def complement(dfa: Dfa) -> Dfa:
    """Returns the automaton of all other Unicode text."""
    sink = -1
    to_sink = [(low, high, sink) for low, high in UNICODE]

    def list_edges(state: int) -> Iterator[Edge[int]]:
        edges = split_edges(to_sink if state == sink else to_sink + dfa.edges[state])
        return ((low, high, targets[-1]) for low, high, targets in edges if targets[0] == sink)

    return explore_states(
        0 if dfa else sink, list_edges, lambda state: state == sink or not dfa.accepting[state]
    )[0]


def build_trie(words: Iterable[Iterable[int]]) -> Dfa:
    children: list[dict[int, int]] = [{}]
    ends = set()
    for word in words:
        state = 0
        for symbol in word:
            if (state := children[state].setdefault(symbol, len(children))) == len(children):
                children.append({})
        ends.add(state)
        if len(children) > MAX_STATES:
            raise TooLargeError
    edges = [[(symbol, symbol, target) for symbol, target in sorted(row.items())] for row in children]
    return Dfa(edges, [state in ends for state in range(len(edges))]) if ends else Dfa([], [])


def exclude_texts(dfa: Dfa, texts: Sequence[str]) -> Dfa:
    return intersect(dfa, complement(build_trie(map(ord, text) for text in texts))) if texts else dfa


def limit_length(dfa: Dfa, minimum: int, maximum: int | None) -> Dfa:
    """Keeps the words with `minimum` to `maximum` symbols, by unrolling."""
    if not dfa or (not minimum and maximum is None):
        return dfa

    def list_edges(key: tuple[int, int]) -> list[Edge[tuple[int, int]]]:
        state, length = key
        following = min(length + 1, minimum) if maximum is None else length + 1
        return (
            [] if length == maximum else [(low, high, (to, following)) for low, high, to in dfa.edges[state]]
        )

    return explore_states((0, 0), list_edges, lambda key: key[1] >= minimum and dfa.accepting[key[0]])[0]


def exceeds_length(dfa: Dfa, length: int) -> bool:
    """Returns whether some word has more than `length` symbols."""
    targets = {state: {target for _, _, target in edges} for state, edges in enumerate(dfa.edges)}
    longest: dict[int, int] = {}
    try:
        for state in graphlib.TopologicalSorter(targets).static_order():
            longest[state] = max((longest[target] + 1 for target in targets[state]), default=0)
    except graphlib.CycleError:
        return True
    return longest.get(0, 0) > length


def minimise(dfa: Dfa) -> Dfa:
    """Merges equivalent states by Moore's partition refinement. A large automaton is returned unchanged."""
    if not 0 < len(dfa) <= _MAX_MINIMISED_STATES:
        return dfa
    blocks, block_count = list(map(int, dfa.accepting)), 0
    while len(set(blocks)) > block_count:
        block_count, indices = len(set(blocks)), dict[Hashable, int]()
        signatures = [
            (block, *((low, high, blocks[target]) for low, high, target in row))
            for block, row in zip(blocks, dfa.edges, strict=True)
        ]
        blocks = [indices.setdefault(signature, state) for state, signature in enumerate(signatures)]
    return explore_states(
        0,
        lambda state: ((low, high, blocks[to]) for low, high, to in dfa.edges[state]),
        dfa.accepting.__getitem__,
    )[0]
