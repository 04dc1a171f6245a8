"""Prints errors, warnings and logs with control characters escaped, since they can quote input data."""

import contextlib
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator

from cyclopts import CycloptsError

from jaxgen.errors import JaxgenError, escape_control_characters


class _EscapedLogRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return escape_control_characters(super().getMessage())


def escape_diagnostics() -> None:
    """Escapes the warnings, logs and tracebacks of the whole process, including those of libraries."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # In an ASCII locale, printing a prompt would raise.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: escape_control_characters(f"Warning: {message}\n")
    logging.setLogRecordFactory(_EscapedLogRecord)
    sys.excepthook = lambda _, error, __: sys.stderr.write(
        escape_control_characters("".join(traceback.format_exception(error)))
    )


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Reports an invalid argument, option or file without a traceback, and exits with status 1."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. A normal exit would flush the closed pipe again.
        os._exit(128 + signal.SIGPIPE)
    except (JaxgenError, CycloptsError, OSError) as error:
        sys.exit(f"Error: {escape_control_characters(str(error))}")
