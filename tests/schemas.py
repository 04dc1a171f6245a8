"""Schemas of the kinds that labelling and extraction jobs use, and references to check automata against."""

import enum
import json

import jsonschema
import pydantic

from jaxgen.text.patterns.nfa import STRING_COUNTER, Action

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, NUMBER, BOOLEAN, STRING = ({"type": name} for name in ("integer", "number", "boolean", "string"))


def describe_object(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def describe_array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def describe_string(max_length, **keywords):
    return {"type": "string", "maxLength": max_length, **keywords}


class Mood(enum.Enum):
    CALM = "calm"
    ANGRY = "angry"


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    mood: Mood
    rating: int = pydantic.Field(ge=1, le=5)
    position: tuple[int, bool]
    nickname: str | None = None


SCHEMAS = [
    describe_object(label={"enum": ["positive", "negative", "neutral"]}, sure=BOOLEAN),
    describe_object(name=STRING, age=INTEGER),
    describe_object(
        ["city"],
        city=describe_string(12),
        postcode={"type": "string", "pattern": "^([A-Z]{2}\\d{2}|none)$"},
        height=NUMBER,
    ),
    describe_object(größe={"enum": ["klein", "groß", "中", 'a "b"', 3, None]}, 名前=describe_string(6)),
    describe_object(
        order=describe_object(
            id=INTEGER,
            lines=describe_array(describe_object(sku=describe_string(4), count=INTEGER), maxItems=2),
        )
    ),
    describe_array({"enum": ["red", "reddish", "blue"]}, minItems=1, maxItems=3),
    describe_object(
        day={"type": "string", "format": "date"},
        note={"type": ["string", "null"], "minLength": 2, "maxLength": 9},
    ),
    {
        "oneOf": [
            describe_object(kind={"const": "call"}, to=describe_string(8)),
            describe_object(kind={"const": "wait"}, seconds=INTEGER),
        ]
    },
    describe_object([], a=BOOLEAN, b=INTEGER, **{'c"d': BOOLEAN}) | {"additionalProperties": False},
    Person.model_json_schema(),
]


def validate_text(text, schema):
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


def list_moves(compiled, state, counters):
    """Yields each allowed range of bytes, with the state and the counters after it."""
    for low, high, target in compiled.dfa.edges[state]:
        if not (counting := compiled.countings[target]):
            yield low, high, target, counters
            continue
        action, counter, bound, distance, _ = counting
        before = counters.get(counter, 0)
        after = 0 if action == Action.RESET else before + (action == Action.INCREMENT)
        if action == Action.CHECK:
            is_allowed = before >= bound
        else:
            is_allowed = (
                after + distance <= bound if counter == STRING_COUNTER else not after or before <= bound
            )
        if is_allowed:
            yield low, high, target, counters | {counter: after}


def read_bytes(compiled, text, position=None):
    """Returns the state and counters after `text`, or None if the automaton rejects it."""
    position = position or (0, {})
    for byte in text:
        moves = list_moves(compiled, *position) if position else ()
        position = next(
            ((state, counters) for low, high, state, counters in moves if low <= byte <= high), None
        )
    return position


def accepts_text(compiled, text):
    position = read_bytes(compiled, text.encode())
    return position is not None and compiled.dfa.accepting[position[0]]
