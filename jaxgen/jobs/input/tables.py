"""Reads CSV and TSV as people and spreadsheets save them. Every cell stays a string."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.cells import MAX_PARSED_CHARACTERS, PLAIN_QUOTES_HINT, CellParser
from jaxgen.jobs.input.header import NO_DELIMITER, Columns, find_header, normalize_header, read_first_lines
from jaxgen.jobs.input.lines import read_lines
from jaxgen.jobs.input.row import MAX_ROW_CHARACTERS, ROW_SIZE_ERROR, InputRow, TableFields

_CARRIAGE_RETURN = re.compile("\r\n?")


def read_table(
    text: TextIO, columns: Columns, default_delimiter: str, quoted_cells: bool | None
) -> Iterator[InputRow]:
    csv.field_size_limit(2**31 - 1)  # `CellParser` applies the limit.
    lines = read_lines(text, MAX_PARSED_CHARACTERS)
    if not (first_lines := read_first_lines(lines)):
        return
    header_index, delimiter = find_header(first_lines, columns, default_delimiter)
    header_line = first_lines[header_index]
    rows = CellParser(
        itertools.chain(first_lines[header_index:], lines),
        header_index + 1,
        delimiter,
        is_quoted=quoted_cells is not False,
        skips_spaces=0 < header_line.count(delimiter) == header_line.count(f"{delimiter} "),
    ).parse_rows()
    header = normalize_header(next(rows)[1], columns)
    header_names, has_unnamed_column = {name.casefold() for name in header}, "" in header
    prompt_columns = [name for name in header if name in columns.prompt]
    is_tsv = delimiter == "\t" or (delimiter, default_delimiter) == (NO_DELIMITER, "\t")

    for line_number, cells, row_lines in rows:
        first_cell = cells[0].strip() if cells else ""
        if not (first_cell or any(map(str.strip, cells))):
            continue
        location, is_multiline = f"Line {line_number}", len(row_lines) > 1
        if is_multiline and is_tsv and quoted_cells is None:
            _check_quotes_are_unambiguous(row_lines, line_number, len(header))
        may_be_oversized = is_multiline or len(row_lines[0]) > MAX_ROW_CHARACTERS
        if may_be_oversized and sum(map(len, cells)) + len(cells) - 1 > MAX_ROW_CHARACTERS:
            yield InputRow(location, None, ROW_SIZE_ERROR)
            continue

        if len(cells) != len(header) or has_unnamed_column:
            row = _create_row(location, header, cells)
        else:
            row = InputRow(location, TableFields(zip(header, cells)))  # noqa: B905 (`strict` is slower)
        if is_multiline and any("\r" in cell for cell in cells):
            row = row._replace(digest_text=_create_digest_text(header, cells))
        if (
            first_cell.casefold() in header_names
            and {cell.strip().casefold() for cell in cells} == header_names
        ):
            if len(header) > 1:  # Concatenated files repeat the header, in any column order.
                header = normalize_header(cells, columns)
                continue
            if ('"' in row_lines[0]) == ('"' in header_line):
                row = row._replace(error="The row repeats the header. If it is data, quote only this row.")
        if prompt_columns and not row.error:
            for name in prompt_columns:
                if row.fields[name].strip():
                    break
            else:
                names = "`, `".join(prompt_columns)
                row = row._replace(error=f"The prompt is empty: `{names}` has no value.")
        yield row


def _create_row(location: str, header: list[str], cells: list[str]) -> InputRow:
    """Names any cell that the header does not, and reports a wrong number of cells."""
    named_cells = enumerate(zip(itertools.chain(header, itertools.repeat("")), cells, strict=False), 1)
    fields = TableFields({name or f"column_{n}": cell for n, (name, cell) in named_cells if name or cell})
    if any(cells[len(header) :]):
        advice = "Quote a cell that contains the delimiter."
    elif missing_name := next(filter(None, header[len(cells) :]), None):
        advice = f"`{missing_name}` is missing. Add the cell, or quote a cell that contains a line break."
    else:
        return InputRow(location, fields)
    counts = f"The row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(header)}."
    return InputRow(location, fields, f"{counts} {advice}", ascii(cells))


def _create_digest_text(header: list[str], cells: list[str]) -> str:
    """Job format 1 hashes cells with their line breaks normalised."""
    row = _create_row("", header, [_CARRIAGE_RETURN.sub("\n", cell) for cell in cells])
    return row.digest_text or ascii(row.fields)


def _check_quotes_are_unambiguous(row_lines: list[str], line_number: int, column_count: int) -> None:
    """Many TSV writers do not quote, so two stray quotes can look like one cell that spans rows."""
    lines = [line for line in row_lines if not line.isspace()]
    are_rows = all(line.count("\t") == column_count - 1 for line in lines)
    is_indented_text = not lines[0].startswith("\t") and any(line.startswith("\t") for line in lines)
    if are_rows and not is_indented_text and not any('""' in line for line in lines):
        raise JaxgenError(
            f"a quote at line {line_number} makes one row of {len(lines)} lines, but each line is "
            f"a complete row. {PLAIN_QUOTES_HINT} If they enclose cells, set `quoted_cells=true`."
        )
