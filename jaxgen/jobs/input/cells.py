"""Splits the lines of a CSV or TSV file into rows of cells, in bounded memory."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.lines import BYTE_ORDER_MARK, check_encoding
from jaxgen.jobs.input.row import MAX_ROW_CHARACTERS

# An oversized row must still be parsed to find its end. Past this size, the file is refused.
MAX_PARSED_CHARACTERS = 16_000_000
PLAIN_QUOTES_HINT = "If quotes in this file are plain text, set `quoted_cells=false`."
_QUOTE_AFTER_SPACE = re.compile(' +"')


class CellParser:
    def __init__(
        self, lines: Iterator[str], line_number: int, delimiter: str, *, is_quoted: bool, skips_spaces: bool
    ) -> None:
        """`line_number` is that of the first line. `skips_spaces` drops the spaces after a delimiter."""
        self._line_number = line_number  # Of the current row's first line.
        self._row_lines: list[str] = []
        self._lines = self._record_lines(lines)
        self._delimiter, self._is_quoted, self._skips_spaces = delimiter, is_quoted, skips_spaces

    def parse_rows(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yields each row's line number, its cells, and the lines that they were parsed from."""
        reparses = self._is_quoted and not self._skips_spaces and self._delimiter != "\t"
        try:
            for cells in self._create_reader(self._lines, skips_spaces=self._skips_spaces):
                row_lines = self._row_lines
                if reparses and (len(row_lines) > 1 or ' "' in row_lines[0]):
                    cells = self._parse_quotes_after_spaces(cells)
                yield self._line_number, cells, row_lines
                self._line_number += len(row_lines)
                self._row_lines = []
        except csv.Error as error:
            raise JaxgenError(
                f"the row at line {self._line_number} is not well quoted ({error}). Quote a cell that "
                f'contains a quote, and double its own (""). {PLAIN_QUOTES_HINT}'
            ) from None

    def _create_reader(self, lines: Iterator[str], *, skips_spaces: bool) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self._delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=True
        )

    def _record_lines(self, lines: Iterator[str]) -> Iterator[str]:
        row_size = 0
        for line in lines:
            row_lines = self._row_lines
            if not line.isascii():
                check_encoding(line, self._line_number + len(row_lines))
                if not row_lines:
                    line = line.removeprefix(BYTE_ORDER_MARK)  # Concatenated files have several.
            row_size = row_size + len(line) if row_lines else len(line)
            if row_size > MAX_PARSED_CHARACTERS:
                raise JaxgenError(
                    f"the row at line {self._line_number} is over the limit of {MAX_ROW_CHARACTERS:,} "
                    f"characters and has no end within {MAX_PARSED_CHARACTERS:,}. Look for an unclosed quote."
                )
            row_lines.append(line)
            yield line

    def _parse_quotes_after_spaces(self, cells: list[str]) -> list[str]:
        """In a typed row, `a1, "hello"`, the quotes enclose a cell. In other rows a leading space is data."""
        if not (quote_count := _count_quotes_after_space(cells)):
            return cells
        parsed_lines = tuple(self._row_lines)
        try:
            new_cells = next(
                self._create_reader(itertools.chain(parsed_lines, self._lines), skips_spaces=True)
            )
        except csv.Error:
            if len(self._row_lines) > len(parsed_lines):
                raise
            return cells  # The quotes enclose only a part of the cell.
        return new_cells if _count_quotes_after_space(new_cells) < quote_count else cells


def _count_quotes_after_space(cells: list[str]) -> int:
    return sum(map(bool, map(_QUOTE_AFTER_SPACE.match, cells)))
