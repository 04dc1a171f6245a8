"""Streaming readers for JSON Lines and JSON."""

import itertools
import json
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.lines import BYTE_ORDER_MARK, check_is_text, find_encoding_error, read_lines
from jaxgen.jobs.input.row import (
    MAX_ROW_CHARACTERS,
    ROW_DEPTH_ERROR,
    ROW_SIZE_ERROR,
    InputRow,
    create_unparsed_row,
)
from jaxgen.settings.schema import MAX_DEPTH, exceeds_max_depth

_INTEGER_ERROR = f"The row has an integer over the limit of {sys.get_int_max_str_digits():,} digits."
_DOCUMENT_START = re.compile(r'\s*(\[\s*[{"]|[\[{]\s*$)')
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_COMMA = re.compile(r',\s*(?=[{"])')
_STRUCTURAL_TOKEN = re.compile(r'[\[{]+|[\]}]|"|\\.?', re.DOTALL)
_LOOKAHEAD = MAX_ROW_CHARACTERS + 100  # The margin tells a token cut by the buffer from a syntax error.
_decode_value = json.JSONDecoder().raw_decode


def read_json_lines(text: TextIO) -> Iterator[InputRow]:
    lines = enumerate(read_lines(text, MAX_ROW_CHARACTERS), 1)
    first_lines = list(itertools.islice((pair for pair in lines if not pair[1].isspace()), 2))
    if first_lines and _is_json_document([line for _, line in first_lines]):
        raise JaxgenError(
            "it is a JSON array or indented JSON, not JSON Lines with one object on each line. "
            "Name it .json, or set `input_format=json`."
        )
    for number, line in itertools.chain(first_lines, lines):
        line = line.removesuffix("\n").removeprefix(BYTE_ORDER_MARK)  # Concatenated files have several.
        if line and not line.isspace():
            yield _parse_line(f"Line {number}", line)


def _is_json_document(first_lines: list[str]) -> bool:
    """Returns whether the file is a single array, or starts with a value that spans lines."""
    first, *others = first_lines
    if first.strip() == "{":
        return bool(others) and others[0].lstrip().startswith('"')
    return bool(_DOCUMENT_START.match(first)) and not (others and first.rstrip().endswith("]"))


def _parse_line(location: str, line: str) -> InputRow:
    if len(line) > MAX_ROW_CHARACTERS:
        return InputRow(location, None, ROW_SIZE_ERROR)
    if not line.isascii() and (error := find_encoding_error(line)):
        return create_unparsed_row(location, line.encode(errors="replace").decode(), error, line)
    try:
        # This takes half the time of `json.loads`.
        value, end = _decode_value(line, len(line) - len(line.lstrip()))
        if end < len(line) and not line[end:].isspace():
            raise json.JSONDecodeError("Extra data", line, end)
        return _create_row(location, value, line)
    except json.JSONDecodeError as syntax_error:
        error = f"Not valid JSON: {_format_syntax_error(syntax_error)} at column {syntax_error.colno}."
    except ValueError:
        error = _INTEGER_ERROR
    except RecursionError:
        error = ROW_DEPTH_ERROR
    return create_unparsed_row(location, line, error, line)


def _create_row(location: str, value: Any, source: str) -> InputRow:
    # Counting brackets is much faster than traversing the value.
    if (
        len(source) > 2 * MAX_DEPTH
        and source.count("[") + source.count("{") > MAX_DEPTH
        and exceeds_max_depth(value)
    ):
        return InputRow(location, None, ROW_DEPTH_ERROR)
    if isinstance(value, dict):
        return InputRow(location, value)
    error = f"A row must be a JSON object, got {type(value).__name__}."
    return create_unparsed_row(location, source, error, value)


def _format_syntax_error(error: json.JSONDecodeError) -> str:
    return error.msg.removesuffix(" at").removesuffix(" starting")


def read_json(text: TextIO, prompt_columns: Collection[str]) -> Iterator[InputRow]:
    """Reads arrays of rows, or concatenated rows. A string is a prompt."""
    stream = _JsonStream(text)
    while character := stream.peek():
        if character != "[":
            row = stream.read_row()
            if stream.row_count == 1:
                _check_is_row(row, prompt_columns)
            yield row
            continue
        stream.consume("[")
        if stream.peek() != "]":
            yield stream.read_row()
        while stream.skip_comma() or stream.consume(",]") == ",":
            yield stream.read_row()


