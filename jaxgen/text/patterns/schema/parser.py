"""Reads a JSON Schema of draft 3 to 2020-12. An unknown keyword is an annotation."""

import re
import reprlib
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.schema.formats import FORMAT_MAX_LENGTHS, FORMAT_PATTERNS, UNENFORCEABLE_FORMATS
from jaxgen.text.patterns.schema.model import (
    ALL_KINDS,
    ANYTHING,
    MAX_DEPTH,
    NOTHING,
    NUMBER_KINDS,
    UNCONSTRAINED,
    Bound,
    Constraints,
    Items,
    Members,
    Pattern,
    Schema,
    Size,
    constrain_kind,
    tag_scalar,
)
from jaxgen.text.patterns.schema.references import ReferenceResolver

_LATEST_DRAFT = 2020
_NUMBER, _SCHEMA = (int, float), (dict, bool)
_TYPE_KINDS = {kind: frozenset({kind}) for kind in ALL_KINDS - {"fraction"}} | {
    "number": NUMBER_KINDS,
    "any": ALL_KINDS,
}

# The Python types of each keyword's value, by the type that the keyword constrains.
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "any": {"$ref": (str,), "type": (str, list), "extends": (dict, list)}
    | dict.fromkeys(("enum", "allOf", "anyOf", "oneOf"), (list,))
    | dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
    "number": dict.fromkeys(("minimum", "maximum", "multipleOf", "divisibleBy"), _NUMBER)
    | dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    "string": {"minLength": _NUMBER, "maxLength": _NUMBER, "pattern": (str,)},
    "array": {"minItems": _NUMBER, "maxItems": _NUMBER, "uniqueItems": (bool,)}
    | {"items": (*_SCHEMA, list), "prefixItems": (list,), "additionalItems": _SCHEMA},
    "object": {"minProperties": _NUMBER, "maxProperties": _NUMBER, "required": (list, bool)}
    | dict.fromkeys(("additionalProperties", "propertyNames"), _SCHEMA)
    | dict.fromkeys(
        ("properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"), (dict,)
    ),
}
_VALUE_TYPES = {keyword: types for group in _KEYWORDS.values() for keyword, types in group.items()}
_UNENFORCEABLE = (
    "contains",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "disallow",
)
# The drafts that have each keyword, where not all do. In the others it is advisory.
_DRAFTS = {
    **dict.fromkeys(("extends", "divisibleBy"), range(3, 4)),
    **dict.fromkeys(
        ("allOf", "anyOf", "oneOf", "not", "multipleOf", "minProperties", "maxProperties"), range(4, 9999)
    ),
    **dict.fromkeys(("const", "propertyNames"), range(6, 9999)),
    **dict.fromkeys(("if", "then", "else"), range(7, 9999)),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), range(2019, 9999)),
    "dependencies": range(3, 2019),
    "prefixItems": range(2020, 9999),
    "format": range(0),
}


def parse_schema(document: Any) -> Schema:
    return _Parser(document).parse(document)


