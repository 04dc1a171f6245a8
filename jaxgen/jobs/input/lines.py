"""Decodes a text file and splits it into lines, in bounded memory."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from jaxgen.errors import JaxgenError

BYTE_ORDER_MARK = "\ufeff"


def open_text(file: BinaryIO, encoding: str, newline: str | None = None) -> TextIO:
    """Keeps undecodable bytes as surrogates, so that `find_encoding_error` can attribute them to a row."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(file, encoding, "surrogateescape", newline)


def read_lines(text: TextIO, max_length: int) -> Iterator[str]:
    """Yields each line with its terminator. A line that exceeds `max_length` is cut just after it."""
    line = text.readline(max_length + 1)
    check_is_text(line)
    while line:
        yield line
        while len(line) > max_length and not line.endswith(("\n", "\r")):
            line = text.readline(max_length + 1)
        line = text.readline(max_length + 1)


def check_is_text(start: str) -> None:
    if "\0" in start[:100]:
        raise JaxgenError(
            "it starts with NUL bytes, so it is UTF-16 or not text. For UTF-16, set `encoding` to utf-16. "
            "Export a workbook as CSV, and give a compressed file its extension, such as .gz."
        )


def find_encoding_error(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return format_encoding_error(ord(text[error.start]) & 0xFF)
    return None


def format_encoding_error(byte: int) -> str:
    return (
        f"Byte {byte:#04x} cannot be decoded. Save the file as UTF-8, or set `encoding`, "
        "for example to cp1252 or utf-16."
    )


def check_encoding(text: str, line_number: int) -> None:
    if error := find_encoding_error(text):
        raise JaxgenError(f"line {line_number}: {error}")
