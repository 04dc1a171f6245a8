"""Rebuilds a finished job's rows from its output, so that a retry or a longer input can continue the job."""

import contextlib
import itertools
from collections.abc import Iterator

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.row import InputRow
from jaxgen.jobs.output.readers import read_records
from jaxgen.jobs.output.records import (
    Record,
    RowCounters,
    RowResult,
    count_repeats,
    encode_json,
    is_incomplete,
    list_samples,
)
from jaxgen.jobs.output.store import OutputStore
from jaxgen.jobs.preparation import PreparedInput, PreparedJob


def restore_results(store: OutputStore, prepared: PreparedInput) -> Iterator[RowResult]:
    """The input must start with the rows that the job has read."""
    groups = itertools.groupby(read_records(store), _get_row_index)
    with contextlib.closing(prepared.read_rows()) as rows:
        for expected_index, ((index, group), row) in enumerate(zip(groups, rows, strict=False)):
            try:
                if index != expected_index:
                    raise ValueError
                records = list(group)
                counters = _count_records(prepared, row, index, records)
            except (ValueError, LookupError, TypeError):
                raise JaxgenError(
                    f"{store.output} was modified after the job finished, at the records of row "
                    f"{expected_index}. Restore it, or start over with `overwrite=true`."
                ) from None
            yield RowResult(counters, list(map(encode_json, records)))


def _get_row_index(record: Record) -> object:
    """An OpenAI response has the index only in its id."""
    if not isinstance(record, dict):
        return None
    suffix = str(record.get("id")).removeprefix("batch_req_")
    return int(suffix) if "response" in record and suffix.isdecimal() else record.get("index")


def _count_records(prepared: PreparedInput, row: InputRow, index: int, records: list[Record]) -> RowCounters:
    samples = [sample for record in records for sample in list_samples(record)]
    repeat_count, is_cut = 0, False
    if isinstance(prepared, PreparedJob) and prepared.config.task == "generate":
        tokenizer = prepared.model.builder.tokenizer
        for sample in samples:
            ids = sample.token_ids or tokenizer.encode(sample.text, add_special_tokens=False, verbose=False)
            repeat_count += count_repeats(ids)
        if any(sample.finish_reason == "length" for sample in samples):
            with contextlib.suppress(JaxgenError):  # The row may be invalid under the new options.
                config = prepared.requests.build_requests(row.fields, index, 0)[-1].config
                is_cut = any(
                    is_incomplete(
                        sample.text if sample.content is None else sample.content,
                        sample.finish_reason,
                        config,
                    )
                    for sample in samples
                )
    return RowCounters(
        index,
        samples[0].prompt_tokens,
        sum(sample.completion_tokens for sample in samples),
        [sample.finish_reason for sample in samples],
        next((sample.error for sample in samples if sample.error), None),
        repeat_count,
        row.location if is_cut else None,
    )
