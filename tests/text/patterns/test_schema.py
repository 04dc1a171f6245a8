"""Which JSON texts a schema's automaton accepts, against `jsonschema`."""

import contextlib
import datetime
import functools
import json
import random

import jsonschema
import pytest

from jaxgen import JaxgenError
from jaxgen.text.patterns.schema.builder import compile_schema
from jaxgen.text.patterns.schema.formats import FORMAT_PATTERNS
from tests.schemas import (
    BOOLEAN,
    DRAFT_4,
    DRAFT_7,
    INTEGER,
    NUMBER,
    SCHEMAS,
    STRING,
    accepts_text,
    describe_array,
    describe_object,
    describe_string,
    list_moves,
    validate_text,
)

TREE = describe_object(["value"], value=INTEGER, children=describe_array({"$ref": "#"}))
EITHER = describe_object([], a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
CONDITIONAL = describe_object(["a"], a=BOOLEAN, b=INTEGER) | {
    "if": {"properties": {"a": {"const": True}}},
    "then": {"required": ["b"]},
}
MAP = {"patternProperties": {"^x": INTEGER, "y$": {"minimum": 3}}, "properties": {"xy": {"maximum": 4}}}


def nest(depth, wrap, innermost):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), innermost)


def nest_trees(depth):
    return nest(depth, lambda child: {"value": 1, "children": [child]}, {"value": 1})


