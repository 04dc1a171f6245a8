"""The result of a row, built from its device state."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxgen.decode.rows import Progress, take_rows
from jaxgen.text.detokenization import StopMatch, detokenize
from jaxgen.text.responses.parser import Response
from jaxgen.text.responses.tool_calls import ToolCall
from jaxgen.transforms.base import Finish, Request


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample of one prompt. `prompt_token_ids + token_ids` is exactly what the model saw and wrote."""

    text: str
    token_ids: list[int]  # With the EOS, or the token that completed the stop.
    prompt_token_ids: list[int]
    finish_reason: Literal["eos", "stop", "length", "error"]
    stop: str | None = None  # The stop string that ended the row.
    error: str | None = None
    index: int = 0  # The prompt's index.
    sample: int = 0
    truncated: int = 0  # Tokens that `truncate` cut from the prompt.
    encoder_token_ids: list[int] | None = None  # For a model whose encoder reads text.
    score: float | None = None  # A beam's log-probability after transforms, with the length penalty.

    # The parts of `text`. Only a chat's is parsed: after any other prompt, all of it is `content`.
    reasoning: str | None = None
    content: str | None = None  # None if the thought was cut, or if there are only tool calls.
    tool_calls: list[ToolCall] = field(default_factory=list)
    is_chat: bool = field(default=False, repr=False)

    # On request. The first three have an entry for each of `token_ids`.
    logprobs: list[float] | None = None
    sampler_logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None  # Ids and log-probabilities, likeliest first.
    prompt_logprobs: list[float | None] | None = None  # None for the first token, and for embeddings.
    prompt_top_logprobs: list[list[tuple[int, float]] | None] | None = None  # With both options above.
    choice_logprobs: dict[str, float] | None = None
    reports: dict[str, Any] | None = None  # From `report` of the user's transforms, as numbers and lists.


def build_completions(
    request: Request, rows: Progress, notes: Mapping[str, Sequence], internal_reports: Set[str]
) -> list[Completion]:
    """Builds a finished request's completions. `notes` overrides the log-probabilities in `rows`."""
    beams = range(count_completions(request))
    return [
        _build_completion(request, take_rows(rows, beam), notes, internal_reports, request.sample + beam)
        for beam in beams
    ]


def count_completions(request: Request) -> int:
    """Beam search returns several. Each sample is a request of its own."""
    return request.config.num_return_sequences if request.config.num_beams > 1 else 1


def detokenize_row(
    request: Request,
    tokens: Sequence[int],
    prompt_length: int,
    stop: StopMatch | None = None,
    marker_ids: frozenset[int] = frozenset(),
) -> str:
    prompt, pieces = request.prompt, request.vocabulary.pieces
    healed_byte_count = len(prompt.healed_bytes) - sum(
        len(pieces[token]) for token in tokens[len(prompt.token_ids) : prompt_length]
    )
    return detokenize(
        tokens[prompt_length:],
        request.vocabulary,
        request.config,
        healed_byte_count=max(healed_byte_count, 0),
        drop_leading_space=prompt.drops_leading_space,
        stop=stop,
        marker_ids=marker_ids,
    )


def parse_response(
    request: Request,
    tokens: Sequence[int],
    prompt_length: int,
    finish_reason: str,
    stop: StopMatch | None = None,
) -> Response:
    """Splits the new text of a chat into its reasoning, its content and its tool calls."""
    parser, vocabulary = request.prompt.response_parser, request.vocabulary
    assert parser
    if finish_reason == "eos" and tokens[-1] in vocabulary.special:
        tokens = tokens[:-1]
    text = detokenize_row(request, tokens, prompt_length, stop, parser.get_marker_ids(vocabulary))
    return parser.parse(text, request.config, is_cut=finish_reason == "length")


def _build_completion(
    request: Request, row: Progress, notes: Mapping[str, Sequence], internal_reports: Set[str], sample: int
) -> Completion:
    prompt, config = request.prompt, request.config
    tokens, start, finish = row.tokens[: row.length].tolist(), int(row.prompt_length), Finish(int(row.finish))
    reports = {name: value.tolist() for name, value in row.reports.items() if name not in internal_reports}
    stop = None
    if finish == Finish.STOP and config.stop_strings and row.reports["stop"] >= 0:
        stop = StopMatch(config.stop_strings[row.reports["stop"]], int(row.reports["overshoot"]))

    def get_recorded(name: str) -> list:
        count, values = len(tokens[start:]), notes.get(name, row.notes[name][: row.length])
        return np.array(values[len(values) - count :]).tolist()

    top = None
    if config.top_logprobs:
        pairs = zip(get_recorded("top_ids"), get_recorded("top_logprobs"), strict=True)
        top = [list(zip(*pair, strict=True))[: config.top_logprobs] for pair in pairs]
    text, finish_reason = detokenize_row(request, tokens, start, stop), finish.name.lower()
    is_plain = not prompt.response_parser or prompt.response_parser.is_identity(config)
    response = (
        Response(None, text, []) if is_plain else parse_response(request, tokens, start, finish_reason, stop)
    )
    return Completion(
        text=text,
        reasoning=response.reasoning,
        content=response.content,
        tool_calls=response.tool_calls,
        is_chat=prompt.is_chat,
        token_ids=tokens[start:],
        prompt_token_ids=tokens[:start],
        finish_reason=finish_reason,  # type: ignore[arg-type]
        stop=stop.text if stop else None,
        error="The logits were not finite, or the masks left no token." if finish == Finish.ERROR else None,
        index=request.index,
        sample=sample,
        truncated=prompt.truncated,
        encoder_token_ids=prompt.source.token_ids
        if prompt.source and prompt.source.embeddings is None
        else None,
        score=float(row.reports["score"]) if config.num_beams > 1 and finish != Finish.ERROR else None,
        logprobs=get_recorded("logprobs") if config.logprobs else None,
        sampler_logprobs=get_recorded("sampler_logprobs") if config.sampler_logprobs else None,
        top_logprobs=top,
        reports=reports or None,
    )
