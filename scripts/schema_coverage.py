"""Measures how many JSON Schemas compile, how fast, and whether samples under them are valid.

    python -m scripts.schema_coverage schemas.jsonl.gz

Each line of the file is `{"name": ..., "schema": ...}`. Samples are drawn from random logits by the decode
step's transform, and checked by `jsonschema` with format checks on. An invalid sample gives exit code 1.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import cyclopts
import fsspec
import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import transformers

from jaxgen import GenerationConfig, JaxgenError
from jaxgen.sharding import ShardingRules
from jaxgen.text.patterns.constraints import get_automaton
from jaxgen.text.prompts import Prompt
from jaxgen.text.vocabulary import Vocabulary
from jaxgen.transforms.base import History, Request, TokenTable
from jaxgen.transforms.grammar import Grammar

_MAX_NEW_TOKENS = 1024
_PUNCTUATION_BIAS = 4.0  # Makes random strings end.


class RandomSampler:
    def __init__(self, tokenizer_name: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
        self._vocabulary = Vocabulary.from_tokenizer(self._tokenizer)
        pieces = self._vocabulary.pieces
        self._table = jax.device_put(TokenTable.build(self._vocabulary, len(pieces), len(pieces)))
        self._bias = _PUNCTUATION_BIAS * jnp.array([not set(b'",]}').isdisjoint(piece) for piece in pieces])
        self._noise = jax.random.gumbel(jax.random.key(0), (16 * len(pieces),))
        self._grammar, self._mesh = Grammar(), ShardingRules().create_mesh()

    def compile_schema(self, schema: Any) -> Request:
        config, prompt = (
            GenerationConfig(json_schema=schema, eos_token_id=self._tokenizer.eos_token_id),
            Prompt([0]),
        )
        return Request(
            prompt=prompt,
            config=config,
            vocabulary=self._vocabulary,
            max_new_tokens=_MAX_NEW_TOKENS,
            min_new_tokens=0,
            max_length=_MAX_NEW_TOKENS + 1,
            index=0,
            sample=0,
            stream=(0, 0),
            automaton=get_automaton(config, prompt, self._vocabulary, self._tokenizer),
        )

    def draw_sample(self, request: Request, seed: int) -> bytes | None:
        """Returns None if the limit cuts the sample. One that meets a dead end is returned as it is."""
        self._grammar = self._grammar.load_tables([request], self._mesh)
        options = jax.tree.map(lambda leaf: np.array([leaf], np.int32), self._grammar.options(request))
        offsets = np.random.default_rng(seed).integers(
            len(self._noise) - len(self._bias), size=_MAX_NEW_TOKENS
        )
        tokens, length = _decode(self._grammar, options, self._table, self._bias, self._noise, offsets)
        pieces = map(self._vocabulary.get_piece, np.asarray(tokens)[: int(length) - 1].tolist())
        return b"".join(pieces) if length < _MAX_NEW_TOKENS else None


@jax.jit
def _decode(
    grammar: Grammar, options: tuple, table: TokenTable, bias: Any, noise: Any, offsets: Any
) -> tuple:
    history = History.from_prompts(jnp.zeros((1, 2), int), jnp.ones(1, int), table)

    def take_step(carry: tuple) -> tuple:
        cursor, tokens, length, _ = carry
        logits = bias + jax.lax.dynamic_slice_in_dim(noise, offsets[length], len(bias))
        logits = grammar.apply(cursor, logits[None], history)
        token = logits.argmax(axis=1)
        is_running = ~table.special[token[0]] & (logits[0, token[0]] > -jnp.inf) & (length + 1 < len(tokens))
        return grammar.update(cursor, token, history), tokens.at[length].set(token[0]), length + 1, is_running

    start = grammar.start(options, history), jnp.zeros(_MAX_NEW_TOKENS, int), 0, True
    return jax.lax.while_loop(lambda carry: carry[-1], take_step, start)[1:3]


def find_violation(text: bytes, schema: Any) -> str | None:
    validator = jsonschema.validators.validator_for(schema)
    try:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).splitlines()[0][:200]
    return None


def read_rows(path: str, every: int) -> Iterator[dict[str, Any]]:
    with fsspec.open(path, compression="infer") as lines:
        yield from map(json.loads, itertools.islice(lines, 0, None, every))


def main(path: str, *, tokenizer: str = "openai-community/gpt2", samples: int = 3, every: int = 1) -> None:
    """Prints each refused schema and each invalid sample, and then the totals.

    Parameters
    ----------
    path: A JSON Lines file, which may be compressed.
    tokenizer: The checkpoint whose vocabulary the masks cover.
    samples: Samples to draw under each schema.
    every: Read only every n-th line.
    """
    sampler = RandomSampler(tokenizer)
    sampler.compile_schema({"type": "null"})  # The vocabulary's trie is built once, and is not timed.
    seconds, row_count, finished_count, invalid_count = [], 0, 0, 0
    for row_count, row in enumerate(read_rows(path, every), 1):
        start = time.process_time()
        try:
            request = sampler.compile_schema(row["schema"])
        except JaxgenError as error:
            print(f"refused {row['name']!r}: {error}")
            continue
        seconds.append(time.process_time() - start)
        for text in filter(
            None, (sampler.draw_sample(request, row_count * samples + n) for n in range(samples))
        ):
            finished_count += 1
            if violation := find_violation(text, row["schema"]):
                invalid_count += 1
                print(f"INVALID {row['name']!r}: {violation!r} in {text[-300:]!r}")
    median, slow, slowest = np.percentile(seconds or [np.nan], [50, 90, 100])
    print(f"accepted: {len(seconds)} of {row_count} schemas ({len(seconds) / max(row_count, 1):.1%})")
    print(f"compile time (CPU): median {median:.3f} s, 90th percentile {slow:.2f} s, maximum {slowest:.1f} s")
    print(f"samples: {finished_count} of {samples * len(seconds)} finished, {invalid_count} invalid")
    sys.exit(bool(invalid_count))


if __name__ == "__main__":
    cyclopts.run(main)
