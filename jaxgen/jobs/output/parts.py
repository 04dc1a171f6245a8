"""Parts: the files that hold a job's finished rows until they are merged into its output.

A part is never appended to, so object stores work. It is gzip, whose checksum detects a torn write. It has
one line for each row, in index order: the row's counters, then its records, separated by tabs.
A row can be in several parts, and then the one of the latest attempt counts.
"""

import collections
import contextlib
import functools
import gzip
import heapq
import itertools
import json
import math
import posixpath
import secrets
import threading
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from fsspec import AbstractFileSystem

from jaxgen.errors import JaxgenError
from jaxgen.jobs.output.records import RowCounters, RowResult, encode_json
from jaxgen.locations import (
    MAX_CONCURRENT_REQUESTS,
    apply_concurrently,
    create_file,
    remove_file,
    wrap_io_errors,
)

_MAX_PART_BYTES = 8 * 2**20  # Bounds memory, when writing and when merging.
_INDEX_DIGITS = 12


class _PartName(NamedTuple):
    first_index: int
    last_index: float = math.inf
    attempt: int = 0
    saved_milliseconds: int = 0

    @classmethod
    def parse(cls, name: str) -> Self:
        """The last field is random. An older part has only the first index before it."""
        return cls(*map(int, name.split("-")[:-1]))


class PartDirectory:
    def __init__(self, fs: AbstractFileSystem, path: str, attempt: int = 0) -> None:
        """`attempt` is that of the rows that this object writes."""
        self._fs, self._path, self._attempt = fs, path, attempt

    def write_part(self, results: Sequence[RowResult]) -> None:
        results = sorted(results, key=_get_row_index)
        lines = b"\n".join(b"\t".join([encode_json(result.counters), *result.records]) for result in results)
        indices = f"{_get_row_index(results[0]):0{_INDEX_DIGITS}}-{_get_row_index(results[-1])}"
        name = f"{indices}-{self._attempt}-{math.ceil(time.time() * 1000)}-{secrets.token_hex(8)}.gz"
        self.write_file(name, gzip.compress(lines, 1))

    def write_file(self, name: str, data: bytes) -> None:
        path = f"{self._path}/{name}"
        with wrap_io_errors(f"Cannot write to {self._path}"), create_file(self._fs, path) as file:
            file.write(data)

    def list_files(self) -> list[str]:
        with wrap_io_errors(f"Cannot list {self._path}"):
            self._fs.invalidate_cache()
            paths = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        return sorted(map(posixpath.basename, paths))

    def has_results(self) -> bool:
        return any(self._decode_part(self._read_file(name)) for name in self._list_parts())

    def read_results(self, start: int = 0, stop: float = math.inf) -> Generator[RowResult]:
        """Yields each saved row whose index is in [`start`, `stop`) once, in index order."""
        for index, group in itertools.groupby(self._merge_parts(start, stop), _get_row_index):
            if start <= index < stop:
                yield functools.reduce(_choose_result, group)

    def _merge_parts(self, start: int, stop: float) -> Iterator[RowResult]:
        """A k-way merge by index and attempt, which opens each part at its first row."""
        heap: list[tuple[int, int, str, RowResult, Iterator[RowResult]]] = []

        def push_next(name: str, remaining: Iterator[RowResult]) -> None:
            if result := next(remaining, None):
                heapq.heappush(heap, (result.counters.row_index, result.attempt, name, result, remaining))

        def pop_before(limit: float) -> Iterator[RowResult]:
            while heap and heap[0][0] < limit:
                _, _, name, result, remaining = heapq.heappop(heap)
                push_next(name, remaining)
                yield result

        parsed = {name: _PartName.parse(name) for name in self._list_parts()}
        names = [
            name for name, part in parsed.items() if part.first_index < stop and part.last_index >= start
        ]
        for name, data in self._prefetch_parts(names):
            yield from pop_before(parsed[name].first_index)
            push_next(name, map(functools.partial(_parse_line, parsed[name]), self._decode_part(data)))
        yield from pop_before(math.inf)

    def remove(self) -> None:
        paths = [f"{self._path}/{name}" for name in self.list_files()]
        with wrap_io_errors(f"Cannot remove {self._path}"):
            apply_concurrently(lambda path: remove_file(self._fs, path), paths)
            with contextlib.suppress(OSError):  # An object store has no empty directories.
                self._fs.rmdir(self._path)

    def _list_parts(self) -> list[str]:
        return [name for name in self.list_files() if name.endswith(".gz")]

    def _prefetch_parts(self, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yields each part's name and data in order, with a bounded number of reads in progress."""
        reads: collections.deque[tuple[str, Future[bytes]]] = collections.deque()
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            for name in names:
                reads.append((name, pool.submit(self._read_file, name)))
                if len(reads) == MAX_CONCURRENT_REQUESTS:
                    oldest_name, oldest_read = reads.popleft()
                    yield oldest_name, oldest_read.result()
            yield from ((name, read.result()) for name, read in reads)

    def _read_file(self, name: str) -> bytes:
        with wrap_io_errors(f"Cannot read {self._path}/{name}"):
            return self._fs.cat_file(f"{self._path}/{name}")

    @staticmethod
    def _decode_part(data: bytes) -> list[bytes]:
        """Returns a part's lines. A corrupt part has none, so its rows run again."""
        try:
            return gzip.decompress(data).splitlines()
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return []


def _get_row_index(result: RowResult) -> int:
    return result.counters.row_index


def _parse_line(part: _PartName, line: bytes) -> RowResult:
    counters, *records = line.split(b"\t")
    return RowResult(
        RowCounters(*json.loads(counters.decode())), records, part.attempt, part.saved_milliseconds / 1000
    )


def _choose_result(earlier: RowResult, later: RowResult) -> RowResult:
    """A retry that fails does not replace a result in which more samples succeeded."""
    earlier_count, later_count = (
        sum(reason != "error" for reason in result.counters.finish_reasons) for result in (earlier, later)
    )
    return (
        earlier._replace(attempt=later.attempt)
        if later.counters.error and later_count < earlier_count
        else later
    )


class PartWriter:
    """Buffers finished rows. A thread flushes them periodically, even while the main thread is blocked."""

    def __init__(self, parts: PartDirectory, interval_seconds: float) -> None:
        self._parts, self._interval_seconds = parts, interval_seconds
        self._buffer: list[RowResult] = []
        self._buffer_bytes = 0
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._has_failed = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._flush_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self.flush()

    def add(self, result: RowResult) -> None:
        with self._lock:
            self._buffer.append(result)
            self._buffer_bytes += sum(map(len, result.records))
            # A failed background flush is retried here, where the error reaches the caller.
            if self._has_failed or self._buffer_bytes > _MAX_PART_BYTES:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                if self._buffer:
                    self._parts.write_part(self._buffer)
            except JaxgenError as error:
                self._has_failed = True
                raise JaxgenError(f"{error}. The same command resumes from the saved rows.") from None
            self._buffer, self._buffer_bytes, self._has_failed = [], 0, False

    def _flush_periodically(self) -> None:
        while not self._stopped.wait(self._interval_seconds):
            with contextlib.suppress(JaxgenError):
                self.flush()
