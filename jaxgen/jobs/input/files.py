"""The files that a job's `input` names: paths, directories, globs, URLs or standard input."""

import contextlib
import io
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.utils import infer_compression

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.jobs.config.job import STANDARD_STREAM, JobConfig, is_directory_output
from jaxgen.jobs.input.checksums import CHANGE_ERROR, ChecksumReader
from jaxgen.jobs.input.formats import FORMAT_BY_EXTENSION, read_rows
from jaxgen.jobs.input.header import Columns
from jaxgen.jobs.input.lines import format_encoding_error
from jaxgen.jobs.input.listing import check_directory_files, get_extension, list_files
from jaxgen.jobs.input.row import InputRow
from jaxgen.locations import resolve_location, wrap_io_errors

_WORKBOOK_EXTENSIONS = ("xlsx", "xlsm", "xls", "ods", "numbers")


class InputFile(NamedTuple):
    fs: AbstractFileSystem
    path: str


class InputFiles:
    """A job reads its input at least twice: to validate it, and to run it. All passes get the same bytes."""

    def __init__(self, config: JobConfig, columns: Columns) -> None:
        self._config, self._columns, locations = config, columns, config.input_locations
        if config.input == STANDARD_STREAM:
            self._stdin_copy = _copy_standard_input()
            locations = (self._stdin_copy.name,)
        self.files: list[InputFile] = []
        self.skipped_files: list[InputFile] = []  # Matches that have the names of the job's own outputs.
        self._metadata: dict[InputFile, dict[str, Any]] = {}
        for location in locations:
            with wrap_io_errors(f"Cannot read the input {location}"):
                self._add_files(location)
        self.sizes = [self._metadata[file].get("size") for file in self.files]
        self._checksums: dict[InputFile, dict[int, int]] = {file: {} for file in self.files}

    def read_rows(self) -> Generator[InputRow, None, None]:
        has_unique_names = len({PurePosixPath(file.path).name for file in self.files}) == len(self.files)
        for file in self.files:
            with self._open_data(file) as data:
                rows = read_rows(data, self._get_format(file), self._config, self._columns)
                if len(self.files) == 1:
                    yield from rows
                else:
                    suffix = f" of {PurePosixPath(file.path).name if has_unique_names else file.path}"
                    yield from (row._replace(location=row.location + suffix) for row in rows)

    def read_schemas(self) -> list[Any]:
        """Returns the Arrow schemas of the Parquet files."""
        from jaxgen.jobs.input.parquet import read_schema

        schemas = []
        for file in self.files:
            with self._open_data(file) as data:
                if self._get_format(file) == "parquet":
                    schemas.append(read_schema(data))
        return schemas

    def check_unchanged(self) -> None:
        """Raises if a file has changed since it was read. A new timestamp alone is not a change."""
        for file, metadata in self._metadata.items():
            with self._wrap_read_errors(file):
                file.fs.invalidate_cache(file.path)
                current_metadata = file.fs.info(file.path)
                if current_metadata.get("size") != metadata.get("size"):
                    raise JaxgenError(CHANGE_ERROR)
                if current_metadata != metadata:
                    with self._open_file(file) as reader:
                        for index in sorted(self._checksums[file]):
                            reader.load_block(index)

    def _add_files(self, location: str) -> None:
        fs, path = resolve_location(location)
        has_format, is_directory = self._config.input_format is not None, fs.isdir(path)
        paths = list_files(fs, path, has_format=has_format)
        if paths != [path]:
            skipped = _find_own_outputs(paths, path, self._config.output)
            self.skipped_files += [InputFile(fs, match) for match in skipped]
            paths = [match for match in paths if match not in skipped]
        if not paths:
            problem = "has no file of a known format" if is_directory else "does not exist"
            raise JaxgenError(f"The input {location} {problem}.")
        if is_directory:
            check_directory_files(paths)
        self.files += [InputFile(fs, match) for match in paths]
        self._metadata |= {InputFile(fs, match): fs.info(match) for match in paths}

    def _get_format(self, file: InputFile) -> str:
        return self._config.input_format or _infer_format(file.path)

    @contextlib.contextmanager
    def _open_data(self, file: InputFile) -> Iterator[BinaryIO]:
        with self._wrap_read_errors(file), self._open_file(file) as reader:
            yield compr[infer_compression(file.path)](io.BufferedReader(reader), mode="r")

    @contextlib.contextmanager
    def _open_file(self, file: InputFile) -> Iterator[ChecksumReader]:
        if infer_compression(file.path) == "zip":  # fsspec would read only the first member.
            raise JaxgenError(f"it is a ZIP archive. Name its files, as in `input=zip://*.csv::{file.path}`.")
        if self._metadata[file]["type"] == "other":
            raise JaxgenError("it is a pipe or a device, which cannot be read twice. Pipe it to `input=-`.")
        with file.fs.open(file.path, "rb") as stream:
            yield ChecksumReader(stream, self._metadata[file].get("size"), self._checksums[file])

    @contextlib.contextmanager
    def _wrap_read_errors(self, file: InputFile) -> Iterator[None]:
        name = self._config.input_locations[0] if len(self.files) == 1 else file.path
        prefix = f"Cannot read the input {'from standard input' if name == STANDARD_STREAM else name}"
        try:
            yield
        except UnicodeDecodeError as error:
            raise JaxgenError(f"{prefix}: {format_encoding_error(error.object[error.start])}") from None
        except Exception as error:  # Each file system and decompressor has its own exception types.
            raise JaxgenError(f"{prefix}: {get_first_line(error)}") from error


def _find_own_outputs(paths: list[str], location: str, output: str) -> set[str]:
    """Returns the `paths` that the job writes, unless their glob or directory `location` names them."""
    path = resolve_location(output)[1].rstrip("/")
    if is_directory_output(output):
        stem, prefixes = (
            path,
            [f"{path}{suffix}/" for suffix in ("", ".staging", ".failed", ".parts", ".parts-2")],
        )
    else:
        stem, prefixes = path.removesuffix(".gz").rpartition(".")[0], [f"{path}."]
    prefixes += [f"{stem}.shard-", f"{stem}.sweep-"]
    implicit = tuple(prefix for prefix in prefixes if not f"{location}/".startswith(prefix))
    return {match for match in paths if match in (path, f"{path}.lock") or match.startswith(implicit)}


def _copy_standard_input() -> IO[bytes]:
    try:
        with contextlib.ExitStack() as cleanup:
            copy = cleanup.enter_context(tempfile.NamedTemporaryFile(suffix=".jsonl"))
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
            cleanup.pop_all()
    except OSError as error:
        raise JaxgenError(
            f"Cannot copy standard input (`input=-`) to a temporary file: {error.strerror}. "
            "Set TMPDIR to a directory with free space, or give `input` as a file."
        ) from None
    return copy


def _infer_format(path: str) -> str:
    extension = get_extension(path)
    if extension in _WORKBOOK_EXTENSIONS:
        raise JaxgenError("it is a workbook. Export the sheet as CSV in UTF-8.")
    if extension not in FORMAT_BY_EXTENSION:
        raise JaxgenError(
            f"its extension, {extension!r}, is not a known format or compression. "
            f"Set `input_format` to one of: {', '.join(dict.fromkeys(FORMAT_BY_EXTENSION.values()))}."
        )
    return FORMAT_BY_EXTENSION[extension]
