"""The text that `jaxgen status` prints."""

import datetime
import json
import random
from collections import Counter
from collections.abc import Iterator

from jaxgen.errors import JaxgenError
from jaxgen.jobs.cluster.shards import find_shards
from jaxgen.jobs.output.manifest import Manifest
from jaxgen.jobs.output.readers import read_records
from jaxgen.jobs.output.records import Record, SampleFields, list_samples
from jaxgen.jobs.output.resume import find_output_damage
from jaxgen.jobs.output.retry import get_active_reasons, get_attempt, needs_retry
from jaxgen.jobs.output.store import OutputStore
from jaxgen.jobs.output.summary import Summary
from jaxgen.jobs.reports.lengths import format_lengths
from jaxgen.locations import wrap_io_errors

_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_CHARACTERS = 200


def describe_status(output: str) -> str:
    stores = [OutputStore(output)] if OutputStore(output).read_manifest() else find_shards(output)
    if not stores:
        raise JaxgenError(f"No job has written to {output}.")
    return "\n".join(line for store in stores for line in _describe_store(store))


class _RecordStats:
    """The lengths of all samples, and a reservoir sample of them."""

    def __init__(self) -> None:
        self._lengths: Counter[int] = Counter()
        self._examples: list[tuple[str, SampleFields]] = []
        self._sample_count, self._random = 0, random.Random(0)

    def add(self, record: Record) -> None:
        for sample in list_samples(record):
            if sample.error:
                continue
            self._lengths[sample.completion_tokens] += 1
            self._sample_count += 1
            is_full = len(self._examples) == _EXAMPLE_COUNT
            if is_full and (slot := self._random.randrange(self._sample_count)) < _EXAMPLE_COUNT:
                del self._examples[slot]
            if len(self._examples) < _EXAMPLE_COUNT:
                self._examples.append((str(record.get("index", record.get("custom_id"))), sample))

    def describe(self) -> Iterator[str]:
        if self._lengths:
            yield f"Completion tokens: {format_lengths(self._lengths)}"
            yield "Samples:"
        for index, sample in self._examples:
            text = json.dumps(sample.text[:_MAX_EXAMPLE_CHARACTERS], ensure_ascii=False)
            ellipsis = "..." * (len(sample.text) > _MAX_EXAMPLE_CHARACTERS)
            yield f"  row {index}, {sample.finish_reason}: {text}{ellipsis}"


def _describe_store(store: OutputStore) -> Iterator[str]:
    manifest = store.read_manifest()
    if not manifest:
        yield f"{store.output}: not started."
    elif not manifest["summary"]:
        yield from _describe_unfinished_job(store, manifest)
    elif not store.has_output():
        yield f"{store.output} is missing."
    elif damage := find_output_damage(store, manifest):
        yield damage
    else:
        yield f"{store.output}: finished. {Summary.from_json(manifest['summary'])}"
        if throughput := manifest.get("throughput"):
            yield _format_throughput(**throughput)
        stats = _RecordStats()
        with wrap_io_errors(f"{store.output} has a record that no job wrote"):
            for record in read_records(store):
                stats.add(record)
        yield from stats.describe()


def _describe_unfinished_job(store: OutputStore, manifest: Manifest) -> Iterator[str]:
    summary, last_run, stats = Summary(store.output), Summary(store.output), _RecordStats()
    reasons, attempt, retry_count = get_active_reasons(manifest), get_attempt(manifest), 0
    start_time = end_time = manifest.get("run_started", float("inf"))
    for result in store.get_parts(manifest).read_results():
        summary.add(result)
        retry_count += needs_retry(result, reasons, attempt)
        if result.saved_time > start_time:
            last_run.add(result)
            end_time = max(end_time, result.saved_time)
        for record in result.records:
            stats.add(json.loads(record))
    yield f"{store.output}: {summary.rows:,} of {manifest['rows']:,} rows are saved. {summary}"
    if retry_count:
        yield f"Rows that wait for a retry: {retry_count:,}"
    if last_run.rows:
        seconds = end_time - start_time
        yield _format_throughput(last_run.rows, last_run.completion_tokens, seconds)
        if (pending_count := manifest["rows"] - summary.rows + retry_count) > 0:
            remaining = datetime.timedelta(seconds=round(pending_count * seconds / last_run.rows))
            yield f"Time left at that rate: {remaining}"
    yield from stats.describe()


def _format_throughput(rows: int, tokens: int, seconds: float) -> str:
    return (
        f"Throughput of the last run: {rows / seconds:,.2f} rows/s and {tokens / seconds:,.1f} tokens/s, "
        f"over {seconds:,.1f} s with loading and compiling"
    )