# A schema, and values on both sides of it. `jsonschema` says which are valid.
CASES = [
    ({"type": "object", "additionalProperties": True}, [{}, {"a": [1, {"b": None}], "c": "d"}, 3]),
    (describe_object(a={}), [{"a": []}, {"a": "x"}, {"a": {"b": 1.5}}, [], "x", {}]),
    ({"enum": [{"a.b": 1}, [1, "x"], True]}, [{"a.b": 1}, {"aab": 1}, [1, "x"], [1], True, 1]),
    ({"const": 10**20 + 1}, [10**20 + 1, 1e20, 10**20]),
    (
        {"enum": [1, 5, "a", "abc", None], "minimum": 2, "maxLength": 2, "type": ["integer", "string"]},
        [1, 5, "a", "abc", None],
    ),
    (STRING | {"pattern": "[0-9]"}, ["room 4b", 'a "4"\n', "room"]),
    (STRING | {"pattern": "^yes$|^no$"}, ["yes", "no", "yesno", "a no"]),
    (STRING | {"pattern": r"^\d{2}\$"}, ["12$", "12$ each", "12"]),
    (describe_string(40, pattern="^a+@b$", minLength=4), ["a@b", "aa@b", "a" * 38 + "@b", "a" * 39 + "@b"]),
    (describe_string(5000, minLength=300), ["é" * 299, "é" * 300, "\n" * 5000, "a" * 5001]),
    (
        describe_array(INTEGER, minItems=500, maxItems=3000),
        [[1] * count for count in (0, 499, 500, 3000, 3001)],
    ),
    (
        describe_array(describe_array(INTEGER, maxItems=2), maxItems=3),
        [[[1, 2]] * 3, [[1, 2, 3]], [[]] * 4, []],
    ),
    (
        {"prefixItems": [STRING, INTEGER], "items": BOOLEAN, "minItems": 1, "maxItems": 5},
        [[], ["a"], [1], ["a", 1, True, True, True], ["a", 1, 1], ["a", 1, *[True] * 4]],
    ),
    (DRAFT_4 | {"items": [STRING], "additionalItems": False}, [["a"], ["a", "b"], [1]]),
    (
        describe_array({"enum": ["a", "b", 1]}, uniqueItems=True, minItems=2),
        [["b", "a", 1], ["a", "a"], ["a"]],
    ),
    (
        {"anyOf": [describe_string(2), STRING | {"minLength": 5}, {"const": "abc"}]},
        ["ab", "abc", "abd", "abcd", "abcdef"],
    ),
    (
        {"anyOf": [describe_array(INTEGER, maxItems=2), describe_array({"const": 1})]},
        [[2, 2], [2, 2, 2], [1] * 5],
    ),
    ({"oneOf": [INTEGER, NUMBER | {"minimum": 3}]}, [2, 3, 3.5, 2.5, 4.0]),
    ({"oneOf": [describe_string(3), STRING | {"pattern": "^a"}]}, ["b", "a", "abcd", "bcde"]),
    (EITHER, [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
    (CONDITIONAL, [{"a": True}, {"a": True, "b": 1}, {"a": False}, {"a": False, "b": 1}]),
    (INTEGER | {"not": {"enum": [0, 7]}}, [0, 7, 70, -7]),
    (
        {"allOf": [describe_object(a=INTEGER), describe_object([], a={"minimum": 2}, b=STRING)]},
        [{"a": 1}, {"a": 2}, {"a": 2, "b": "c"}, {"b": "c"}],
    ),
    (MAP, [{"xy": 3, "x1": -1, "ay": 3.5}, {"xy": 2}, {"xy": 5}, {"x1": 0.5}, {"x1y": 2}, {"x1y": 9}]),
    (
        describe_object(a=STRING) | {"additionalProperties": INTEGER},
        [{"a": "b", "ab": 1, "": 2}, {"a": "b", "c": "d"}],
    ),
    ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 1}, [{"b": 1}, {"c": 1}, {}]),
    (
        describe_object([], a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    (
        DRAFT_7 | describe_object([], a=INTEGER, b=INTEGER) | {"dependencies": {"a": ["b"]}},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}],
    ),
    (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True, "x-order": 1, "format": "int32"}, [1, 2]),
    (
        {
            "$schema": "http://json-schema.org/draft-03/schema#",
            "properties": {"a": {"type": "any", "required": True}},
        },
        [{}, {"a": 1}],
    ),
    (TREE, [nest_trees(5), {"value": 1, "children": [{}]}]),
    *(
        (
            {
                "$defs": {"a/b": INTEGER, "c d~": STRING, "e": {"anyOf": [BOOLEAN], "$anchor": "f"}},
                "$ref": reference,
            },
            [1, "a", True],
        )
        for reference in ("#/$defs/a~1b", "#/$defs/c%20d~0", "#/$defs/e/anyOf/0", "#f")
    ),
    (
        {"$id": "https://example.com/a.json", "$defs": {"b": INTEGER | {"$id": "b.json"}}, "$ref": "b.json"},
        [1, "a"],
    ),
    (
        STRING | {"format": "date"},
        ["2023-02-28", "2023-02-30", "2024-02-29", "1900-02-29", "2000-02-29", "0000-01-01"],
    ),
    (STRING | {"format": "time"}, ["12:00:00", "12:00:00Z", "12:00:00.25+01:00", "24:00:00Z"]),
    (
        STRING | {"format": "date-time"},
        ["2023-01-31T12:00:00+01:00", "2023-01-31T12:00:00", "2023-04-31T12:00:00Z"],
    ),
    (STRING | {"format": "uri"}, ["https://example.com:80/a%20b?c=d#e", "urn:a:b", "a b", "/a"]),
    (STRING | {"format": "ipv6"}, ["::1", "fe80::1:2", "1:2:3:4:5:6:7:8", "1::2::3"]),
]


def is_valid(text, schema):
    with contextlib.suppress(jsonschema.ValidationError):
        validate_text(text, schema)
        return True
    return False


def draw_text(compiled, generator):
    """A random walk that favours punctuation. It returns None if it does not end, and fails at a dead end."""
    text, state, counters = bytearray(), 0, {}
    while len(text) < 400:
        moves = list(list_moves(compiled, state, counters))
        if compiled.dfa.accepting[state] and (not moves or generator.random() < 0.3):
            return text.decode()
        assert moves, text
        weights = [4 if low == high and low in b'"]}' else 1 for low, high, *_ in moves]
        ((low, high, state, counters),) = generator.choices(moves, weights)
        text.append(generator.choice([low, high, generator.randint(low, high)]))
    return None


