"""Builds the fragment of a schema's JSON texts. The only whitespace is a space after `,` or `:`."""

import functools
import json
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.dfa import (
    ANY_TEXT,
    Dfa,
    TooLargeError,
    compute_distances,
    exceeds_length,
    exclude_texts,
    intersect,
    limit_length,
)
from jaxgen.text.patterns.encoding import encode_json_string
from jaxgen.text.patterns.nfa import (
    COUNTER_COUNT,
    STRING_COUNTER,
    UNBOUNDED,
    Action,
    CounterConflictError,
    CounterDfa,
    Counting,
    Fragment,
    alternate,
    determinise,
    match_bytes,
)
from jaxgen.text.patterns.schema.containers import Member, build_array, build_object, build_set
from jaxgen.text.patterns.schema.model import (
    MAX_DEPTH,
    NUMBER_KINDS,
    Conjunction,
    Constraints,
    Pattern,
    Scalar,
    Schema,
    Size,
)
from jaxgen.text.patterns.schema.numbers import build_number
from jaxgen.text.patterns.schema.parser import parse_schema
from jaxgen.text.patterns.schema.solver import Solver

MAX_RECURSION_DEPTH = 5  # How often a recursive `$ref` is followed along one path.
MAX_FREE_FORM_DEPTH = 3  # Levels of arrays and objects in a value that has no constraint.
MAX_UNIQUE_VALUES = 8
_MAX_DEEP_FRAGMENT_SIZE = 30_000  # A larger schema gets fewer levels, down to one.
_MAX_UNROLLED_PATTERN_LENGTH = 32  # Near a counted maximum, a pattern's longer tokens may be masked.
_MAX_NAME_CLASSES = 64


type BuildRoot = Callable[[SchemaBuilder, Schema, BuildContext], Fragment | None]


def compile_schema(document: Any, build_root: BuildRoot | None = None) -> tuple[Fragment, CounterDfa]:
    """Returns the fragment, to compose with others, and its automaton.

    `build_root` gives the outermost value another syntax than JSON's.
    """
    root, solver = parse_schema(document), Solver()
    unrolled: set[Hashable] = set()
    depth = MAX_RECURSION_DEPTH
    while True:
        next_depth = depth - 1
        try:
            context = BuildContext(depth, min(depth, MAX_FREE_FORM_DEPTH))
            builder = SchemaBuilder(solver, unrolled)
            fragment = (
                build_root(builder, root, context) if build_root else builder.build_value((root,), context)
            )
            if fragment is None:
                hint = " that can be shown to satisfy its `oneOf`, `not` or `if`" * solver.has_negation
                raise JaxgenError(f"it allows no finite value{hint}")
            if depth > 1 and fragment.size > _MAX_DEEP_FRAGMENT_SIZE:
                raise TooLargeError
            next_depth = 1  # The subset construction fails slowly, so it is retried only once.
            return fragment, determinise(fragment)
        except CounterConflictError as conflict:
            unrolled |= conflict.sources
        except TooLargeError as error:
            if depth == 1:
                hint = ", because `maxLength` or `maxItems` differs between alternatives" * bool(unrolled)
                raise JaxgenError(f"{error}{hint}") from None
            depth = next_depth


class BuildContext(NamedTuple):
    recursion_depth: int  # The levels that are left.
    free_form_depth: int
    counter: int = STRING_COUNTER + 1  # For an array at this position.


