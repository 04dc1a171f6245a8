"""Selects the reader for an input format, and reads plain text."""

from collections.abc import Iterator
from typing import BinaryIO, TextIO

from jaxgen.jobs.config.job import JobConfig
from jaxgen.jobs.input.header import Columns
from jaxgen.jobs.input.json_rows import read_json, read_json_lines
from jaxgen.jobs.input.lines import BYTE_ORDER_MARK, check_encoding, open_text, read_lines
from jaxgen.jobs.input.row import MAX_ROW_CHARACTERS, ROW_SIZE_ERROR, InputRow
from jaxgen.jobs.input.tables import read_table

FORMAT_BY_EXTENSION = {"jsonl": "jsonl", "ndjson": "jsonl"} | {
    name: name for name in ("json", "csv", "tsv", "parquet", "txt")
}
_DELIMITERS = {"csv": ",", "tsv": "\t"}


def read_rows(file: BinaryIO, input_format: str, config: JobConfig, columns: Columns) -> Iterator[InputRow]:
    if input_format == "parquet":
        from jaxgen.jobs.input.parquet import read_parquet

        return read_parquet(file)
    if input_format in _DELIMITERS:
        text = open_text(file, config.encoding, newline="")
        return read_table(text, columns, _DELIMITERS[input_format], config.quoted_cells)
    text = open_text(file, config.encoding)
    if input_format == "json":
        return read_json(text, columns.prompt)
    return read_json_lines(text) if input_format == "jsonl" else _read_plain_text(text)


def _read_plain_text(text: TextIO) -> Iterator[InputRow]:
    for number, line in enumerate(read_lines(text, MAX_ROW_CHARACTERS), 1):
        if not line.isascii():
            check_encoding(line, number)
        prompt = line.removesuffix("\n").removeprefix(BYTE_ORDER_MARK)
        if len(prompt) > MAX_ROW_CHARACTERS:
            yield InputRow(f"Line {number}", None, ROW_SIZE_ERROR)
        elif prompt and not prompt.isspace():
            yield InputRow(f"Line {number}", {"prompt": prompt})