def check_samples(schema, compiled, count):
    """Validates random texts of the automaton, and returns how many there were."""
    generator = random.Random(0)
    texts = set(filter(None, (draw_text(compiled, generator) for _ in range(count))))
    assert [text for text in texts if not is_valid(text, schema)] == [], schema
    return len(texts)


@pytest.mark.parametrize(("schema", "values"), CASES, ids=lambda value: json.dumps(value)[:40])
def test_automaton_accepts_exactly_the_valid_values(schema, values):
    _, compiled = compile_schema(schema)
    texts = [json.dumps(value, separators=separators) for value in values for separators in (None, ",:")]
    expected = [is_valid(text, schema) for text in texts]
    assert len(set(expected)) == 2
    assert [accepts_text(compiled, text) for text in texts] == expected
    check_samples(schema, compiled, 20)


@pytest.mark.parametrize(
    "schema",
    SCHEMAS + [STRING | {"format": name} for name in FORMAT_PATTERNS],
    ids=lambda value: str(value)[-40:],
)
def test_every_accepted_text_is_valid(schema):
    assert check_samples(schema, compile_schema(schema)[1], 60) > 3


def test_the_format_checks_are_installed():
    assert not any(
        is_valid('"{ "', {"format": name})
        for name in ("date-time", "uri", "hostname", "duration", "json-pointer")
    )


def test_every_day_of_a_leap_cycle_is_a_date():
    _, compiled = compile_schema({"format": "date"})
    days = (datetime.date(2023, 1, 1) + datetime.timedelta(offset) for offset in range(731))
    assert all(accepts_text(compiled, f'"{day}"') for day in days)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"minimum": 1, "maximum": 5},
        {"exclusiveMinimum": 0, "exclusiveMaximum": 100},
        {"minimum": -10.25, "exclusiveMaximum": -0.5},
        {"exclusiveMinimum": -1, "maximum": 0},
        {"minimum": 0.05, "maximum": 2**63 - 1},
        {"multipleOf": 3, "maximum": 99},
        {"multipleOf": 0.25},
    ],
    ids=str,
)
def test_numeric_bounds_are_exact(kind, keywords):
    schema = {"type": kind, **keywords}
    _, compiled = compile_schema(schema)
    numbers = [*range(-12, 112), 2**63 - 1, 2**63][: -2 if "multipleOf" in keywords else None]
    texts = list(map(str, numbers)) + [str(number / 20) for number in range(-230, 230) if number % 20]
    assert [text for text in texts if accepts_text(compiled, text)] == [
        text for text in texts if is_valid(text, schema)
    ]
    for text in ("99.99999999999999999999", "-0.50000000000000000001", f"0.{'0' * 400}1", f"{2**63 - 2}.5"):
        assert not accepts_text(compiled, text) or is_valid(text, schema)


def test_recursion_ends_at_the_stated_depth():
    assert not accepts_text(compile_schema(TREE)[1], json.dumps(nest_trees(6)))


def test_a_declared_property_cannot_be_repeated_with_another_type():
    _, compiled = compile_schema(describe_object(a=STRING) | {"additionalProperties": INTEGER})
    assert not any(accepts_text(compiled, f'{{"a": "b", "{name}": 1}}') for name in ("a", r"\u0061"))


