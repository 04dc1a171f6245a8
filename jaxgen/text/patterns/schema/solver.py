"""Rewrites a schema's combinators as a list of alternatives, one level of the value at a time.

An alternative holds only valid values. Under a negation (`not`, `oneOf`, `if`), it may omit some.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.schema.model import (
    ALL_KINDS,
    ANYTHING,
    MAX_DEPTH,
    NOTHING,
    NUMBER_KINDS,
    UNCONSTRAINED,
    Bound,
    Conjunction,
    Constraints,
    Items,
    Schema,
    Size,
    constrain_kind,
    constrain_property,
)

MAX_ALTERNATIVES = 1024
_MAX_STEPS = 200_000
_MAX_NEGATION_ALTERNATIVES = 8
_MAX_LOOKAHEAD = 4  # Levels of properties that are inspected to choose among the ways to violate a schema.
_COMBINATORS = "`allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies"


class _Partial(NamedTuple):
    constraints: Constraints
    negated: Conjunction = ()  # They are resolved last, when the properties are known.


class Solver:
    def __init__(self) -> None:
        self._alternatives: dict[Conjunction, list[Constraints]] = {}
        self._step_count = self._lookahead = 0
        self.has_negation = False

    def list_alternatives(self, schemas: Conjunction) -> list[Constraints]:
        if schemas not in self._alternatives:
            partials = self._apply_schema([_Partial(UNCONSTRAINED)], Schema(all_of=list(schemas)), 0)
            partials = [_Partial(_infer_type(constraints), negated) for constraints, negated in partials]
            self._alternatives[schemas] = self._resolve_negations(partials, 0)
        return self._alternatives[schemas]

    def _apply_schema(self, partials: list[_Partial], schema: Schema, depth: int) -> list[_Partial]:
        self._count_steps(len(partials), depth)
        merged = (
            _Partial(constraints.intersect(schema.constraints), (*negated, *schema.none_of))
            for constraints, negated in partials
        )
        if not (partials := [partial for partial in merged if partial.constraints.kinds]):
            return []
        for part in schema.all_of + schema.advisory:
            partials = self._apply_schema(partials, part, depth + 1)
        for branches in schema.any_of:
            united: dict[_Partial, None] = {}
            for branch in branches:
                united |= dict.fromkeys(self._apply_schema(partials, branch, depth + 1))
                if len(united) > MAX_ALTERNATIVES:
                    raise JaxgenError(
                        f"its {_COMBINATORS} exceed the limit of {MAX_ALTERNATIVES:,} alternatives"
                    )
            partials = list(united)
        return partials

    def _resolve_negations(self, partials: list[_Partial], depth: int) -> list[Constraints]:
        resolved = []
        for constraints, negated in partials:
            alternatives = [constraints]
            for schema in negated:
                found = [new for old in alternatives for new in self._exclude_schema(old, schema, depth + 1)]
                alternatives = list(dict.fromkeys(found))[:_MAX_NEGATION_ALTERNATIVES]
            resolved += alternatives
        return list(dict.fromkeys(resolved))

    def _exclude_schema(self, constraints: Constraints, schema: Schema, depth: int) -> list[Constraints]:
        """Returns alternatives within `constraints` whose values are all invalid under `schema`."""
        self.has_negation, found = True, []
        for violation in self._list_violations(schema, constraints.names, depth):
            partials = self._apply_schema([_Partial(constraints)], violation, depth)
            for narrowed in self._resolve_negations(partials, depth):
                if self._is_feasible(narrowed, constraints):
                    if self._is_lossless(narrowed, constraints):
                        return [narrowed]
                    found.append(narrowed)
        # A property that only the excluded schema names is required as a last resort.
        return [narrowed for narrowed in found if set(narrowed.required) <= set(constraints.names)] or found

    def _list_violations(self, schema: Schema, names: list[str], depth: int) -> Iterator[Schema]:
        """Yields schemas whose values are all invalid under `schema`."""
        self._count_steps(1, depth)
        yield from _list_keyword_violations(schema.constraints, names)
        for part in schema.all_of:
            for violation in self._list_violations(part, names, depth + 1):
                yield (
                    Schema(schema.constraints, [violation]) if schema.constraints.is_recursive else violation
                )
        yield from (Schema(none_of=branches) for branches in schema.any_of)
        yield from schema.none_of

    def _is_feasible(self, narrowed: Constraints, original: Constraints) -> bool:
        """A cheap necessary condition for `narrowed` to have a value."""
        names = _list_changed_names(narrowed, original) if narrowed.kinds == {"object"} else []
        return all(
            self._inspect_property(narrowed, name) != [] for name in names if name in narrowed.required
        )

    def _is_lossless(self, narrowed: Constraints, original: Constraints) -> bool:
        """Returns whether `narrowed` still has every value that would be generated for `original`."""
        if dataclasses.replace(narrowed, members=original.members, is_typed=original.is_typed) != original:
            return False
        for name in _list_changed_names(narrowed, original):
            if name in original.names:
                alternatives = self._inspect_property(narrowed, name)
                if alternatives is None or alternatives != self._inspect_property(original, name):
                    return False
        return True

    def _inspect_property(self, constraints: Constraints, name: str) -> list[Constraints] | None:
        if self._lookahead == _MAX_LOOKAHEAD:
            return None
        self._lookahead += 1
        alternatives = self.list_alternatives(constraints.get_property_schemas(name))
        self._lookahead -= 1
        return alternatives

    def _count_steps(self, count: int, depth: int) -> None:
        self._step_count += count
        if depth > MAX_DEPTH // (1 + self._lookahead):
            raise JaxgenError(f"its `$ref`s, {_COMBINATORS} form a cycle, or exceed {MAX_DEPTH} levels")
        if self._step_count > _MAX_STEPS:
            raise JaxgenError(f"its {_COMBINATORS} take more than {_MAX_STEPS:,} steps to combine")


def _infer_type(constraints: Constraints) -> Constraints:
    """A schema with `properties` and no `type` allows a number too, but means an object."""
    kinds = constraints.kinds & constraints.implied_kinds
    return (
        constraints
        if constraints.is_typed or not kinds
        else dataclasses.replace(constraints, kinds=kinds, is_typed=True)
    )


def _list_changed_names(narrowed: Constraints, original: Constraints) -> list[str]:
    names = [name for members in narrowed.members[len(original.members) :] for name in members.properties]
    return names + list(narrowed.required[len(original.required) :])


def _list_keyword_violations(constraints: Constraints, names: list[str]) -> Iterator[Schema]:
    """`names` are the candidates for violating `additionalProperties` and `patternProperties`."""
    if constraints.kinds != ALL_KINDS:
        yield Schema(Constraints(ALL_KINDS - constraints.kinds))
    if constraints.values is not None:
        yield Schema(Constraints(excluded=constraints.values))
    if lower := constraints.lower:
        yield constrain_kind(*NUMBER_KINDS, upper=Bound(lower.value, not lower.is_exclusive))
    if upper := constraints.upper:
        yield constrain_kind(*NUMBER_KINDS, lower=Bound(upper.value, not upper.is_exclusive))
    for pattern in constraints.patterns:
        yield constrain_kind("string", patterns=(pattern._replace(is_negated=True),))
    for kind, name in (("string", "length"), ("array", "item_count"), ("object", "property_count")):
        minimum, maximum = getattr(constraints, name)
        if minimum:
            yield constrain_kind(kind, **{name: Size(0, minimum - 1)})
        if maximum is not None:
            yield constrain_kind(kind, **{name: Size(maximum + 1)})
    for prefix, rest in constraints.items:
        for index, schema in enumerate((*prefix, rest) if rest else prefix):
            items = Items((*[ANYTHING] * index, schema.negation))
            yield constrain_kind("array", item_count=Size(index + 1), items=(items,))
    for name in constraints.required:
        yield constrain_property(name, NOTHING)
    for members in constraints.members:
        for name in dict.fromkeys([*names, *members.properties]):
            if not members.is_ambiguous(name):
                for schema in members.get_schemas(name, members.match_patterns(name)):
                    yield constrain_property(name, schema.negation)
