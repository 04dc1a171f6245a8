"""Checks every row of a job's input, for `jaxgen plan`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.row import InputRow
from jaxgen.jobs.preparation import PreparedJob
from jaxgen.jobs.reports.lengths import format_lengths

_MAX_CAUSE_COUNT = 20
_MAX_LOCATION_COUNT = 50  # For each cause.
_VALUES = re.compile(r"\d[\d,]*|, got .*", re.DOTALL)  # Errors that differ only in these have one cause.


def iterate_requests(prepared: PreparedJob) -> Iterator[tuple[InputRow, list[Any]]]:
    """Yields each of the job's rows with its requests. A row that would fail has an error and no requests."""
    indices, builder = prepared.indices, prepared.requests
    rows = itertools.islice(prepared.read_rows(), indices.start, indices.stop, indices.step)
    for index, row in zip(indices, rows, strict=True):
        requests: list[Any] = []
        try:
            if not row.error:
                is_scoring = prepared.config.task == "score"
                requests = (
                    builder.build_score_requests(row.fields, index)
                    if is_scoring
                    else builder.build_requests(row.fields, index, 0)
                )
        except JaxgenError as error:
            row = row._replace(error=str(error))
        yield row, requests


@dataclass
class _RowGroup:
    first_message: str
    row_count: int = 0
    locations: list[str] = field(default_factory=list)

    def add(self, location: str) -> None:
        self.row_count += 1
        if len(self.locations) < _MAX_LOCATION_COUNT:
            self.locations.append(location)

    def describe(self) -> Iterator[str]:
        first, *others = self.locations
        yield f"  {first}: {self.first_message}"
        if others:
            unlisted_count = self.row_count - len(self.locations)
            yield f"    Also: {', '.join(others)}" + f" and {unlisted_count:,} more" * bool(unlisted_count)


class RowCheck:
    def __init__(self, prepared: PreparedJob) -> None:
        self._row_count = len(prepared.indices)
        self._prompt_lengths: Counter[int] = Counter()
        self._failures: dict[str, _RowGroup] = {}
        self._limited = _RowGroup("The context ends before `max_new_tokens`.")
        self._truncated = _RowGroup("`truncate` cuts the prompt.")
        for row, requests in iterate_requests(prepared):
            if row.error:
                self._add_failure(row.location, row.error)
            else:
                is_scoring = prepared.config.task == "score"
                self._add_request(row.location, requests[0].request if is_scoring else requests[0])

    @property
    def has_only_failures(self) -> bool:
        return bool(self._failures) and not self._prompt_lengths

    def describe(self) -> Iterator[str]:
        valid_count = self._prompt_lengths.total()
        yield f"Input: {self._row_count:,} rows, of which {valid_count:,} can run"
        if valid_count:
            yield f"Prompt tokens: {format_lengths(self._prompt_lengths)}"
        if self._failures:
            yield f"Rows that will fail: {self._row_count - valid_count:,}"
            for group in self._failures.values():
                yield from group.describe()
        for group, title in ((self._truncated, "are truncated"), (self._limited, "may end early")):
            if group.row_count:
                yield f"Rows that {title}: {group.row_count:,}"
                yield from group.describe()

    def _add_failure(self, location: str, error: str) -> None:
        cause = _VALUES.sub("", error)
        if cause not in self._failures and len(self._failures) >= _MAX_CAUSE_COUNT:
            cause = error = "Other causes."
        self._failures.setdefault(cause, _RowGroup(error)).add(location)

    def _add_request(self, location: str, request: Any) -> None:
        prompt = request.prompt
        self._prompt_lengths[(prompt.source or prompt).length] += 1
        if prompt.truncated:
            self._truncated.add(location)
        if prompt.length + (request.config.max_new_tokens or 0) > request.max_length:
            self._limited.add(location)
