"""The first pass over the input, which collects its statistics and digest before a model is loaded."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.row import InputRow

_MAX_COLUMN_COUNT = 1000


@dataclass
class InputStats:
    row_count: int = 0
    is_complete: bool = True  # False if `limit` excludes rows.
    columns: dict[str, None] = field(default_factory=dict)  # In any valid row, in order of appearance.
    common_columns: set[str] = field(default_factory=set)  # In every valid row.
    has_plain_prompts: bool = False
    first_valid_row: InputRow | None = None
    digests: dict[int, str] = field(default_factory=dict)  # Of the first n rows, by n.


def scan_input(
    rows: Iterable[InputRow], is_plain: Callable[[dict], bool], limit: int | None, known_row_count: int
) -> InputStats:
    """Reads up to `limit` rows, or the `known_row_count` that an earlier run read, if those are more."""
    stats, digest, first_row, row_count = InputStats(), hashlib.sha256(), None, 0
    rows = iter(rows)
    for row_count, row in enumerate(itertools.islice(rows, limit and max(limit, known_row_count)), 1):
        digest.update((row.digest_text or ascii(row.fields)).encode())
        if row_count == known_row_count:
            stats.digests[row_count] = digest.hexdigest()
        first_row = first_row or row
        if row.error:
            continue
        if stats.first_valid_row is None:
            stats.first_valid_row, stats.common_columns = row, set(row.fields)
            stats.columns = dict.fromkeys(row.fields)
        stats.has_plain_prompts = stats.has_plain_prompts or is_plain(row.fields)
        if row.fields.keys() != stats.common_columns:
            stats.common_columns &= row.fields.keys()
            if len(stats.columns) < _MAX_COLUMN_COUNT:
                stats.columns |= dict.fromkeys(row.fields)
    if first_row is None:
        raise JaxgenError("The input has no rows.")
    if stats.first_valid_row is None:
        raise JaxgenError(f"No row of the input can be read. {first_row.location}: {first_row.error}")
    stats.digests[row_count] = digest.hexdigest()
    stats.row_count = min(row_count, limit or row_count)
    stats.is_complete = stats.row_count == row_count and next(rows, None) is None
    return stats