class SchemaBuilder:
    """A method returns None if no value satisfies its constraints."""

    def __init__(self, solver: Solver, unrolled: set[Hashable]) -> None:
        self.solver, self._unrolled = solver, unrolled
        self._fragments: dict[tuple[Conjunction, BuildContext], Fragment | None] = {}
        self._nesting = 0

    def build_value(self, schemas: Conjunction, context: BuildContext) -> Fragment | None:
        if (schemas, context) not in self._fragments:
            self._nesting += 1
            if self._nesting > MAX_DEPTH:
                raise TooLargeError(f"its values are nested deeper than the limit of {MAX_DEPTH} levels")
            parts: list[Fragment] = []
            for constraints in self.solver.list_alternatives(schemas):
                parts += filter(None, self._build_kinds(constraints, schemas, context))
            self._fragments[schemas, context] = alternate(*parts) if parts else None
            self._nesting -= 1
        return self._fragments[schemas, context]

    def _build_kinds(
        self, constraints: Constraints, source: Hashable, context: BuildContext
    ) -> list[Fragment | None]:
        if constraints.values is not None:
            return list(map(_match_scalar, constraints.values))
        kinds, keywords = constraints.kinds, (("null", None), ("boolean", True), ("boolean", False))
        parts: list[Fragment | None] = [
            _match_scalar(scalar)
            for scalar in keywords
            if scalar[0] in kinds and scalar not in constraints.excluded
        ]
        if kinds & NUMBER_KINDS:
            parts.append(build_number(constraints))
        if "string" in kinds:
            parts.append(self._build_string(constraints, source))
        context = context._replace(
            recursion_depth=context.recursion_depth - constraints.is_recursive,
            free_form_depth=context.free_form_depth - (not constraints.is_typed),
        )
        if min(context.recursion_depth, context.free_form_depth) >= 0:
            if "array" in kinds:
                parts.append(self._build_array(constraints, source, context))
            if "object" in kinds:
                parts.append(self._build_object(constraints, context))
        return parts

    def _build_string(
        self, constraints: Constraints, source: Hashable, texts: Dfa = ANY_TEXT
    ) -> Fragment | None:
        texts = restrict_texts(texts, constraints)
        minimum, maximum = constraints.length
        if maximum is not None and (maximum >= UNBOUNDED or not exceeds_length(texts, maximum)):
            maximum = None
        is_plain, is_short = (
            texts is ANY_TEXT,
            maximum is not None and maximum <= _MAX_UNROLLED_PATTERN_LENGTH,
        )
        if source in self._unrolled or (is_short and not is_plain):
            texts, minimum, maximum = limit_length(texts, minimum, maximum), 0, None
        elif minimum <= 1 or not is_plain:
            texts, minimum = limit_length(texts, minimum, None), 0
        if not texts or (maximum is not None and max(minimum, compute_distances(texts)[0]) > maximum):
            return None
        if not minimum and maximum is None:
            return _encode_any_string() if texts is ANY_TEXT else encode_json_string(texts)
        return encode_json_string(
            texts,
            Counting(
                Action.INCREMENT, STRING_COUNTER, UNBOUNDED if maximum is None else maximum, source=source
            ),
            Counting(Action.CHECK, STRING_COUNTER, min(minimum, UNBOUNDED), source=source)
            if minimum
            else None,
        )

    def _build_array(
        self, constraints: Constraints, source: Hashable, context: BuildContext
    ) -> Fragment | None:
        size, prefix_length = (
            constraints.item_count,
            max((len(items.prefix) for items in constraints.items), default=0),
        )
        rest_schemas = constraints.get_item_schemas(prefix_length)
        if prefix_length and not rest_schemas:  # A tuple is not extended.
            size = size.intersect(Size(0, max(prefix_length, size.minimum)))
        if constraints.has_unique_items and Size(0, size.maximum).allows(2):
            return build_set(self._list_unique_values(rest_schemas, prefix_length), size)
        inner = context._replace(counter=min(context.counter + 1, COUNTER_COUNT))
        items = [
            self.build_value(constraints.get_item_schemas(index), inner) for index in range(prefix_length)
        ]
        items.append(
            self.build_value(rest_schemas, inner) if Size(0, size.maximum).allows(prefix_length + 1) else None
        )
        can_count = context.counter < COUNTER_COUNT and source not in self._unrolled
        return build_array(
            items, size, Counting(Action.RESET, context.counter, 0, source=source) if can_count else None
        )

    def _list_unique_values(self, schemas: Conjunction, prefix_length: int) -> list[Fragment]:
        alternatives = self.solver.list_alternatives(schemas)
        values = dict.fromkeys(value for constraints in alternatives for value in constraints.values or ())
        if prefix_length or len(values) > MAX_UNIQUE_VALUES or any(c.values is None for c in alternatives):
            raise JaxgenError(
                f"`uniqueItems` needs `items` to be an `enum` of at most {MAX_UNIQUE_VALUES} scalars"
            )
        return list(map(_match_scalar, values))

    def _build_object(self, constraints: Constraints, context: BuildContext) -> Fragment | None:
        members = []
        name_alternatives = self.solver.list_alternatives(constraints.name_schemas)
        for name in constraints.names:
            is_allowed = not constraints.name_schemas or any(
                alternative.intersect(Constraints(values=(("string", name),))).kinds
                for alternative in name_alternatives
            )
            value = self.build_value(constraints.get_property_schemas(name), context) if is_allowed else None
            if value:
                members.append(Member(_match_scalar(("string", name)), value, name in constraints.required))
            elif name in constraints.required:
                return None
        extra_members = []
        for names, schemas in _list_name_classes(constraints):
            if self.solver.list_alternatives(schemas) and (value := self.build_value(schemas, context)):
                names = exclude_texts(names, constraints.names)
                keys = [
                    key
                    for alternative in name_alternatives
                    for key in self._build_keys(alternative, names, constraints.name_schemas)
                    if key
                ]
                extra_members += [Member(alternate(*keys), value, False)] if keys else []
        return build_object(members, extra_members, constraints.property_count)

    def _build_keys(self, constraints: Constraints, names: Dfa, source: Hashable) -> list[Fragment | None]:
        if constraints.values is not None:
            return [
                _match_scalar((kind, name))
                for kind, name in constraints.values
                if kind == "string" and names.matches(name)
            ]
        return [self._build_string(constraints, source, names)] if "string" in constraints.kinds else []


