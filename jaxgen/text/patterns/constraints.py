"""Compiles `choices`, `regex`, `json_schema` and `tool_choice` to automata. Rows share results and errors."""

import functools
import json
from typing import Any, NamedTuple

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.patterns.automaton import Automaton
from jaxgen.text.patterns.choices import get_context, spell_choice
from jaxgen.text.patterns.dfa import build_trie
from jaxgen.text.patterns.encoding import encode_text
from jaxgen.text.patterns.nfa import CounterDfa, determinise
from jaxgen.text.patterns.preamble import PreambleBuilder
from jaxgen.text.patterns.regular_expressions import compile_regex
from jaxgen.text.patterns.schema.builder import compile_schema
from jaxgen.text.patterns.tool_calls import compile_tool_calls
from jaxgen.text.prompts import Prompt
from jaxgen.text.responses.formats import ReasoningFormat, ToolFormat
from jaxgen.text.responses.reasoning import Phase
from jaxgen.text.tools import get_chosen_name, list_callable_tools
from jaxgen.text.vocabulary import Vocabulary

_CACHE_SIZE = 1024


class _Preamble(NamedTuple):
    """What a row writes before its answer."""

    healed_bytes: bytes = b""
    drops_space: bool = False  # It may write a space that is not part of the text.
    reasoning: ReasoningFormat | None = None  # None if the answer comes at once.
    phase: Phase = Phase.ANSWER

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> "_Preamble":
        if (parser := prompt.response_parser) and parser.phase is not Phase.ANSWER:
            return cls(prompt.healed_bytes, False, parser.format.reasoning, parser.phase)
        return cls(prompt.healed_bytes, prompt.drops_leading_space)


def check_constraint(config: GenerationConfig, vocabulary: Vocabulary) -> None:
    """Raises if the constraint of `config` cannot be enforced. `tool_choice` is checked with a prompt."""
    if (name := config.structure) is None or name == "tool_choice":
        return
    if message := _find_error(name, _serialise_option(name, getattr(config, name))):
        raise JaxgenError(message)


def get_automaton(
    config: GenerationConfig, prompt: Prompt, vocabulary: Vocabulary, tokenizer: Any
) -> Automaton | None:
    if (name := config.structure) is None:
        return None
    preamble = _Preamble.from_prompt(prompt)
    if name == "tool_choice":
        assert prompt.response_parser
        tools = _serialise_option("tools", list_callable_tools(config))
        is_parallel = config.parallel_tool_calls and get_chosen_name(config) is None
        result = _get_call_automaton(
            tools, prompt.response_parser.format.tools, is_parallel, vocabulary, preamble
        )
        if isinstance(result, str):
            raise JaxgenError(result)
        return result
    if not config.choices:
        return _get_text_automaton(name, _serialise_option(name, getattr(config, name)), vocabulary, preamble)
    prefix, context = b"", "\n"
    if not preamble.reasoning:  # The healed bytes are tokenised together with each choice.
        prefix = prompt.healed_bytes or b" " * prompt.drops_leading_space
        context, preamble = get_context(prompt.token_ids, vocabulary), _Preamble()
    spellings = _spell_choices(config.choices, prefix, context, tokenizer, vocabulary)
    return _get_choices_automaton(spellings, vocabulary, preamble)


def _serialise_option(name: str, value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise JaxgenError(f"`{name}` cannot be written as JSON: {get_first_line(error)}.") from None


@functools.lru_cache(_CACHE_SIZE)
def _find_error(name: str, value_as_json: str) -> str | None:
    try:
        _compile_option(name, value_as_json)
    except JaxgenError as error:
        return str(error)
    return None


@functools.lru_cache(32)  # These hold many Python objects, and are needed only until the masks are built.
def _compile_option(name: str, value_as_json: str) -> CounterDfa:
    value = json.loads(value_as_json)
    try:
        if name == "json_schema":
            return compile_schema(value)[1]
        texts = compile_regex(value) if name == "regex" else build_trie(map(ord, choice) for choice in value)
        if not (compiled := determinise(encode_text(texts))).dfa:
            raise JaxgenError("it matches no text")
    except (JaxgenError, UnicodeEncodeError) as error:
        raise JaxgenError(f"`{name}` cannot be used: {error}.") from None
    return compiled


@functools.lru_cache(_CACHE_SIZE)
def _get_text_automaton(
    name: str, value_as_json: str, vocabulary: Vocabulary, preamble: _Preamble
) -> Automaton:
    return _build_automaton(_compile_option(name, value_as_json), vocabulary, preamble)


@functools.lru_cache(_CACHE_SIZE)
def _get_call_automaton(
    schemas_as_json: str,
    tool_format: ToolFormat,
    is_parallel: bool,
    vocabulary: Vocabulary,
    preamble: _Preamble,
) -> Automaton | str:
    """Returns an error as its message, so that the cache keeps it."""
    try:
        calls = compile_tool_calls(
            json.loads(schemas_as_json), tool_format, vocabulary, is_parallel=is_parallel
        )
    except (JaxgenError, UnicodeEncodeError) as error:
        return f"`tool_choice` cannot be used: {error}."
    return _build_automaton(calls, vocabulary, preamble, is_call=True)


@functools.lru_cache(_CACHE_SIZE)
def _spell_choices(
    choices: tuple[str, ...], prefix: bytes, context: str, tokenizer: Any, vocabulary: Vocabulary
) -> tuple[tuple[int, ...], ...]:
    return tuple(spell_choice(prefix + choice.encode(), context, tokenizer, vocabulary) for choice in choices)


@functools.lru_cache(_CACHE_SIZE)
def _get_choices_automaton(
    spellings: tuple[tuple[int, ...], ...], vocabulary: Vocabulary, preamble: _Preamble
) -> Automaton:
    trie = build_trie(spellings)
    return _build_automaton(CounterDfa(trie, [None] * len(trie)), vocabulary, preamble)


def _build_automaton(
    source: CounterDfa, vocabulary: Vocabulary, preamble: _Preamble, *, is_call: bool = False
) -> Automaton:
    from jaxgen.text.patterns.masks import build_automaton  # Importing Numba takes long.

    if not (preamble.healed_bytes or preamble.drops_space or preamble.reasoning):
        return build_automaton(source, vocabulary)
    builder, start = PreambleBuilder(source, vocabulary), 0
    if preamble.reasoning:
        start = builder.add_reasoning(preamble.reasoning, preamble.phase, is_call=is_call)
    for byte in reversed(preamble.healed_bytes):
        start = builder.add_branch(None, byte, start)
    if preamble.drops_space and not preamble.healed_bytes:
        start = builder.add_branch(start, ord(" "), start)
    return build_automaton(builder.result, vocabulary, start)
