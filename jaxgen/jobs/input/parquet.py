"""Reads Parquet files. Import this module lazily, since pyarrow is slow to import."""

import json
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.jobs.input.row import MAX_ROW_CHARACTERS, RECORD_FIELDS, ROW_DEPTH_ERROR, ROW_SIZE_ERROR, InputRow
from jaxgen.settings.schema import exceeds_max_depth

_BATCH_ROW_COUNT = 1024
_ENCODING_KEY = b"jaxgen.encoding"  # In a field's metadata: how a job has stored a JSON value.


def create_json_field(name: str) -> pa.Field:
    """Returns a string field that is marked as JSON text, which the reader decodes."""
    return pa.field(name, pa.string(), metadata={_ENCODING_KEY: b"json"})


def create_object_field(name: str, value_type: pa.DataType) -> pa.Field:
    """Returns a list of keys and values that the reader decodes to a dict. `datasets` cannot read a map."""
    entry = pa.struct({"key": pa.string(), "value": value_type})
    return pa.field(name, pa.list_(entry), metadata={_ENCODING_KEY: b"object"})


def create_converter(field: pa.Field, **functions: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """Returns a function that converts a value's marked fields by encoding, or None if it has none."""
    if convert := functions.get((field.metadata or {}).get(_ENCODING_KEY, b"").decode()):
        return lambda value: None if value is None else convert(value)
    children = field.type if pa.types.is_struct(field.type) else ()
    converters = {
        child.name: converter for child in children if (converter := create_converter(child, **functions))
    }
    if not converters:
        return None
    return lambda value: (
        value and value | {name: apply(value.get(name)) for name, apply in converters.items()}
    )


def read_schema(file: BinaryIO) -> pa.Schema:
    return _mark_record_input(pyarrow.parquet.read_schema(file))


def read_parquet(file: BinaryIO) -> Iterator[InputRow]:
    row_count = 0
    try:
        reader = pyarrow.parquet.ParquetFile(file)
        schema = _mark_record_input(reader.schema_arrow)
        decode = _create_decoder(schema)
        is_nested = decode or any(field.type.num_fields for field in schema)
        for batch in reader.iter_batches(batch_size=_BATCH_ROW_COUNT):
            is_large = batch.nbytes > MAX_ROW_CHARACTERS
            for fields in _convert_batch(batch):
                row_count += 1
                location, decoded = f"Row {row_count}", decode(fields) if decode else fields
                if is_nested and exceeds_max_depth(decoded):
                    yield InputRow(location, None, ROW_DEPTH_ERROR)
                elif is_large and _count_characters(fields) > MAX_ROW_CHARACTERS:
                    yield InputRow(location, None, ROW_SIZE_ERROR)
                else:
                    yield InputRow(location, decoded, digest_text=ascii(fields) if decode else None)
    except pa.ArrowException as error:
        raise JaxgenError(f"it is not valid Parquet ({get_first_line(error)})") from None


def read_values(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """Yields the rows of a file that a job wrote, to which the limits on input do not apply."""
    reader = pyarrow.parquet.ParquetFile(file)
    decode = _create_decoder(_mark_record_input(reader.schema_arrow))
    for batch in reader.iter_batches(batch_size=_BATCH_ROW_COUNT):
        yield from map(decode, _convert_batch(batch)) if decode else _convert_batch(batch)


def replace_temporal_types(arrow_type: pa.DataType) -> pa.DataType:
    """Returns the type with strings in place of dates, times and durations."""
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(replace_temporal_types(field.type)) for field in arrow_type])
    if pa.types.is_map(arrow_type):
        return pa.map_(*map(replace_temporal_types, (arrow_type.key_type, arrow_type.item_type)))
    if arrow_type.num_fields:
        return pa.large_list(replace_temporal_types(arrow_type.value_type))
    return pa.string() if pa.types.is_temporal(arrow_type) else arrow_type


def _mark_record_input(schema: pa.Schema) -> pa.Schema:
    """In a job's single `.parquet` output, `input` is JSON text with no mark."""
    if RECORD_FIELDS.issubset(schema.names) and schema.field("input").type == pa.string():
        return schema.set(schema.get_field_index("input"), create_json_field("input"))
    return schema


def _create_decoder(schema: pa.Schema) -> Callable[[Any], Any] | None:
    return create_converter(pa.field("row", pa.struct(schema)), json=_decode_json, object=_decode_object)


def _decode_object(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {entry["key"]: entry["value"] for entry in entries}


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):  # Another program has rewritten the column.
        return text


def _convert_batch(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for values in zip(*map(_convert_array, batch.columns), strict=True):
        yield dict(zip(names, values, strict=True))


def _convert_array(array: pa.Array) -> list[Any]:
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):  # `datetime` has no nanoseconds, and no years past 9999.
        return array.cast(replace_temporal_types(array.type)).to_pylist()


def _count_characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return 1
