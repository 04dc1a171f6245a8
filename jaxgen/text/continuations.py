"""Tokenises a prompt together with a continuation to score, as a token can span their boundary."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.patterns.choices import get_context, spell_choice
from jaxgen.text.patterns.nfa import FIRST_TOKEN_SYMBOL
from jaxgen.text.prompts import Prompt, PromptEncoder, PromptInput, get_start_token, parse_token_ids
from jaxgen.text.responses.reasoning import Phase


@dataclasses.dataclass(eq=False)
class ChoiceTokens:
    """The tokens by which a prompt's `choices` are scored."""

    after_prompt: list[tuple[list[int], int]]  # As `append_continuation` returns them. Empty in a thought.
    after_thought: list[list[int]]
    logprobs: list[float] | None = None  # Those of `after_prompt`, once a sample has needed them.


def tokenize_choices(
    encoder: PromptEncoder, prompt_input: PromptInput, prompt: Prompt, config: GenerationConfig
) -> ChoiceTokens:
    if not (choices := config.choices) or config.structure != "choices":
        raise JaxgenError("`choice_logprobs` needs `choices`, and no `tool_choice` that requires a call.")

    def tokenize_after(context: str, text: bytes) -> list[int]:
        symbols = spell_choice(text, context, encoder.tokenizer, encoder.vocabulary)
        if all(symbol >= FIRST_TOKEN_SYMBOL for symbol in symbols):
            return [symbol - FIRST_TOKEN_SYMBOL for symbol in symbols]
        return encoder.tokenize(text.decode(errors="replace"))

    parser, ids = prompt.response_parser, prompt.token_ids
    phase = parser.phase if parser else Phase.ANSWER
    after_thought = (
        [] if phase is Phase.ANSWER else [tokenize_after("\n", choice.encode()) for choice in choices]
    )
    if phase is Phase.THOUGHT:
        return ChoiceTokens([], after_thought)
    if prompt.source or (not prompt.truncated and (parser or isinstance(prompt_input, str))):
        config = config.model_copy(update={"token_healing": False, "truncate": None, "max_length": None})
        prompt = encoder.encode(prompt_input, config) if prompt.healed_bytes else prompt
        rows = [append_continuation(encoder, prompt_input, prompt, choice, config) for choice in choices]
    else:  # There is no text of these tokens to tokenise again.
        context = get_context(ids, encoder.vocabulary)
        rows = [
            (ids + tokenize_after(context, prompt.healed_bytes + choice.encode()), len(ids))
            for choice in choices
        ]
    return ChoiceTokens(rows, after_thought)


def append_continuation(
    encoder: PromptEncoder,
    prompt_input: PromptInput,
    prompt: Prompt,
    continuation: Any,
    config: GenerationConfig,
) -> tuple[list[int], int]:
    """Returns all the tokens, and the index of the first one that has a byte of the continuation."""
    context = prompt.token_ids
    if prompt.source:
        if any(len(choices) > 1 for choices in prompt.pending_choices):
            raise JaxgenError("Set `language` to score a transcript.")
        forced = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
        context = context + forced + [token for (token,) in prompt.pending_choices]
    continuation = continuation.tolist() if hasattr(continuation, "tolist") else continuation
    if isinstance(continuation, list | tuple):
        return context + encoder.check_token_ids(parse_token_ids(continuation)), len(context)
    if not isinstance(continuation, str):
        raise JaxgenError(f"A continuation must be text or token ids, got {reprlib.repr(continuation)}.")
    if prompt.source:
        return context + encoder.tokenize(continuation), len(context)
    if not isinstance(prompt_input, str) and not (len(prompt_input) and isinstance(prompt_input[0], Mapping)):
        raise JaxgenError("After a prompt of token ids or embeddings, `continuations` must be token ids.")

    tokens = encoder.encode(prompt_input, config, suffix=continuation).token_ids
    first = count_common_tokens(context, tokens)
    # The tokens differ from here. Those that have only the prompt's bytes still belong to it.
    pieces = encoder.vocabulary.pieces
    prompt_bytes = sum(len(pieces[token]) for token in context[first:]) if prompt_input else 0
    while first < len(tokens) and (prompt_bytes := prompt_bytes - len(pieces[tokens[first]])) >= 0:
        first += 1
    return (tokens, first) if first else ([get_start_token(config), *tokens], 1)


def count_common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
