"""The syntax of JSON arrays and objects around the fragments of their contents."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.nfa import END, EPSILON, START, UNBOUNDED, Action, Counting, Fragment
from jaxgen.text.patterns.schema.model import Size


class Member(NamedTuple):
    key: Fragment
    value: Fragment
    is_required: bool


def build_array(items: Sequence[Fragment | None], size: Size, reset: Counting | None) -> Fragment | None:
    """The last of `items` repeats. Without `reset`, which names a counter, the repetition is unrolled."""
    if None in items:
        size = size.intersect(Size(0, items.index(None)))
    minimum, maximum = size
    if not size.allows(minimum):
        return None
    position_count = max(minimum, len(items)) if maximum is None else maximum
    increment = check = None
    if reset and position_count > len(items):
        position_count = len(items)
        # The counter holds the number of commas.
        increment = reset._replace(action=Action.INCREMENT, bound=min((maximum or UNBOUNDED) - 2, UNBOUNDED))
        check = (
            reset._replace(action=Action.CHECK, bound=min(minimum - 1, UNBOUNDED))
            if minimum > len(items)
            else None
        )

    fragment = Fragment()
    state = _add_symbol(fragment, START, "[", reset if increment else None)
    if not minimum:
        fragment.add_edge(state, ord("]"), END)
    for index in range(position_count):
        item = items[min(index, len(items) - 1)]
        assert item
        fragment.add_edge(
            _add_separator(fragment, state, ",", increment) if index else state,
            EPSILON,
            before := fragment.add_state(),
        )
        state = fragment.add_part(before, item)
        is_loop = index == position_count - 1 and position_count != maximum
        if is_loop:
            fragment.add_edge(_add_separator(fragment, state, ",", increment), EPSILON, before)
        if is_loop or index + 1 >= minimum:
            fragment.add_edge(_add_symbol(fragment, state, "]", check if is_loop else None), EPSILON, END)
    return fragment


def build_set(values: Sequence[Fragment], size: Size) -> Fragment | None:
    """Matches the arrays of distinct `values`. There is a state for each subset."""
    size = size.intersect(Size(0, len(values)))
    if not size.allows(size.minimum):
        return None
    fragment = Fragment()
    states = [_add_symbol(fragment, START, "["), *(fragment.add_state() for _ in range(2 ** len(values) - 1))]
    for subset, state in enumerate(states):
        if size.allows(subset.bit_count()):
            fragment.add_edge(state, ord("]"), END)
        before = _add_separator(fragment, state, ",") if subset else state
        for index, value in enumerate(values):
            if not subset >> index & 1:
                fragment.add_part(before, value, states[subset | 1 << index])
    return fragment


def build_object(members: Sequence[Member], extra_members: Sequence[Member], size: Size) -> Fragment | None:
    """Matches `members` in their order, and then any number of `extra_members`."""
    required_count = sum(member.is_required for member in members)
    minimum, maximum = size if size.minimum > required_count else (0, size.maximum)
    if not extra_members and size.allows(len(members)):
        maximum = None
    if extra_members and minimum > 1:
        raise JaxgenError(
            f"`minProperties` {minimum} is not supported with free names, since a name could repeat"
        )
    if not size.allows(max(minimum, required_count)) or (not extra_members and minimum > len(members)):
        return None
    largest_count = maximum if maximum is not None else minimum if minimum > 1 else 0
    last_required = max((index for index, member in enumerate(members) if member.is_required), default=-1)

    # A position is the index of the next member, and the number of members so far if a bound needs it.
    fragment = Fragment()
    positions = ((index, count) for index in range(len(members) + 1) for count in range(largest_count + 1))
    before = {position: fragment.add_state() for position in positions}
    after = {position: fragment.add_state() for position in before}
    fragment.add_edge(opened := _add_symbol(fragment, START, "{"), EPSILON, before[0, 0])
    if not minimum and not required_count:
        fragment.add_edge(opened, ord("}"), END)
    for (index, count), state in before.items():
        fragment.add_edge(_add_separator(fragment, after[index, count], ","), EPSILON, state)
        if index > last_required and (count >= minimum or minimum == 1):
            fragment.add_edge(after[index, count], ord("}"), END)
        if index < len(members) and not members[index].is_required:
            fragment.add_edge(state, EPSILON, before[index + 1, count])
        if count != maximum and (count <= index or index == len(members)):
            target = after[min(index + 1, len(members)), min(count + 1, largest_count)]
            for key, value, _ in members[index : index + 1] or extra_members:
                fragment.add_part(_add_separator(fragment, fragment.add_part(state, key), ":"), value, target)
    return fragment


def _add_symbol(fragment: Fragment, source: int, symbol: str, counting: Counting | None = None) -> int:
    fragment.add_edge(source, ord(symbol), target := fragment.add_state(counting))
    return target


def _add_separator(fragment: Fragment, source: int, symbol: str, counting: Counting | None = None) -> int:
    """Adds `symbol` and an optional space."""
    separated = _add_symbol(fragment, source, symbol, counting)
    fragment.add_edge(separated, EPSILON, spaced := _add_symbol(fragment, separated, " "))
    return spaced
