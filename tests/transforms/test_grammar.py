"""The device's masks, counters and tables, against an interpreter of the same automaton."""

import json
import random
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxgen
from jaxgen.sharding import ShardingRules
from jaxgen.text.patterns.masks import build_automaton
from jaxgen.text.patterns.nfa import alternate, concatenate, determinise, match_bytes, match_token
from jaxgen.text.patterns.schema.builder import compile_schema
from jaxgen.text.vocabulary import Vocabulary
from jaxgen.transforms import Grammar, grammar_tables
from jaxgen.transforms.base import TokenTable
from tests.schemas import (
    INTEGER,
    SCHEMAS,
    STRING,
    describe_array,
    describe_object,
    describe_string,
    read_bytes,
    validate_text,
)

EOS, MARKER = 0, 1
ROW_COUNT = 16
COUNTED_SCHEMAS = [
    describe_string(7, minLength=5),
    describe_string(34, pattern=r"^[a-c1é]+@b\.cc$"),
    describe_array(describe_string(3, minLength=2), minItems=3, maxItems=4),
    describe_array(describe_array(describe_array(INTEGER, maxItems=2), minItems=2, maxItems=3), maxItems=2),
    describe_array(describe_object(a=describe_array(STRING, maxItems=2)), minItems=2, maxItems=2),
    {"propertyNames": {"maxLength": 2}, "additionalProperties": describe_string(1), "maxProperties": 2},
]


def create_vocabulary():
    """Every byte, and tokens that cross characters, strings and arrays."""
    generator = random.Random(0)
    parts = [
        *(character.encode() for character in 'abc1"",,[]{}: @.é'),
        b"\\",
        b"\\n",
        b"u00",
        b"\xc3",
        b"\xa9",
    ]
    merged = {b"".join(generator.choices(parts, k=generator.randint(2, 5))) for _ in range(1500)}
    pieces = [b"</s>", b"<call>", *(bytes([byte]) for byte in range(256)), *sorted(merged)]
    return Vocabulary(pieces, frozenset({EOS, MARKER}), frozenset({EOS, MARKER}), False)


VOCABULARY = create_vocabulary()
TABLE = TokenTable.build(VOCABULARY, len(VOCABULARY.pieces), len(VOCABULARY.pieces))
HISTORY = jaxgen.History.from_prompts(np.zeros((ROW_COUNT, 2), np.int32), np.ones(ROW_COUNT, np.int32), TABLE)
apply_grammar, update_grammar = jax.jit(Grammar.apply), jax.jit(Grammar.update)


def create_request(fragment):
    automaton = build_automaton(determinise(fragment), VOCABULARY)
    return SimpleNamespace(automaton=automaton, config=jaxgen.GenerationConfig(eos_token_id=EOS))


def load_tables(grammar, requests):
    return grammar.load_tables(requests, ShardingRules().create_mesh())


def sample_rows(grammar, request):
    """Returns the tokens of each row that ends, and the tokens allowed after each prefix."""
    options = jax.tree.map(lambda leaf: np.array([leaf] * ROW_COUNT, np.int32), grammar.options(request))
    cursor, generator = grammar.start(options, HISTORY), np.random.default_rng(0)
    bias = np.array([len(piece) + 3 * (piece[0] in b'",]}') for piece in VOCABULARY.pieces], np.float32)
    rows, masks = [[] for _ in range(ROW_COUNT)], {}
    for _ in range(80):
        noise = generator.gumbel(size=(ROW_COUNT, len(bias))).astype(np.float32)
        logits = np.asarray(apply_grammar(grammar, cursor, bias + 2 * noise, HISTORY))
        tokens = logits.argmax(axis=1)
        for row, token, row_logits in zip(rows, tokens.tolist(), logits, strict=True):
            if EOS not in row:
                masks[tuple(row)] = np.flatnonzero(np.isfinite(row_logits)).tolist()
                row.append(token)
        cursor = update_grammar(grammar, cursor, tokens, HISTORY)
    return [row[:-1] for row in rows if EOS in row], masks


def join_tokens(tokens):
    return b"".join(VOCABULARY.pieces[token] for token in tokens)


