"""Reads the records of a finished output."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from typing import Any

from jaxgen.jobs.output.records import Record
from jaxgen.jobs.output.store import OutputStore
from jaxgen.locations import wrap_io_errors

_READ_BYTES = 2**22


def read_records(store: OutputStore) -> Iterator[Record]:
    for path in store.list_output_files():
        with _open_file(store, path) as file:
            if store.is_parquet:
                from jaxgen.jobs.output.parquet import read_parquet_records

                yield from read_parquet_records(file)
            else:
                yield from map(json.loads, file)


def count_records(store: OutputStore) -> int | None:
    """Returns the number of complete records in the output, or None if a file cannot be decoded."""
    record_count = 0
    for path in store.list_output_files():
        with _open_file(store, path) as file:
            try:
                record_count += _count_parquet_rows(file) if store.is_parquet else _count_lines(file)
            except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
                return None
    return record_count


@contextlib.contextmanager
def _open_file(store: OutputStore, path: str) -> Iterator[Any]:
    with wrap_io_errors(f"Cannot read {store.output}"), store.fs.open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file


def _count_lines(file: Any) -> int:
    return sum(block.count(b"\n") for block in iter(lambda: file.read(_READ_BYTES), b""))


def _count_parquet_rows(file: Any) -> int:
    import pyarrow.parquet  # Slow to import.

    return pyarrow.parquet.read_metadata(file).num_rows
