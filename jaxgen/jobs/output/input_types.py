"""Chooses the Arrow types of the input's columns, for a directory output. Import this module lazily.

All files need one schema, so the types come from the whole input. A column that no type fits is JSON text.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import NoneType
from typing import Any

import pyarrow as pa

from jaxgen.jobs.input.parquet import create_converter, create_json_field, replace_temporal_types
from jaxgen.jobs.input.row import InputRow
from jaxgen.jobs.output.records import encode_json

_BATCH_ROW_COUNT = 256
_MAX_FIELD_COUNT = 1000  # An object with more keys is a map from data to values.
_MAX_TYPE_DEPTH = 16  # Readers limit the depth of a schema.
_MAX_INT64, _MAX_EXACT_FLOAT = 2**63 - 1, 2**53
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError)


class InputTypes:
    def __init__(self, schemas: Sequence[pa.Schema]) -> None:
        """`schemas` are those of the input's Parquet files. A type that they declare is kept."""
        self._inferred = _InferredType(0)
        fields: dict[str, list[pa.Field]] = {}
        for field in itertools.chain.from_iterable(schemas):
            fields.setdefault(field.name, []).append(field.with_nullable(True))
        self._declared = {name: field for name, group in fields.items() if (field := _unify_fields(group))}

    def observe_rows(self, rows: Iterable[InputRow]) -> Iterator[InputRow]:
        """Yields `rows` unchanged, and updates the types so that they fit every row."""
        for batch in itertools.batched(rows, _BATCH_ROW_COUNT):
            values = [row.fields for row in batch if row.fields is not None]
            self._inferred.update(values)
            for name, field in list(self._declared.items()):
                column = [value.get(name) for value in values]
                try:
                    build_array(column, field)
                except _CONVERSION_ERRORS:
                    del self._declared[name]
            yield from batch

    def create_field(self) -> pa.Field:
        """Returns the field `input` of the output's schema."""
        field = self._inferred.create_field("input")
        if not pa.types.is_struct(field.type):
            return field
        return field.with_type(pa.struct([self._declared.get(child.name, child) for child in field.type]))


class _InferredType:
    """The Python types that have been seen at one path within the rows."""

    def __init__(self, depth: int) -> None:
        self._depth, self._max_magnitude, self._is_json = depth, 0, depth > _MAX_TYPE_DEPTH
        self._types: set[type] = set()
        self._children: dict[str, _InferredType] = {}  # The items of a list are the child "item".

    def update(self, values: list[Any]) -> None:
        types = set(map(type, values)) - {NoneType}
        self._types |= {dict if issubclass(value_type, dict) else value_type for value_type in types}
        if self._is_json:
            return
        if int in types:
            integers = (abs(value) for value in values if type(value) is int)
            self._max_magnitude = max(self._max_magnitude, *integers)
        if self._types == {list}:
            self._update_child("item", list(itertools.chain.from_iterable(filter(None, values))))
        elif self._types == {dict}:
            objects = list(filter(None, values))
            names = dict.fromkeys(itertools.chain.from_iterable(objects))
            self._is_json = len({*self._children, *names}) > _MAX_FIELD_COUNT or not all(
                map(str.isprintable, names)
            )
            for name in () if self._is_json else names:
                self._update_child(name, [value.get(name) for value in objects])

    def create_field(self, name: str) -> pa.Field:
        arrow_type = None if self._is_json else self._choose_type()
        return create_json_field(name) if arrow_type is None else pa.field(name, arrow_type)

    def _update_child(self, name: str, values: list[Any]) -> None:
        self._children.setdefault(name, _InferredType(self._depth + 1)).update(values)

    def _choose_type(self) -> pa.DataType | None:
        types, children = self._types, [child.create_field(name) for name, child in self._children.items()]
        if types == {dict}:
            return pa.struct(children) if children else None  # Parquet has no empty struct.
        if types == {list}:
            return None if create_converter(children[0], json=str) else pa.list_(children[0])
        if types == {int}:
            return pa.int64() if self._max_magnitude <= _MAX_INT64 else None
        if types - {int} == {float}:
            return pa.float64() if self._max_magnitude <= _MAX_EXACT_FLOAT else None
        if len(types) == 1:
            return {str: pa.string(), bool: pa.bool_()}.get(next(iter(types)))
        return None if types else pa.null()


def build_array(values: list[Any], field: pa.Field) -> pa.Array:
    encode = create_converter(
        field, json=lambda value: encode_json(value).decode(), object=lambda value: list(value.items())
    )
    if encode:
        values = list(map(encode, values))
    return _convert_values(values, field.type)


def _convert_values(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, arrow_type)
    except UnicodeEncodeError:
        return pa.array(_escape_surrogates(values), arrow_type)
    except _CONVERSION_ERRORS:
        if not pa.types.is_struct(arrow_type):  # The reader gives strings where `datetime` has no value.
            return pa.array(values, replace_temporal_types(arrow_type)).cast(arrow_type)
        children = [
            _convert_values([value.get(child.name) if value else None for value in values], child.type)
            for child in arrow_type
        ]
        is_null = pa.array([value is None for value in values])
        return pa.StructArray.from_arrays(children, fields=list(arrow_type), mask=is_null)


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _unify_fields(fields: list[pa.Field]) -> pa.Field | None:
    try:
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")[0]
    except pa.ArrowException:
        return None