def restrict_texts(texts: Dfa, constraints: Constraints) -> Dfa:
    texts = functools.reduce(intersect, [pattern.compile() for pattern in constraints.patterns], texts)
    return exclude_texts(texts, [value for kind, value in constraints.excluded if kind == "string"])


def _list_name_classes(constraints: Constraints) -> list[tuple[Dfa, Conjunction]]:
    """Partitions the names of further properties by the patterns that they match, and gives their schemas."""
    is_open = (
        not constraints.lists_properties
        or any(members.additional for members in constraints.members)
        or constraints.property_count.minimum > len(constraints.names)
    )
    classes: list[tuple[Dfa, list[str]]] = [(ANY_TEXT, [])]
    for regex in dict.fromkeys(regex for members in constraints.members for regex in members.patterns):
        matching, others = Pattern(regex).compile(), Pattern(regex, is_negated=True).compile()
        splits = [(intersect(names, matching), [*matched, regex]) for names, matched in classes]
        splits += [(intersect(names, others), matched) for names, matched in classes]
        if len(classes := [split for split in splits if split[0]]) > _MAX_NAME_CLASSES:
            raise JaxgenError(f"its `patternProperties` overlap in more than {_MAX_NAME_CLASSES} ways")
    return [
        (
            names,
            tuple(schema for members in constraints.members for schema in members.get_schemas(None, matched)),
        )
        for names, matched in classes
        if matched or is_open
    ]


def _match_scalar(scalar: Scalar) -> Fragment:
    kind, value = scalar
    text = json.dumps(int(value) if kind == "integer" else value, ensure_ascii=False)
    return match_bytes(text.encode(errors="backslashreplace"))


@functools.cache
def _encode_any_string() -> Fragment:
    return Fragment.from_dfa(determinise(encode_json_string(ANY_TEXT)).dfa)
