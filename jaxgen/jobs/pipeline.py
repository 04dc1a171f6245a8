"""Submits rows to the engine, and collects each row's samples into its records."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jaxgen.api.language_model import LanguageModel
from jaxgen.engine.completion import Completion, count_completions
from jaxgen.engine.requests import count_prompt_tokens
from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.row import InputRow
from jaxgen.jobs.openai.responses import build_response
from jaxgen.jobs.output.records import (
    RowResult,
    count_row,
    create_failed_sample,
    create_record,
    create_score_result,
    create_selection_result,
    encode_json,
    is_incomplete,
)
from jaxgen.jobs.preparation import PreparedInput, PreparedJob
from jaxgen.transforms.base import Transform

_TOKENIZED_ROW_COUNT = 128  # The tokenizer divides a batch among the cores.


@dataclass
class _RunningRow:
    row: InputRow
    requests: list
    outputs: list = field(default_factory=list)  # Completions or scores.


@dataclass
class Pipeline:
    prepared: PreparedJob
    transforms: Sequence[Transform]
    seed: int
    start_time: int  # The Unix time at which the job's first run started.
    on_result: Callable[[RowResult], object]
    on_tokens: Callable[[int], object]
    _running: dict[int, _RunningRow] = field(default_factory=dict)

    def run(self, lm: LanguageModel, rows: Iterable[tuple[int, InputRow]]) -> None:
        (self._score_rows if self.prepared.config.task == "score" else self._generate_rows)(lm, rows)

    def _generate_rows(self, lm: LanguageModel, rows: Iterable[tuple[int, InputRow]]) -> None:
        create = functools.partial(self.prepared.requests.build_requests, seed=self.seed)
        for completion in lm.run(self._create_requests(rows, create), self.transforms, self.on_tokens):
            running = self._running[completion.index]
            running.outputs.append(completion)
            request = running.requests[-1]
            if len(running.outputs) == request.sample + count_completions(request):
                del self._running[completion.index]
                self._finish_row(
                    running.row,
                    sorted(running.outputs, key=lambda output: output.sample),
                    count_prompt_tokens(running.requests),
                    is_incomplete=any(
                        is_incomplete(output.content or "", output.finish_reason, request.config)
                        for output in running.outputs
                    ),
                )

    def _score_rows(self, lm: LanguageModel, rows: Iterable[tuple[int, InputRow]]) -> None:
        token_ids = self.prepared.config.token_ids
        for request, score in lm.run_scores(
            self._create_requests(rows, self.prepared.requests.build_score_requests)
        ):
            index = request.request.index
            running = self._running[index]
            running.outputs.append(score)
            self.on_tokens(len(score.token_ids))
            if len(running.outputs) == len(running.requests):
                del self._running[index]
                continuations = self.prepared.requests.get_continuations(running.row.fields)
                self.on_result(
                    create_score_result(
                        running.row, index, continuations, running.outputs, request.first, token_ids=token_ids
                    )
                )

    def _create_requests[R](
        self, rows: Iterable[tuple[int, InputRow]], create: Callable[[dict, int], list[R]]
    ) -> Iterator[R]:
        for batch in itertools.batched(rows, _TOKENIZED_ROW_COUNT):
            requests: list[R] = []
            self.prepared.requests.prefetch_prompts(row.fields for _, row in batch if not row.error)
            for index, row in batch:
                try:
                    if row.error:
                        raise JaxgenError(row.error)
                    self._running[index] = running = _RunningRow(row, create(row.fields, index))
                except JaxgenError as error:
                    self._fail_row(row, index, str(error))
                else:
                    requests += running.requests
                if len(requests) >= _TOKENIZED_ROW_COUNT:  # One row can have thousands of samples.
                    yield from requests
                    requests = []
            yield from requests

    def _fail_row(self, row: InputRow, index: int, error: str) -> None:
        sample_count = 1 if self.prepared.is_openai else self.prepared.requests.count_samples(row.fields)
        samples = [create_failed_sample(index, sample, error) for sample in range(sample_count)]
        self._finish_row(row, samples, 0, is_incomplete=False)

    def _finish_row(
        self, row: InputRow, samples: Sequence[Completion], prompt_tokens: int, *, is_incomplete: bool
    ) -> None:
        prepared, config = self.prepared, self.prepared.config
        counters = count_row(row, samples, prompt_tokens, is_incomplete=is_incomplete)
        vocabulary = prepared.model.builder.vocabulary
        if prepared.is_openai:
            metadata = config.model, self.start_time, vocabulary
            records = [build_response(row.fields, samples, prompt_tokens, counters.error, *metadata)]
        else:
            records = [
                create_record(row, sample, prompt_tokens, vocabulary, token_ids=config.token_ids)
                for sample in samples
            ]
        self.on_result(RowResult(counters, list(map(encode_json, records))))


def copy_rows(
    prepared: PreparedInput, rows: Iterable[tuple[int, InputRow]], on_result: Callable[[RowResult], object]
) -> None:
    """Runs `task: select`, in which a record's `text` is the rendered `template`."""
    for index, row in rows:
        text = None
        if prepared.config.template is not None and not row.error:
            try:
                text = str(prepared.finder.extract_prompt(row.fields))
            except JaxgenError as error:
                row = row._replace(error=str(error))
        on_result(create_selection_result(row, index, text))