def draw_schema(generator, depth):
    choose = generator.choice

    def draw_child():
        return draw_schema(generator, depth - 1)

    def draw_children():
        return [draw_child() for _ in range(choose([1, 2, 2, 3]))]

    leaves = {
        "type": lambda: choose(
            ["integer", "number", "string", "array", "object", ["string", "null"], ["boolean", "object"]]
        ),
        "enum": lambda: generator.sample([0, 1, 1.0, 2.5, True, None, "a", "ab", "", [], [1], {"a": 1}], 4),
        "const": lambda: choose([1, "a", {"b": "a"}]),
        "pattern": lambda: choose(["^a", "b$", r"^\w+$", r"\D", "^.{2}$"]),
        "format": lambda: choose(["date", "email"]),
        "required": lambda: generator.sample("abc", choose([1, 2])),
        "multipleOf": lambda: choose([2, 0.5]),
        **dict.fromkeys(("minimum", "maximum"), lambda: choose([-1, 0, 1, 2.5, 10])),
        **dict.fromkeys(
            ("minLength", "maxLength", "minItems", "maxItems", "maxProperties"), lambda: choose([0, 1, 2, 3])
        ),
    }
    parents = {
        "properties": lambda: {name: draw_child() for name in generator.sample("abc", 2)},
        "patternProperties": lambda: {choose(["^a", r"\d", "b$"]): draw_child()},
        "dependencies": lambda: {"a": ["b"], "c": draw_child()},
        "dependentSchemas": lambda: {"b": draw_child()},
        "additionalProperties": lambda: choose([False, draw_child()]),
        **dict.fromkeys(("items", "not", "if", "then", "else", "propertyNames"), draw_child),
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), draw_children),
    }
    keywords = generator.sample(list(leaves), choose([0, 1, 1, 2])) + generator.sample(
        list(parents), depth and choose([1, 1, 2])
    )
    return {keyword: (leaves | parents)[keyword]() for keyword in keywords}


def test_random_schemas_accept_only_valid_texts(seeds=range(100)):
    checked_count = 0
    for seed in seeds:
        generator = random.Random(seed)
        schema = generator.choice([{}, DRAFT_4, DRAFT_7]) | draw_schema(
            generator, generator.choice([1, 1, 2])
        )
        with contextlib.suppress(JaxgenError):
            checked_count += bool(check_samples(schema, compile_schema(schema)[1], 30))
    assert checked_count > 0.75 * len(seeds)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (describe_object([], a=describe_array(STRING, uniqueItems=True)), "`uniqueItems`"),
        *(({keyword: {}}, f"`{keyword}`") for keyword in ("contains", "unevaluatedProperties")),
        ({"$dynamicRef": "#a"}, r"`\$dynamicRef`"),
        (NUMBER | {"multipleOf": 0.01}, "`multipleOf` 0.01"),
        ({"type": "object", "minProperties": 2}, "`minProperties` 2"),
        ({"type": "object", "maxProperties": 10**12}, "100,000 states"),
        ({"format": "regex"}, "`format` 'regex'"),
        ({"oneOf": [STRING, STRING]}, "`oneOf`"),
        (INTEGER | {"minimum": 3, "maximum": 2}, "no finite value"),
        (describe_object(a={"$ref": "#"}), "no finite value"),
        ({"$ref": "#"}, "cycle"),
        ({"not": {"$ref": "#"}}, "cycle"),
        ({"$ref": "other.json"}, "'other.json' is not within the schema"),
        ({"properties": 3}, "`properties` is 3"),
        ({"maxLength": -1}, "`maxLength` is -1"),
        ({"type": "text"}, "no `type` 'text'"),
        ({"items": [None]}, "must be an object or a boolean"),
        (nest(2000, describe_array, INTEGER), "deeper than the limit of 100"),
        (
            {"$ref": "#/0", **{str(n): {"$ref": f"#/{n + 1}"} for n in range(2000)}},
            "deeper than the limit of 100",
        ),
        (
            {
                "$ref": "#/0",
                "40": STRING,
                **{
                    str(n): describe_object(a={"$ref": f"#/{n + 1}"}, b={"$ref": f"#/{n + 1}"})
                    for n in range(40)
                },
            },
            "100,000 states",
        ),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
            "1,024 alternatives",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unenforceable_and_oversized_schemas_are_refused_with_the_cause(schema, message):
    with pytest.raises(JaxgenError, match=message):
        compile_schema(schema)


@pytest.mark.parametrize("depth", [30, 98])
def test_deeply_nested_arrays_compile(depth):
    _, compiled = compile_schema(nest(depth, describe_array, INTEGER))
    assert accepts_text(compiled, "[" * depth + "1" + "]" * depth)
