"""Builds the automaton of the calls that `tool_choice` requires, in a chat template's format."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.dfa import Dfa, complement, intersect, limit_length, minimise
from jaxgen.text.patterns.encoding import encode_text
from jaxgen.text.patterns.nfa import (
    END,
    EPSILON,
    START,
    CounterDfa,
    Fragment,
    alternate,
    concatenate,
    determinise,
    match_bytes,
    match_symbols,
    repeat,
)
from jaxgen.text.patterns.preamble import spell_markup
from jaxgen.text.patterns.regular_expressions import compile_regex
from jaxgen.text.patterns.schema.builder import BuildContext, SchemaBuilder, compile_schema, restrict_texts
from jaxgen.text.patterns.schema.model import Conjunction, Constraints, Schema, constrain_kind
from jaxgen.text.responses.formats import ArgumentTags, ToolFormat
from jaxgen.text.tools import get_parameter_kinds
from jaxgen.text.vocabulary import Vocabulary

MAX_TAGGED_STRING_LENGTH = 1024  # A string without quotes cannot use a counter, so `maxLength` is unrolled.
_NAME = re.compile(r'[^\s<>{"\\]+')
_OBJECT = constrain_kind("object")
# The texts that the parser may read as another type than a string.
_LITERAL_PATTERNS = {
    "null": "null|None",
    "boolean": "[Tt]rue|[Ff]alse",
    "number": r"-?[0-9][0-9.eE+-]*",
    "array": r"\[.*",
    "object": r"\{.*",
}


def compile_tool_calls(
    schemas: Mapping[str, Any], tool_format: ToolFormat, vocabulary: Vocabulary, *, is_parallel: bool
) -> CounterDfa:
    """Matches a call to one of the tools in `schemas`, or if `is_parallel` one or more."""

    def match_markup(text: str) -> Fragment:
        return match_symbols(spell_markup(text, vocabulary))

    functions = [
        concatenate(
            match_markup(name + tool_format.after_name),
            _compile_arguments(name, schema, tool_format.tags, vocabulary),
        )
        for name, schema in schemas.items()
    ]
    call = concatenate(
        match_markup(tool_format.before_name), alternate(*functions), match_markup(tool_format.closing)
    )
    fragment = Fragment()
    before = fragment.add_part(START, match_markup(tool_format.section[0]))
    after = fragment.add_part(before, call)
    if is_parallel and tool_format.separator is not None:
        fragment.add_part(after, match_markup(tool_format.separator), before)
    fragment.add_edge(fragment.add_part(after, match_markup(tool_format.section[1])), EPSILON, END)
    return determinise(fragment)


def _compile_arguments(name: str, schema: Any, tags: ArgumentTags | None, vocabulary: Vocabulary) -> Fragment:
    if not _NAME.fullmatch(name):
        raise JaxgenError(f'the name {name!r} in `tools` has whitespace, or one of the characters <>{{"\\')

    def build_root(builder: SchemaBuilder, root: Schema, context: BuildContext) -> Fragment | None:
        if tags is None:
            return builder.build_value((root, _OBJECT), context)
        return _TaggedArguments(builder, context, tags, schema, vocabulary).build_arguments((root, _OBJECT))

    try:
        return compile_schema(schema, build_root)[0]
    except JaxgenError as error:
        raise JaxgenError(f"the `parameters` of {name!r} cannot be enforced: {error}") from None


class _TaggedArguments:
    """Builds the arguments that a schema names, in its order. A method returns None if none are valid."""

    def __init__(
        self,
        builder: SchemaBuilder,
        context: BuildContext,
        tags: ArgumentTags,
        document: Any,
        vocabulary: Vocabulary,
    ) -> None:
        self._builder, self._context, self._tags = builder, context, tags
        self._document, self._vocabulary = document, vocabulary

    def build_arguments(self, schemas: Conjunction) -> Fragment | None:
        parts = list(filter(None, map(self._build_members, self._builder.solver.list_alternatives(schemas))))
        return alternate(*parts) if parts else None

    def _build_members(self, constraints: Constraints) -> Fragment | None:
        counts = len(constraints.required), len(constraints.names)
        if constraints.name_schemas or not all(map(constraints.property_count.allows, counts)):
            raise JaxgenError(
                "`propertyNames`, `minProperties` and `maxProperties` are not supported for arguments in tags"
            )
        tags, members = self._tags, []
        for name in constraints.names:
            is_required = name in constraints.required
            if value := self._build_value(name, constraints.get_property_schemas(name)):
                key, closing = (
                    match_symbols(spell_markup(text, self._vocabulary))
                    for text in (tags.before_key + name + tags.after_key, tags.after_value)
                )
                members.append(repeat(concatenate(key, value, closing), int(is_required), 1))
            elif is_required:
                return None
        return concatenate(*members)

    def _build_value(self, name: str, schemas: Conjunction) -> Fragment | None:
        parts = [
            self._builder.build_value(
                (*schemas, constrain_kind("integer", "fraction", "array", "object")), self._context
            )
        ]
        texts = _compile_raw_texts(self._tags, get_parameter_kinds(self._document, name))
        for constraints in self._builder.solver.list_alternatives(schemas):
            for scalar, keyword in zip(
                (("null", None), ("boolean", True), ("boolean", False)), self._tags.keywords, strict=True
            ):
                if constraints.intersect(Constraints(values=(scalar,))).kinds:
                    parts.append(match_bytes(keyword.encode()))
            if constraints.values is not None:
                strings = (
                    value for kind, value in constraints.values if kind == "string" and texts.matches(value)
                )
                parts += [match_bytes(string.encode()) for string in strings]
            elif "string" in constraints.kinds:
                parts.append(_build_raw_string(texts, constraints))
        return alternate(*filter(None, parts)) if any(parts) else None


def _build_raw_string(texts: Dfa, constraints: Constraints) -> Fragment | None:
    minimum, maximum = constraints.length
    if maximum is not None:
        maximum = min(maximum, max(minimum, MAX_TAGGED_STRING_LENGTH))
        texts = intersect(texts, _exclude_pattern(".*<[/a-z].*"))  # Excluding all tags takes fewer states.
    texts = limit_length(minimise(restrict_texts(texts, constraints)), minimum, maximum)
    return encode_text(texts) if texts else None


def _compile_raw_texts(tags: ArgumentTags, kinds: frozenset[str]) -> Dfa:
    """Returns the texts that the parser reads as that string, in a parameter of these `kinds`."""
    literals = [pattern for kind, pattern in _LITERAL_PATTERNS.items() if kind in kinds]
    return _exclude_pattern(
        "|".join([f".*({re.escape(tags.closing_tag)}|{re.escape(tags.before_key)}).*", *literals])
    )


@functools.cache
def _exclude_pattern(pattern: str) -> Dfa:
    return complement(compile_regex(f"(?s:{pattern})"))
