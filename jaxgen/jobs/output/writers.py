"""Writes records in index order: as JSON Lines or Parquet, or to standard output."""

import gzip
import heapq
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from jaxgen.errors import JaxgenError
from jaxgen.jobs.output.parts import PartDirectory
from jaxgen.jobs.output.records import RowResult
from jaxgen.jobs.output.store import OutputStore
from jaxgen.jobs.output.summary import Summary
from jaxgen.locations import create_file, wrap_io_errors


def merge_parts(directories: Sequence[PartDirectory], store: OutputStore, indices: range) -> Summary:
    """Writes the rows `indices` to the temporary file of a single-file output, which the caller publishes."""
    summary = Summary(store.output)
    records = _extract_records(_read_results(directories, indices), indices, summary)
    with store.create_temporary_file() as file:
        if store.is_parquet:
            from jaxgen.jobs.output.parquet import write_parquet

            write_parquet(file, records)
        elif store.path.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", 6, file) as compressed:
                _write_lines(compressed, records)
        else:
            _write_lines(file, records)
    return summary


def stage_files(
    directories: Sequence[PartDirectory],
    store: OutputStore,
    files: Mapping[str, range],
    input_field: Any,
    inputs: Iterator[tuple[int, Any]],
) -> Summary:
    """Writes consecutive `files` of a directory output, which the caller publishes."""
    from jaxgen.jobs.output.parquet import write_typed_parquet

    summary, ranges = Summary(store.output), list(files.values())
    results = _read_results(directories, range(ranges[0].start, ranges[-1].stop) if ranges else range(0))
    for name, indices in files.items():
        with (
            wrap_io_errors(f"Cannot write {store.output}"),
            create_file(store.fs, f"{store.staging.path}/{name}") as file,
        ):
            write_typed_parquet(file, _extract_records(results, indices, summary), input_field, inputs)
    return summary


def _read_results(directories: Sequence[PartDirectory], indices: range) -> Iterator[RowResult]:
    return heapq.merge(
        *(parts.read_results(indices.start, indices.stop) for parts in directories),
        key=lambda result: result.counters.row_index,
    )


def _extract_records(results: Iterator[RowResult], indices: range, summary: Summary) -> Iterator[bytes]:
    """Consumes one result for each of `indices`, and adds it to `summary`."""
    for index in indices:
        if (result := next(results, None)) is None or result.counters.row_index != index:
            raise JaxgenError(f"Row {index} is missing from the parts of {summary.output}. Rerun the job.")
        summary.add(result)
        yield from result.records


class StdoutWriter:
    """Writes JSON Lines to standard output. A row is buffered until all earlier rows are written."""

    def __init__(self, indices: Iterable[int]) -> None:
        self._indices = iter(indices)
        self._next_index = next(self._indices, None)
        self._buffered: dict[int | None, list[bytes]] = {}
        sys.stdout.flush()
        # After a failed write, Python's buffer would fail again at exit, with a second message.
        self._stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)

    def add(self, result: RowResult) -> None:
        self._buffered[result.counters.row_index] = result.records
        while self._next_index in self._buffered:
            data = memoryview(b"\n".join(self._buffered.pop(self._next_index)) + b"\n")
            with wrap_io_errors("Cannot write to standard output"):
                while data:  # A raw write can be partial.
                    data = data[self._stream.write(data) or 0 :]
                self._stream.flush()
            self._next_index = next(self._indices, None)


def _write_lines(file: BinaryIO | gzip.GzipFile, records: Iterator[bytes]) -> None:
    for group in itertools.batched(records, 256):
        file.write(b"\n".join(group) + b"\n")
