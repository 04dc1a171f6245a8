"""A JSON Schema in a draft-independent form, and the intersection of two sets of constraints."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from jaxgen.text.patterns.dfa import Dfa, complement
from jaxgen.text.patterns.regular_expressions import compile_regex

type Number = int | float
type Scalar = tuple[str, Any]  # With its kind, because True == 1 in Python.
type Conjunction = tuple[Schema, ...]

MAX_DEPTH = 100
NUMBER_KINDS = frozenset({"integer", "fraction"})
ALL_KINDS = NUMBER_KINDS | {"null", "boolean", "string", "array", "object"}


class Bound(NamedTuple):
    value: Number
    is_exclusive: bool


class Size(NamedTuple):
    minimum: int = 0
    maximum: int | None = None

    def intersect(self, other: "Size") -> "Size":
        maximums = [size.maximum for size in (self, other) if size.maximum is not None]
        return Size(max(self.minimum, other.minimum), min(maximums, default=None))

    def allows(self, count: int) -> bool:
        return self.minimum <= count and (self.maximum is None or count <= self.maximum)


class Pattern(NamedTuple):
    regex: str
    is_negated: bool = False
    is_search: bool = True

    @functools.lru_cache(1024)  # noqa: B019 (the instance is only a key)
    def compile(self) -> Dfa:
        """Returns the strings that satisfy this pattern in every dialect."""
        dfa = compile_regex(self.regex, is_search=self.is_search, is_wide=self.is_negated)
        return complement(dfa) if self.is_negated else dfa


@dataclass(frozen=True, eq=False)
class Members:
    """The `properties`, `patternProperties` and `additionalProperties` of one schema."""

    properties: dict[str, "Schema"]
    patterns: dict[str, "Schema"] = field(default_factory=dict)
    additional: "Schema | None" = None

    def get_schemas(self, name: str | None, matched_patterns: Iterable[str]) -> list["Schema"]:
        schemas = [self.properties[name]] if name in self.properties else []
        schemas += [self.patterns[pattern] for pattern in matched_patterns if pattern in self.patterns]
        return schemas or ([self.additional] if self.additional else [])

    def match_patterns(self, name: str) -> list[str]:
        return [pattern for pattern in self.patterns if Pattern(pattern).compile().matches(name)]

    def is_ambiguous(self, name: str) -> bool:
        """Returns whether the dialects of regular expressions disagree on which patterns match `name`."""
        others = (pattern for pattern in self.patterns if not Pattern(pattern).compile().matches(name))
        return not all(Pattern(pattern, is_negated=True).compile().matches(name) for pattern in others)


class Items(NamedTuple):
    prefix: Conjunction
    rest: "Schema | None" = None


@dataclass(frozen=True)
class Constraints:
    """The keywords of a schema, except the combinators. Each applies only to values of its own kind."""

    kinds: frozenset[str] = ALL_KINDS
    is_typed: bool = False
    implied_kinds: frozenset[str] = frozenset()  # Those that have a keyword. They stand in for a `type`.
    is_recursive: bool = False  # It is reached through a `$ref` that closes a cycle.
    values: tuple[Scalar, ...] | None = None
    excluded: tuple[Scalar, ...] = ()

    lower: Bound | None = None
    upper: Bound | None = None
    divisors: tuple[Number, ...] = ()

    length: Size = Size()  # noqa: RUF009
    patterns: tuple[Pattern, ...] = ()

    item_count: Size = Size()  # noqa: RUF009
    items: tuple[Items, ...] = ()
    has_unique_items: bool = False

    property_count: Size = Size()  # noqa: RUF009
    members: tuple[Members, ...] = ()
    lists_properties: bool = False
    required: tuple[str, ...] = ()
    name_schemas: Conjunction = ()

    @functools.cached_property
    def names(self) -> list[str]:
        """The properties that the schema names, in its order."""
        declared = (name for members in self.members for name in members.properties)
        return list(dict.fromkeys([*declared, *self.required]))

    def get_property_schemas(self, name: str) -> Conjunction:
        schemas = []
        for members in self.members:
            schemas += members.get_schemas(name, members.match_patterns(name))
            if members.is_ambiguous(name):
                schemas += members.get_schemas(name, members.patterns)
        return tuple(dict.fromkeys(schemas))

    def get_item_schemas(self, index: int) -> Conjunction:
        schemas = (prefix[index] if index < len(prefix) else rest for prefix, rest in self.items)
        return tuple(dict.fromkeys(filter(None, schemas)))

    def intersect(self, other: "Constraints") -> "Constraints":
        if other is UNCONSTRAINED:
            return self
        fields = {name: _intersect_field(name, getattr(self, name), getattr(other, name)) for name in _FIELDS}
        fields["excluded"] = tuple(scalar for scalar in fields["excluded"] if scalar[0] in fields["kinds"])
        merged = Constraints(**fields)
        if merged.values is None:
            return merged
        values = tuple(filter(merged._allows_scalar, merged.values))
        kinds = frozenset(kind for kind, _ in values)
        return Constraints(kinds, is_typed=True, is_recursive=merged.is_recursive, values=values)

    def _allows_scalar(self, scalar: Scalar) -> bool:
        kind, value = scalar
        if kind not in self.kinds or scalar in self.excluded:
            return False
        if kind == "string":
            return self.length.allows(len(value)) and all(p.compile().matches(value) for p in self.patterns)
        if kind not in NUMBER_KINDS:
            return True
        # As tuples, a bound sorts after the value exactly when it excludes it from below.
        return (
            (not self.lower or self.lower <= (value, False))
            and (not self.upper or (-self.upper.value, self.upper.is_exclusive) <= (-value, False))
            and all(Fraction(value) % Fraction(divisor) == 0 for divisor in self.divisors)
        )


UNCONSTRAINED = Constraints()
_FIELDS = [entry.name for entry in dataclasses.fields(Constraints)]


def _intersect_field(name: str, first: Any, second: Any) -> Any:
    if first is None or second is None or first is second:
        return second if first is None else first
    match name:
        case "kinds":
            return first & second
        case "values":
            allowed = set(second)
            return tuple(scalar for scalar in first if scalar in allowed)
        case "lower":
            return max(first, second)
        case "upper":
            return min(first, second, key=lambda bound: (bound.value, not bound.is_exclusive))
    if isinstance(first, Size):
        return first.intersect(second)
    return tuple(dict.fromkeys(first + second)) if isinstance(first, tuple) else first | second


@dataclass(eq=False, repr=False)
class Schema:
    """A value is valid if it satisfies every field. References are resolved, so schemas may form a cycle."""

    constraints: Constraints = UNCONSTRAINED
    all_of: list["Schema"] = field(default_factory=list)
    any_of: list[list["Schema"]] = field(default_factory=list)  # One schema of each list.
    none_of: list["Schema"] = field(default_factory=list)
    # Enforced, but a validator may ignore them, so violating one does not make a value invalid.
    advisory: list["Schema"] = field(default_factory=list)

    @functools.cached_property
    def negation(self) -> "Schema":
        return Schema(none_of=[self])


ANYTHING, NOTHING = Schema(), Schema(Constraints(kinds=frozenset()))


def constrain_kind(*kinds: str, **fields: Any) -> Schema:
    """Returns the schema of the values that have one of `kinds` and satisfy `fields`."""
    return Schema(Constraints(frozenset(kinds), is_typed=True, **fields))


def constrain_property(name: str, schema: Schema) -> Schema:
    """Returns the schema of objects whose property `name` is valid, or absent if `schema` is NOTHING."""
    required = () if schema is NOTHING else (name,)
    return constrain_kind("object", members=(Members({name: schema}),), required=required)


def tag_scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool | str):
        return "null" if value is None else "boolean" if isinstance(value, bool) else "string", value
    return "fraction" if value % 1 else "integer", value
