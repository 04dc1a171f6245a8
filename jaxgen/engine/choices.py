"""`choice_logprobs`: scores each of a row's choices where its answer starts."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from jaxgen.engine.completion import Completion, parse_response
from jaxgen.engine.scorer import Score, ScoreRequest
from jaxgen.text.responses.reasoning import Phase
from jaxgen.transforms.base import Request


def add_choice_logprobs(
    finished: Sequence[tuple[Request, Completion]],
    run_scores: Callable[[Iterable[ScoreRequest]], Iterator[tuple[ScoreRequest, Score]]],
) -> Sequence[tuple[Request, Completion]]:
    """Samples that answer directly after the same prompt share one set of scores."""
    if not any(request.choices for request, _ in finished):
        return finished
    pending: list[tuple[ScoreRequest, list[float]]] = []

    def queue_rows(request: Request, rows: Iterable[tuple[list[int], int]]) -> list[float]:
        logprobs: list[float] = []  # Filled below.
        pending.extend((ScoreRequest(request, tokens, first), logprobs) for tokens, first in rows)
        return logprobs

    def queue_choices(request: Request, completion: Completion) -> list[float] | None:
        if not (choices := request.choices) or completion.error:
            return None
        if (context := _get_answer_context(request, completion)) is None:
            return None
        if len(context) == len(completion.prompt_token_ids):
            choices.logprobs = (
                queue_rows(request, choices.after_prompt) if choices.logprobs is None else choices.logprobs
            )
            return choices.logprobs
        if len(context) + max(map(len, choices.after_thought)) > request.max_length:
            return None
        return queue_rows(request, ((context + tokens, len(context)) for tokens in choices.after_thought))

    results = list(itertools.starmap(queue_choices, finished))
    scores = list(run_scores([request for request, _ in pending])) if pending else []
    for (_, logprobs), (_, score) in zip(pending, scores, strict=True):
        logprobs.append(score.logprob)
    return [
        (request, completion if logprobs is None else _set_logprobs(request, completion, logprobs))
        for (request, completion), logprobs in zip(finished, results, strict=True)
    ]


def _set_logprobs(request: Request, completion: Completion, logprobs: list[float]) -> Completion:
    return replace(completion, choice_logprobs=dict(zip(request.config.choices or (), logprobs, strict=True)))


def _get_answer_context(request: Request, completion: Completion) -> list[int] | None:
    """Returns the tokens before the answer, or None if the row ended in its thought."""
    parser, prompt_ids = request.prompt.response_parser, completion.prompt_token_ids
    if parser is None or parser.phase is Phase.ANSWER:
        return prompt_ids
    tokens, vocabulary = prompt_ids + completion.token_ids, request.vocabulary
    content = parse_response(request, tokens, len(prompt_ids), completion.finish_reason).content
    if content is None:
        return None
    if completion.finish_reason == "eos" and tokens[-1] in vocabulary.special:
        tokens.pop()
    answer_size = len(content.encode())
    while (
        len(tokens) > len(prompt_ids) and 0 < (size := len(vocabulary.get_piece(tokens[-1]))) <= answer_size
    ):
        answer_size -= size
        tokens.pop()
    return tokens
