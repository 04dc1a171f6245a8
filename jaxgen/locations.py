"""File operations on local paths and fsspec URLs. None of them expands a path as a glob."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaxgen.errors import JaxgenError, get_first_line

MAX_CONCURRENT_REQUESTS = 64  # A pod writes tens of thousands of parts, and each request has a latency.


def resolve_location(location: str) -> tuple[AbstractFileSystem, str]:
    """Returns the file system of a path or URL, and the path within it."""
    try:
        return fsspec.url_to_fs(location)
    except (ImportError, ValueError) as error:
        hint = " Install jaxgen's `gcs` extra." if location.startswith(("gs://", "gcs://")) else ""
        raise JaxgenError(f"Cannot open {location}: {get_first_line(error).rstrip('.')}.{hint}") from None


@contextlib.contextmanager
def wrap_io_errors(context: str) -> Iterator[None]:
    """Converts an I/O or parsing exception to a one-line `JaxgenError` that starts with `context`."""
    try:
        yield
    except (JaxgenError, BrokenPipeError):
        raise
    except Exception as error:  # Storage libraries raise many types, some a bare Exception.
        raise JaxgenError(f"{context}: {get_first_line(error)}") from error


@contextlib.contextmanager
def create_file(fs: AbstractFileSystem, path: str) -> Iterator[BinaryIO]:
    """Opens `path` for writing, and creates its directory. The data is durable when the block exits."""
    fs.makedirs(posixpath.dirname(path), exist_ok=True)
    with fs.open(path, "wb") as file:
        yield file
        if isinstance(fs, LocalFileSystem):
            file.flush()
            os.fsync(file.fileno())


def move_file(fs: AbstractFileSystem, source: str, destination: str) -> None:
    if isinstance(fs, LocalFileSystem) or not glob.has_magic(source):
        fs.mv(source, destination)
    else:  # A remote `mv` expands its source as a glob.
        fs.cp_file(source, destination)
        fs.rm_file(source)


def remove_file(fs: AbstractFileSystem, path: str) -> None:
    """Removes `path` if it exists."""
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(path)


def apply_concurrently(function: Callable[[str], object], paths: Iterable[str]) -> None:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(function, paths))


def identify_file(fs: AbstractFileSystem, path: str) -> tuple[object, object]:
    """Returns a key that is equal for all paths of one file. For a local file it is (device, inode)."""
    if isinstance(fs, LocalFileSystem) and (resolved := Path(path).resolve()).exists():
        status = resolved.stat()
        return status.st_dev, status.st_ino
    return fs.protocol, posixpath.normpath(path)
