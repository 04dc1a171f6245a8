"""Selects the rows of the input that a job runs: by `filter`, and the best of each group."""

import math
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator

from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import JobConfig
from jaxgen.jobs.input.row import RECORD_FIELDS, InputRow, is_null
from jaxgen.jobs.input.template import Expression
from jaxgen.jobs.output.records import encode_json

_RESPONSE_FIELDS = frozenset(("custom_id", "response"))  # Of an OpenAI batch's output.


class RowSelector:
    def __init__(self, config: JobConfig, read_rows: Callable[[], Iterable[InputRow]]) -> None:
        self._read_rows = read_rows
        self._filter, self._group_by, self._maximize = (
            None if (source := getattr(config, name)) is None else Expression(name, source)
            for name in ("filter", "group_by", "maximize")
        )
        self._best_rows: dict[int, str | None] | None = None

    def read_rows(self) -> Generator[InputRow]:
        """A row that cannot be evaluated is kept as an error, so that no row is dropped unnoticed."""
        if self._group_by is None:
            yield from self._filter_rows()
            return
        if self._best_rows is None:
            self._best_rows = self._find_best_rows()
        for position, row in enumerate(self._filter_rows()):
            if position in self._best_rows:
                yield row._replace(error=self._best_rows[position])

    def _filter_rows(self) -> Iterator[InputRow]:
        row_count = selected_count = 0
        for row in self._read_rows():
            row_count += 1
            is_readable = not row.error
            if is_readable and row.fields.get("error") and (error := _describe_failed_record(row.fields)):
                row = row._replace(error=error)
            try:
                if self._filter and is_readable and not self._filter.evaluate(row.fields):
                    continue
            except JaxgenError as failure:
                row = row._replace(error=row.error or str(failure))
            selected_count += 1
            yield row
        if row_count and not selected_count:
            raise JaxgenError(f"`filter` selects none of the input's {row_count:,} rows.")

    def _find_best_rows(self) -> dict[int, str | None]:
        """Returns the error, if any, of each group's best row by its position. The first row wins a tie."""
        assert self._group_by and self._maximize
        best: dict[bytes | int, tuple[tuple[bool, float], int, str | None]] = {}
        for position, row in enumerate(self._filter_rows()):
            group: bytes | int = position  # If `group_by` fails, the row is a group of its own.
            score, error = -math.inf, row.error
            try:
                group = encode_json(self._group_by.evaluate(row.fields or {}))
                score = _check_score(self._maximize.evaluate(row.fields or {}))
            except JaxgenError as failure:
                error = error or str(failure)
            if group not in best or (not error, score) > best[group][0]:
                best[group] = (not error, score), position, error
        return {position: error for _, position, error in best.values()}


def _describe_failed_record(fields: dict) -> str | None:
    """Returns None unless the row is an error record in a job's output."""
    if not (RECORD_FIELDS.issubset(fields) or _RESPONSE_FIELDS.issubset(fields)) or is_null(fields["error"]):
        return None
    error = fields["error"]
    return (
        f"The previous job failed on this row. {error.get('message') if isinstance(error, dict) else error}"
    )


def _check_score(value: object) -> float:
    if not isinstance(value, int | float) or is_null(value):
        raise JaxgenError(
            f"`maximize` must give a number, got {reprlib.repr(value)}. Convert text with `| float`."
        )
    return value
