"""One row of a job's input, and the limits on it."""

import math
from typing import Any, NamedTuple

from jaxgen.settings.schema import DEPTH_ERROR

MAX_ROW_CHARACTERS = 4_000_000
ROW_SIZE_ERROR = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters."
ROW_DEPTH_ERROR = f"The row {DEPTH_ERROR}."
RECORD_FIELDS = frozenset(("index", "id", "sample", "error", "input"))  # A row with these is a job's record.


class InputRow(NamedTuple):
    location: str  # For error messages, such as "Line 3".
    fields: Any  # A dict, so that a record's `input` has one type, or None for a row over a limit.
    error: str | None = None  # Set if the row cannot run.
    digest_text: str | None = None  # What job format 1 hashes for this row, if that is not `ascii(fields)`.


class TableFields(dict[str, str]):
    """The fields of a CSV or TSV row, in which a list can only be written as JSON text."""


def create_unparsed_row(location: str, text: str, error: str, value: object) -> InputRow:
    """Returns an error row for `text` that is not a JSON object. `value` is hashed into the input digest."""
    return InputRow(location, {"unparsed": text}, error, ascii(value))


def is_null(value: object) -> bool:
    """Data frames write a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))
