"""Converts records to Parquet rows and back. Import this module lazily, since pyarrow is slow to import."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from jaxgen.jobs.input.parquet import create_json_field, create_object_field, read_values
from jaxgen.jobs.output.input_types import build_array
from jaxgen.jobs.output.records import Record, encode_json

_ROW_GROUP_SIZE = 8192
_BATCH_SIZE = 512  # More decoded records at once would outlive the garbage collector's young generations.
_MAX_ROW_GROUP_BYTES = 32 * 2**20  # Of the records as JSON.
_TOP_LOGPROB_FIELDS = ("top_logprobs", "prompt_top_logprobs")
_TOP_LOGPROB = pa.struct({"id": pa.int64(), "logprob": pa.float64()})
_RECORD_TYPES = {
    "index": pa.int64(),
    "id": pa.string(),
    "sample": pa.int64(),
    **dict.fromkeys(("text", "reasoning", "content", "finish_reason", "stop"), pa.string()),
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "truncated"), pa.int64()),
    **dict.fromkeys(("prompt_token_ids", "token_ids"), pa.list_(pa.int64())),
    **dict.fromkeys(("score", "logprob"), pa.float64()),
    "is_greedy": pa.bool_(),
    **dict.fromkeys(
        ("logprobs", "sampler_logprobs", "prompt_logprobs", "token_logprobs"), pa.list_(pa.float64())
    ),
    **dict.fromkeys(_TOP_LOGPROB_FIELDS, pa.list_(pa.list_(_TOP_LOGPROB))),
    **dict.fromkeys(("top_tokens", "prompt_top_tokens"), pa.list_(pa.list_(pa.string()))),
    **dict.fromkeys(("continuation", "error"), pa.string()),
}
_RECORD_FIELDS = {name: pa.field(name, arrow_type) for name, arrow_type in _RECORD_TYPES.items()} | {
    "tool_calls": create_json_field("tool_calls"),
    "choice_logprobs": create_object_field("choice_logprobs", pa.float64()),
    "reports": create_json_field("reports"),
    "input": create_json_field("input"),
}


def write_parquet(file: BinaryIO, records: Iterable[bytes]) -> None:
    """Writes a single `.parquet` output, in which `input` is JSON text and `id` is a string."""

    def convert_batch(batch: list[Record]) -> None:
        for record in batch:
            record["id"] = _convert_to_text(record["id"])

    _write_records(file, pa.schema(_RECORD_FIELDS.values()), records, convert_batch)


def write_typed_parquet(
    file: BinaryIO, records: Iterable[bytes], input_field: pa.Field, inputs: Iterator[tuple[int, Any]]
) -> None:
    """Writes a file of a directory. `inputs` has each row's index and fields, of types that JSON can lack."""
    children = {child.name: child for child in input_field.type} if input_field.type.num_fields else {}
    fields = _RECORD_FIELDS | {"id": children.get("id", _RECORD_FIELDS["id"]), "input": input_field}
    index, values = -1, None

    def convert_batch(batch: list[Record]) -> None:
        nonlocal index, values
        for record in batch:
            while index < record["index"]:
                index, values = next(inputs)
            record["input"] = values
            record["id"] = (values or {}).get("id") if children else _convert_to_text(record["id"])

    _write_records(file, pa.schema(fields.values()), records, convert_batch)


def read_parquet_records(file: BinaryIO) -> Iterator[Record]:
    """Yields records that the writers above convert to the same rows again."""
    for record in read_values(file):
        for name in _TOP_LOGPROB_FIELDS:
            if record.get(name):
                record[name] = [top and [list(pair.values()) for pair in top] for top in record[name]]
        yield record


def _write_records(
    file: BinaryIO, schema: pa.Schema, records: Iterable[bytes], convert: Callable[[list[Record]], None]
) -> None:
    """`convert` adapts a batch of records to `schema`, in place."""
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for lines in _split_row_groups(records):
            batches = []
            for batch_lines in itertools.batched(lines, _BATCH_SIZE):
                batch = json.loads(b"[%s]" % b",".join(batch_lines))
                convert(batch)
                batches.append(_build_batch(batch, schema))
            writer.write_table(pa.Table.from_batches(batches))


def _split_row_groups(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    records = iter(records)
    while True:
        lines, byte_count = [], 0
        for line in itertools.islice(records, _ROW_GROUP_SIZE):
            lines.append(line)
            if (byte_count := byte_count + len(line)) > _MAX_ROW_GROUP_BYTES:
                break
        if not lines:
            return
        yield lines


def _build_batch(records: list[Record], schema: pa.Schema) -> pa.RecordBatch:
    names = set().union(*records)
    columns = [
        build_array(_extract_column(records, field.name), field)
        if field.name in names
        else pa.nulls(len(records), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _extract_column(records: list[Record], name: str) -> list[Any]:
    values = [record.get(name) for record in records]
    if name in _TOP_LOGPROB_FIELDS:
        return [steps and [top and list(map(tuple, top)) for top in steps] for steps in values]
    return list(map(_convert_to_text, values)) if name == "continuation" else values


def _convert_to_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else encode_json(value).decode()