class _Parser:
    def __init__(self, document: Any) -> None:
        declared = str(document.get("$schema")) if isinstance(document, dict) else ""
        draft = re.search(r"json-schema\.org/draft[-/](\d{2,4})", declared)
        self._draft = int(draft[1]) if draft else _LATEST_DRAFT
        self._resolver = ReferenceResolver(document, "id" if self._draft <= 4 else "$id")
        self._schemas: dict[int, Schema] = {}  # By the identity of the source.
        self._ancestors: list[Schema] = []

    def parse(self, source: Any) -> Schema:
        if isinstance(source, bool):
            return ANYTHING if source else NOTHING
        if not isinstance(source, dict):
            raise JaxgenError(f"a subschema must be an object or a boolean, got {reprlib.repr(source)}")
        if schema := self._schemas.get(id(source)):
            return Schema(Constraints(is_recursive=True), [schema]) if schema in self._ancestors else schema
        if len(self._ancestors) > MAX_DEPTH:
            raise JaxgenError(f"its `$ref`s are nested deeper than the limit of {MAX_DEPTH} levels")
        _check_keywords(source)
        schema = self._schemas[id(source)] = Schema()
        self._ancestors.append(schema)
        advisory = {keyword: value for keyword, value in source.items() if self._is_advisory(keyword, source)}
        self._read_keywords(schema, {keyword: source[keyword] for keyword in source.keys() - advisory.keys()})
        if advisory:
            schema.advisory.append(self._read_keywords(Schema(), advisory))
        if "$ref" in source:
            schema.all_of.insert(0, self.parse(self._resolver.resolve(source)))
        return self._ancestors.pop()

    def _is_advisory(self, keyword: str, source: dict[str, Any]) -> bool:
        is_beside_reference = "$ref" in source and self._draft < 2019 and keyword in (*_VALUE_TYPES, "const")
        return is_beside_reference or (keyword in _DRAFTS and self._draft not in _DRAFTS[keyword])

    def _read_keywords(self, schema: Schema, source: dict[str, Any]) -> Schema:
        if not source.keys().isdisjoint((*_VALUE_TYPES, "format")):
            schema.constraints = self._read_constraints(source)
        schema.all_of += [
            self.parse(part) for part in source.get("allOf", []) + _as_list(source.get("extends", []))
        ]
        if "const" in source:
            schema.all_of.append(_match_values([source["const"]]))
        if "enum" in source:
            schema.all_of.append(_match_values(source["enum"]))
        if "anyOf" in source:
            schema.any_of.append([self.parse(branch) for branch in source["anyOf"]])
        if "oneOf" in source:
            branches = [self.parse(branch) for branch in source["oneOf"]]
            schema.any_of.append(
                [
                    Schema(all_of=[branch], none_of=branches[:index] + branches[index + 1 :])
                    for index, branch in enumerate(branches)
                ]
            )
        if "not" in source:
            schema.none_of.append(self.parse(source["not"]))
        if "if" in source:
            condition, then, otherwise = (
                self.parse(source.get(name, True)) for name in ("if", "then", "else")
            )
            schema.any_of.append(
                [Schema(all_of=[condition, then]), Schema(all_of=[otherwise], none_of=[condition])]
            )
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, dependency in source.get(keyword, {}).items():
                schema.any_of.append(self._read_dependency(name, dependency))
        return schema

    def _read_dependency(self, name: str, dependency: Any) -> list[Schema]:
        is_schema = isinstance(dependency, _SCHEMA)
        present = constrain_kind(
            "object", required=(name, *(() if is_schema else _read_names(_as_list(dependency))))
        )
        present.all_of += [self.parse(dependency)] if is_schema else []
        return [Schema(Constraints(members=(Members({name: NOTHING}),))), present]

    def _read_constraints(self, source: dict[str, Any]) -> Constraints:
        format_name = str(source.get("format"))
        patterns = [Pattern(source["pattern"])] if "pattern" in source else []
        present = source.keys() - ({"required"} if isinstance(source.get("required"), bool) else set())
        implied_types = [
            name for name, keywords in _KEYWORDS.items() if name != "any" and present & keywords.keys()
        ]
        if format_name in FORMAT_PATTERNS:
            patterns.append(Pattern(FORMAT_PATTERNS[format_name], is_search=False))
            implied_types.append("string")
        constraints = Constraints(
            kinds=_read_kinds(_as_list(source.get("type", "any"))),
            is_typed=source.get("type", "any") != "any",
            implied_kinds=_read_kinds(implied_types),
            lower=max(_read_bounds(source, "minimum", "exclusiveMinimum"), default=None),
            upper=min(
                _read_bounds(source, "maximum", "exclusiveMaximum"),
                key=lambda bound: (bound.value, not bound.is_exclusive),
                default=None,
            ),
            divisors=tuple(source[keyword] for keyword in ("multipleOf", "divisibleBy") if keyword in source),
            length=_read_size(source, "Length").intersect(Size(0, FORMAT_MAX_LENGTHS.get(format_name))),
            patterns=tuple(patterns),
            item_count=_read_size(source, "Items"),
            items=self._read_items(source),
            has_unique_items=source.get("uniqueItems", False),
            property_count=_read_size(source, "Properties"),
            members=self._read_members(source),
            lists_properties=bool(source.get("properties") or source.get("patternProperties")),
            required=_read_required(source),
            name_schemas=(self.parse(source["propertyNames"]),) if "propertyNames" in source else (),
        )
        return UNCONSTRAINED if constraints == UNCONSTRAINED else constraints

    def _read_items(self, source: dict[str, Any]) -> tuple[Items, ...]:
        prefix, rest = source.get("prefixItems", []), source.get("items")
        if isinstance(rest, list):
            prefix, rest = rest, source.get("additionalItems")
        items = Items(tuple(map(self.parse, prefix)), None if rest is None else self.parse(rest))
        return (items,) if items.prefix or items.rest else ()

    def _read_members(self, source: dict[str, Any]) -> tuple[Members, ...]:
        properties = {name: self.parse(value) for name, value in source.get("properties", {}).items()}
        patterns = {name: self.parse(value) for name, value in source.get("patternProperties", {}).items()}
        additional = self.parse(source["additionalProperties"]) if "additionalProperties" in source else None
        return (Members(properties, patterns, additional),) if properties or patterns or additional else ()


