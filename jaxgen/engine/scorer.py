"""Scores continuations. They are packed and share prefixes as prompts do in generation."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxgen.decode.rows import take_rows
from jaxgen.decode.scoring import BLOCK, read_targets
from jaxgen.decode.step import compute_logits, run_forward
from jaxgen.engine.completion import Completion
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.prefill_queue import Segment
from jaxgen.engine.row import Row
from jaxgen.engine.scheduler import Scheduler
from jaxgen.errors import JaxgenError
from jaxgen.models.protocol import Model
from jaxgen.settings.options import MAX_TOP_LOGPROBS
from jaxgen.sharding import to_host
from jaxgen.text.chat import CHAT_OPTIONS
from jaxgen.transforms.base import Request, pad_ids

_SCORE_OPTIONS = (
    *CHAT_OPTIONS,
    "continue_final_message",
    "split_special_tokens",
    "language",
    "task",
    "bos_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
)


class ScoreRequest(NamedTuple):
    request: Request
    tokens: list[int]
    first: int  # The index of the first token to score.
    top_count: int = 0  # The number of likeliest tokens to report at each position.


@dataclass(frozen=True)
class Score:
    """The model's log-probability of a continuation, before any transform."""

    logprob: float
    token_logprobs: list[float]
    token_ids: list[int]
    is_greedy: bool  # Each token is the likeliest at its position.
    top_logprobs: list[list[tuple[int, float]]] | None = field(default=None, repr=False)


def check_score_options(names: Iterable[str]) -> None:
    if unused := next((name for name in names if name not in _SCORE_OPTIONS), None):
        raise JaxgenError(f"`{unused}` has no effect on a score. These do: {', '.join(_SCORE_OPTIONS)}.")


@dataclass(eq=False)
class _ScoredRow(Row):
    first: int = 0
    top_count: int = 0
    top_logprobs: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    results: dict[int, tuple[float, bool]] = field(default_factory=dict)

    @property
    def beams(self) -> int:
        return 1

    @property
    def max_stored_length(self) -> int:
        return len(self.tokens) - 1

    @property
    def max_cached_length(self) -> int:
        return self.first - 1

    def to_score(self) -> Score:
        positions = range(self.first, len(self.tokens))
        logprobs = [self.results[position][0] for position in positions]
        return Score(
            logprob=sum(logprobs),
            token_logprobs=logprobs,
            token_ids=self.tokens[self.first :],
            is_greedy=all(self.results[position][1] for position in positions),
            top_logprobs=[self.top_logprobs[position] for position in positions] if self.top_count else None,
        )


def run_scoring(
    runner: ModelRunner, requests: Iterable[ScoreRequest], prefix_source: Scheduler | None = None
) -> Iterator[tuple[ScoreRequest, Score]]:
    """Yields scores in the order of `requests`.

    `prefix_source` is an open scheduler with the same weights. Its cached prompts are not computed again.
    """
    kv_cache = runner.kv_cache
    with kv_cache.open_scheduler() as scheduler:
        for group, source in zip(
            scheduler.groups, prefix_source.groups if prefix_source else (), strict=False
        ):
            group.prefill_queue.prefix_cache = source.prefill_queue.prefix_cache
        for batch in itertools.batched(requests, kv_cache.plan.max_batch_size * len(scheduler.groups)):
            rows = [
                _ScoredRow(request, tokens, runner.spec.short_context, first=first, top_count=top_count)
                for request, tokens, first, top_count in batch
            ]
            # Rows with a common prefix become adjacent, so that it is still cached for each of them.
            scheduler.waiting += sorted(
                (row for row in rows if row.first < len(row.tokens)), key=lambda row: row.tokens
            )
            while scheduler.waiting:
                with kv_cache.lock:
                    kv_cache.schedule(scheduler)
                    _score_running_rows(runner, scheduler)
            yield from zip(batch, map(_ScoredRow.to_score, rows), strict=True)


def add_prompt_logprobs(
    finished: Sequence[tuple[Request, Completion]],
    run_scores: Callable[[Iterable[ScoreRequest]], Iterator[tuple[ScoreRequest, Score]]],
) -> list[Completion]:
    """Scores the prompts whose config has `prompt_logprobs`. Generation computes no logits for a prompt."""
    requests = [
        ScoreRequest(request, completion.prompt_token_ids, 1, request.config.top_logprobs)
        for request, completion in finished
        if request.config.prompt_logprobs
    ]
    scores = (score for _, score in (run_scores(requests) if requests else ()))

    def add_score(completion: Completion, score: Score) -> Completion:
        pairs = zip(score.token_ids, score.token_logprobs, strict=True)
        return replace(
            completion,
            prompt_logprobs=[None, *(logprob if token >= 0 else None for token, logprob in pairs)],
            prompt_top_logprobs=None if score.top_logprobs is None else [None, *score.top_logprobs],
        )

    return [
        add_score(completion, next(scores)) if request.config.prompt_logprobs else completion
        for request, completion in finished
    ]


def read_top_logprobs(
    model: Model, hidden: Any, indices: Int[Array, "block"]
) -> tuple[Float[Array, "block top"], Int[Array, "block top"]]:
    """Returns the log-probabilities and ids of the likeliest successors of the tokens at `indices`."""
    logprobs = jax.nn.log_softmax(compute_logits(model, take_rows(hidden, indices)))
    return jax.lax.top_k(logprobs, min(MAX_TOP_LOGPROBS, model.spec.vocab_size))


def _score_running_rows(runner: ModelRunner, scheduler: Scheduler) -> None:
    pending, pending_top = [], []
    for chunks, tokens, cache in runner.iterate_prefill_chunks(scheduler):
        hidden, cache = runner.run_program(run_forward, cache, tokens)
        runner.update_cache(cache)
        for block in itertools.batched(_list_targets(chunks, len(tokens.ids) // len(chunks)), BLOCK):
            indices = pad_ids([index for index, _, _ in block], BLOCK)  # The last token is usually padding.
            targets = pad_ids([max(row.tokens[position], 0) for _, row, position in block], BLOCK, fill=0)
            pending.append((block, runner.run_program(read_targets, hidden, indices, targets, donate=False)))
            if any(row.top_count for _, row, _ in block):
                pending_top.append(
                    (block, runner.run_program(read_top_logprobs, hidden, indices, donate=False))
                )
    for block, values in pending:
        logprobs, is_greedy = (part.tolist() for part in to_host(values, runner.mesh))
        for (_, row, position), result in zip(block, zip(logprobs, is_greedy, strict=True), strict=False):
            row.results[position] = result
    for block, values in pending_top:
        logprobs, ids = (part.tolist() for part in to_host(values, runner.mesh))
        for (_, row, position), *top in zip(block, ids, logprobs, strict=False):
            row.top_logprobs[position] = list(zip(*top, strict=True))[: row.top_count]
    for replica in scheduler.groups:
        while replica.running:
            replica.remove(replica.running[0])


def _list_targets(chunks: Sequence[Sequence[Segment]], size: int) -> Iterator[tuple[int, _ScoredRow, int]]:
    """For each token whose successor is scored, yields its index, its row and the successor's position."""
    for replica, chunk in enumerate(chunks):
        successors = ((row, position + 1) for row, positions in chunk for position in positions)
        for index, (row, position) in enumerate(successors, replica * size):
            assert isinstance(row, _ScoredRow)
            if position >= row.first:
                yield index, row, position