def _check_is_row(row: InputRow, prompt_columns: Collection[str]) -> None:
    """Rejects a top-level object that holds a whole table."""
    if row.error:
        return
    columns = list(row.fields.values())
    if columns and all(
        isinstance(column, dict) and column and "".join(column).isdigit() for column in columns
    ):
        raise JaxgenError(
            "it maps each column to its values by row index, as pandas does by default. "
            'Save an array of rows, with `to_json(orient="records")`.'
        )
    if row.fields.keys().isdisjoint(prompt_columns):
        for name, value in row.fields.items():
            if isinstance(value, list) and value:
                raise JaxgenError(
                    f"it is an object with an array under `{name}`, and with no prompt column. "
                    "Save the rows as a top-level array."
                )


class _JsonStream:
    """A sliding buffer that always holds the next row, if that row is within the size limit.

    Incremental parsers reject NaN, and buffer a long string whole, in quadratic time.
    """

    def __init__(self, text: TextIO) -> None:
        self.row_count = 0
        self._text, self._buffer, self._position = text, "", 0
        self._discarded_line_count, self._is_exhausted = 0, False
        self._fill_buffer()
        check_is_text(self._buffer)

    def peek(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._fill_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def consume(self, expected: str) -> str:
        character = self.peek()
        if not character or character not in expected:
            found = repr(character) if character else "the end of the file"
            raise self._create_error(f"Expecting {' or '.join(map(repr, expected))}, got {found}")
        self._position += 1
        if character == "," and self.peek() == "]":
            raise self._create_error("Illegal trailing comma before end of array")
        return character

    def skip_comma(self) -> bool:
        """The fast path of `consume`, for a comma that is followed by a row within the buffer."""
        if match := _COMMA.match(self._buffer, self._position):
            self._position = match.end()
        return match is not None

    def read_row(self) -> InputRow:
        """Reads the value at the current position, which is not whitespace."""
        if len(self._buffer) - self._position < _LOOKAHEAD:
            self._fill_buffer()
        start, location = self._position, f"Item {self.row_count + 1}"
        try:
            value, self._position = _decode_value(self._buffer, start)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated string") and not self._is_exhausted
            if not is_cut and error.pos - start <= MAX_ROW_CHARACTERS:
                self._position = error.pos
                raise self._create_error(_format_syntax_error(error)) from None
            return self._skip_row(location, ROW_SIZE_ERROR)
        except ValueError:
            return self._skip_row(location, _INTEGER_ERROR)
        except RecursionError:
            return self._skip_row(location, ROW_DEPTH_ERROR)
        source = self._buffer[start : self._position]
        if not source.isascii() and (encoding_error := find_encoding_error(source)):
            raise JaxgenError(f"item {self.row_count + 1}: {encoding_error}")
        self.row_count += 1
        if len(source) > MAX_ROW_CHARACTERS:
            return InputRow(location, None, ROW_SIZE_ERROR)
        return _create_row(location, {"prompt": value} if isinstance(value, str) else value, source)

    def _skip_row(self, location: str, error: str) -> InputRow:
        """Finds the end of a row that is over a limit, by matching its brackets and quotes."""
        depth, is_in_string = 0, False
        while True:
            for match in _STRUCTURAL_TOKEN.finditer(self._buffer, self._position):
                token = match[0]
                if token == "\\":  # The escaped character is not in the buffer yet.
                    self._position = match.start()
                    break
                if token == '"':
                    is_in_string = not is_in_string
                elif not is_in_string:
                    depth += len(token) if token[0] in "[{" else -1
                if depth <= 0 and not is_in_string:
                    self._position = match.end()
                    self.row_count += 1
                    return InputRow(location, None, error)
            else:
                self._position = len(self._buffer)
            if not self._fill_buffer():
                raise self._create_error(f"The file ends inside a row. {error}".removesuffix("."))

    def _fill_buffer(self) -> bool:
        """Returns whether it read more text."""
        if self._is_exhausted or len(self._buffer) - self._position >= _LOOKAHEAD:
            return False
        chunk = self._text.read(2 * _LOOKAHEAD)
        self._is_exhausted = len(chunk) < 2 * _LOOKAHEAD
        self._discarded_line_count += self._buffer.count("\n", 0, self._position)
        self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)

    def _create_error(self, cause: str) -> JaxgenError:
        line_number = self._discarded_line_count + self._buffer.count("\n", 0, self._position) + 1
        return JaxgenError(
            f"it is not valid JSON after item {self.row_count}, at line {line_number}: {cause}."
        )