@pytest.mark.parametrize("schema", COUNTED_SCHEMAS, ids=lambda schema: json.dumps(schema)[-50:])
def test_counters_allow_no_invalid_token_and_lead_to_no_dead_end(schema):
    fragment, compiled = compile_schema(schema)
    request = create_request(fragment)
    rows, masks = sample_rows(load_tables(Grammar(), [request]), request)
    assert len(rows) > ROW_COUNT // 2 and all(masks.values())
    for row in rows:
        validate_text(join_tokens(row), schema)
    for prefix in random.Random(0).sample(sorted(masks), 30):
        position = read_bytes(compiled, join_tokens(prefix))
        assert all(
            token == EOS or read_bytes(compiled, VOCABULARY.pieces[token], position)
            for token in masks[prefix]
        )


@pytest.mark.parametrize("schema", [SCHEMAS[1], {}, describe_object(a=describe_string(6))], ids=str)
def test_the_mask_has_every_token_that_can_lead_to_a_match(schema):
    fragment, compiled = compile_schema(schema)
    request = create_request(fragment)
    _, masks = sample_rows(load_tables(Grammar(), [request]), request)
    prefixes = [prefix for prefix in sorted(masks) if b"\\" not in join_tokens(prefix)]
    for prefix in random.Random(0).sample(prefixes, 15):
        position = read_bytes(compiled, join_tokens(prefix))
        pieces = list(enumerate(VOCABULARY.pieces))[MARKER + 1 :]
        expected = [token for token, piece in pieces if read_bytes(compiled, piece, position)]
        assert masks[prefix] == [EOS] * compiled.dfa.accepting[position[0]] + expected


def test_literals_special_tokens_and_schemas_compose():
    arguments, _ = compile_schema(describe_string(2))
    call = concatenate(match_token(MARKER), match_bytes(b"f("), arguments, match_token(MARKER))
    request = create_request(alternate(call, match_bytes(b"<call>")))
    rows, _ = sample_rows(load_tables(Grammar(), [request]), request)
    calls = [row for row in rows if MARKER in row]
    assert calls and {join_tokens(row) for row in rows if MARKER not in row} <= {b"<call>"}
    for row in calls:
        assert (row[0], row[-1]) == (MARKER, MARKER)
        validate_text(join_tokens(row[1:-1]).removeprefix(b"f("), describe_string(2))


def test_tables_reuse_evicted_space_and_grow_without_moving_an_automaton(monkeypatch):
    monkeypatch.setattr(grammar_tables, "_MIN_PAGE_COUNT", 64)
    monkeypatch.setattr(grammar_tables, "_MIN_MASK_COUNT", 64)
    schemas = [describe_object(**{"a" * size: describe_string(2)}) for size in range(1, 24)]
    requests = [create_request(compile_schema(schema)[0]) for schema in schemas]
    grammar = load_tables(Grammar(), requests[:1])
    options, shape = grammar.options(requests[0]), grammar.tables.pages.shape
    for request in requests[1:]:
        grammar = load_tables(grammar, [requests[0], request])
    assert grammar.tables.pages.shape == shape

    grammar = load_tables(grammar, requests)
    assert grammar.tables.pages.shape > shape and grammar.options(requests[0])[:2] == options[:2]
    for index in (0, 9, -1):
        rows, _ = sample_rows(grammar, requests[index])
        assert rows
        for row in rows:
            validate_text(join_tokens(row), schemas[index])


def test_schemas_share_their_masks_at_a_large_vocabulary():
    generator = np.random.default_rng(0)
    characters = generator.integers(32, 127, (150_000, 8), np.uint8)
    pieces = [
        row[:size].tobytes()
        for row, size in zip(characters, generator.integers(3, 9, len(characters)), strict=True)
    ]
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)] + pieces, frozenset(), frozenset(), False)
    schemas = [describe_object(**{f"key{number}": describe_string(1000 + number)}) for number in range(20)]
    automata = [build_automaton(compile_schema(schema)[1], vocabulary) for schema in schemas]
    masks = {id(mask): mask.nbytes for automaton in automata for mask in automaton.masks.values()}
    assert sum(masks.values()) + sum(automaton.words.nbytes for automaton in automata) < 2_000_000