def _check_keywords(source: dict[str, Any]) -> None:
    for keyword, value in source.items():
        if keyword in _UNENFORCEABLE and not (keyword.startswith("unevaluated") and value is True):
            raise JaxgenError(f"the keyword `{keyword}` is not supported")
        if keyword == "format" and value in UNENFORCEABLE_FORMATS:
            raise JaxgenError(f"the `format` {value!r} is not supported")
        is_valid = keyword not in _VALUE_TYPES or type(value) in _VALUE_TYPES[keyword]
        if is_valid and re.fullmatch("(min|max)(Length|Items|Properties)", keyword):
            is_valid = value >= 0 and not value % 1
        if not is_valid or (keyword in ("multipleOf", "divisibleBy") and value <= 0):
            raise JaxgenError(f"it is not a valid schema, because `{keyword}` is {reprlib.repr(value)}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_kinds(types: list[Any]) -> frozenset[str]:
    for name in types:
        if not isinstance(name, str) or name not in _TYPE_KINDS:
            raise JaxgenError(f"it is not a valid schema, because there is no `type` {reprlib.repr(name)}")
    return frozenset(kind for name in types for kind in _TYPE_KINDS[name])


def _read_bounds(source: dict[str, Any], keyword: str, exclusive_keyword: str) -> list[Bound]:
    exclusive = source.get(exclusive_keyword, False)  # Up to draft 4 it is a flag.
    bounds = [Bound(source[keyword], exclusive is True)] if keyword in source else []
    return bounds if isinstance(exclusive, bool) else [*bounds, Bound(exclusive, True)]


def _read_size(source: dict[str, Any], suffix: str) -> Size:
    maximum = source.get(f"max{suffix}")
    return Size(int(source.get(f"min{suffix}", 0)), None if maximum is None else int(maximum))


def _read_names(names: list[Any]) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise JaxgenError(f"`required` and dependencies must list strings, got {reprlib.repr(names)}")
    return tuple(dict.fromkeys(names))


def _read_required(source: dict[str, Any]) -> tuple[str, ...]:
    """In draft 3, each property says whether it is required."""
    names = source["required"] if isinstance(source.get("required"), list) else []
    properties = source.get("properties", {}).items()
    return _read_names(
        names
        + [name for name, value in properties if isinstance(value, dict) and value.get("required") is True]
    )


def _match_values(values: list[Any]) -> Schema:
    """Returns the schema of an `enum`. An array or an object in it becomes a schema of its own."""
    scalars = tuple(tag_scalar(value) for value in values if not isinstance(value, list | dict))
    branches = [Schema(Constraints(values=scalars))]
    for value in values:
        if isinstance(value, list):
            items = Items(tuple(_match_values([item]) for item in value))
            branches.append(constrain_kind("array", item_count=Size(len(value), len(value)), items=(items,)))
        elif isinstance(value, dict):
            members = Members(
                {name: _match_values([item]) for name, item in value.items()}, additional=NOTHING
            )
            branches.append(constrain_kind("object", members=(members,), required=tuple(value)))
    return Schema(any_of=[branches]) if len(branches) > 1 else branches[0]
