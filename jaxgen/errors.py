"""The exception for invalid input, and helpers that format error messages."""

import difflib
import re
from collections.abc import Iterable

_MAX_NAME_LENGTH = 100  # difflib takes quadratic time.
# C0 except tab and newline, DEL, C1, and surrogates, which a stream can write as raw C1 bytes.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class JaxgenError(ValueError):
    """An argument, option or file is invalid. The message names the cause, and is safe to print."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def suggest(name: object, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest match for `name` among `known`."""
    matches = difflib.get_close_matches(str(name)[:_MAX_NAME_LENGTH], list(known), n=1, cutoff=0)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def escape_control_characters(text: str) -> str:
    r"""Replaces the characters that a terminal would interpret with their Python escapes.

    >>> print(escape_control_characters("\x1b[2J\x9b"))
    \x1b[2J\x9b
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def get_first_line(error: BaseException) -> str:
    """Returns the first line of an exception's message, or its type if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
