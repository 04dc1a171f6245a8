"""Finds the header and the delimiter of a CSV or TSV file."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxgen.errors import JaxgenError

NO_DELIMITER = "\x1f"  # For a single column, in which commas are text.
_DELIMITERS = ",;\t|"
_MAX_SEARCHED_LINES = 50
_MAX_SEARCHED_CHARACTERS = 1_000_000
_MAX_TITLE_DISTANCE = 4  # In lines.


class Columns(NamedTuple):
    """The column names that a job looks for."""

    prompt: Collection[str]  # A header has at least one of these.
    optional: Collection[str]


class _Candidate(NamedTuple):
    """A line that names a prompt column."""

    line_index: int
    delimiter: str
    known_names: set[str]
    has_several_names: bool


def read_first_lines(lines: Iterator[str]) -> list[str]:
    """Consumes and returns the lines that are searched for the header."""
    first_lines, size = [], 0
    for line in itertools.islice(lines, _MAX_SEARCHED_LINES):
        first_lines.append(line)
        if (size := size + len(line)) > _MAX_SEARCHED_CHARACTERS:
            break
    return first_lines


def find_header(lines: Sequence[str], columns: Columns, default_delimiter: str) -> tuple[int, str]:
    """Returns the header's index among `lines`, and the delimiter. Lines above the header are titles."""
    delimiters = list(dict.fromkeys(default_delimiter + _DELIMITERS))
    candidates = [item for delimiter in delimiters for item in _find_candidates(lines, columns, delimiter)]
    if candidates:
        first = min(candidates, key=lambda item: item.line_index)
        # The first can be a title such as "Prompt", just above a header that has that name and more.
        header = max(
            (
                item
                for item in candidates
                if item.line_index <= first.line_index + _MAX_TITLE_DISTANCE
                and item.known_names >= first.known_names
            ),
            key=lambda item: (len(item.known_names), item.has_several_names, -item.line_index),
        )
        return header.line_index, header.delimiter
    # The job will be refused. The first line with several cells gives that error its column names.
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if sum(map(bool, _split_line(line, delimiter))) > 1:
                return index, delimiter
    return 0, default_delimiter


def _find_candidates(lines: Sequence[str], columns: Columns, delimiter: str) -> Iterator[_Candidate]:
    prompt_names = {name.casefold() for name in columns.prompt}
    known_names = prompt_names | {name.casefold() for name in columns.optional}
    rows = [_split_line(line, delimiter) for line in lines]
    names = [{cell.strip().casefold() for cell in cells} - {""} for cells in rows]
    for index, line_names in enumerate(names):
        if prompt_names.isdisjoint(line_names):
            continue
        # Data can contain a column name: "audio" as a cell below a full row, or between commas in prose.
        if index > 0 and len(line_names & known_names) == 1:
            next_cells = next(filter(any, rows[index + 1 :]), [])
            if len(names[index - 1]) >= max(len(line_names), 2) or len(line_names) > 1 >= len(next_cells):
                continue
        line_delimiter = delimiter if len(rows[index]) > 1 else NO_DELIMITER
        yield _Candidate(index, line_delimiter, line_names & known_names, len(line_names) > 1)


def normalize_header(cells: Sequence[str], columns: Columns) -> list[str]:
    """Strips each name, and gives a recognised one its standard case."""
    spellings = {name.casefold(): name for name in (*columns.optional, *columns.prompt)}
    names = [cell.strip() for cell in cells]
    names = [name if name in columns.prompt else spellings.get(name.casefold(), name) for name in names]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise JaxgenError(f"the header has `{name}` twice. Rename one.")
    return names


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_MAX_SEARCHED_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
