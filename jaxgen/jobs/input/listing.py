"""Expands one location of `input`, which is a file, a glob or a directory, to its files."""

import posixpath
import re
from pathlib import PurePosixPath

from fsspec import AbstractFileSystem
from fsspec.utils import infer_compression

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.formats import FORMAT_BY_EXTENSION

# The name of a file in a job's directory output. It has the file count, so that a missing file shows.
DATA_FILE_NAME = re.compile(r"part-\d{5,}-of-(\d{5,})\.parquet")
_JOB_STATE_NAME = re.compile(r".+\.(manifest\.json|lock|parts|parts-2|unfinished|staging|failed)")


def format_data_file_name(number: int, count: int) -> str:
    return f"part-{number:05}-of-{count:05}.parquet"


def is_hidden(name: str) -> bool:
    """Parquet readers skip these names, such as `_SUCCESS`."""
    return name.startswith((".", "_"))


def get_extension(path: str) -> str:
    """Returns the extension that precedes any compression's."""
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if infer_compression(path) else name).suffix[1:]


def list_files(fs: AbstractFileSystem, path: str, *, has_format: bool) -> list[str]:
    """Returns paths in natural order. `has_format` says that `input_format` applies to any extension."""
    if fs.isdir(path):
        paths = _list_directory(fs, path.rstrip("/"))
        paths = [path for path in paths if has_format or get_extension(path) in FORMAT_BY_EXTENSION]
    elif fs.isfile(path):
        return [path]
    else:
        paths = [
            match
            for match, entry in fs.glob(path, detail=True).items()
            if entry["type"] != "directory" and not match.endswith(".manifest.json")
        ]
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))


def check_directory_files(paths: list[str]) -> None:
    """Rejects files of several formats, of which some are not data, and a job's output that lacks a file."""
    formats = {FORMAT_BY_EXTENSION.get(get_extension(path)): path for path in paths}
    if len(formats) > 1:
        first, second, *_ = formats.values()
        raise JaxgenError(
            f"The directory in `input` has files of several formats, such as {first} and {second}. "
            "Select some with a glob, or list them."
        )
    counts = {
        (posixpath.dirname(path), int(match[1]))
        for path in paths
        if (match := DATA_FILE_NAME.fullmatch(posixpath.basename(path)))
    }
    present = set(paths)
    for directory, count in counts:
        for number in range(count):
            if (path := f"{directory}/{format_data_file_name(number, count)}") not in present:
                raise JaxgenError(f"`input` lacks {path}. Run the job that writes this directory again.")


def _list_directory(fs: AbstractFileSystem, directory: str) -> list[str]:
    def is_data(path: str) -> bool:
        names = path.removeprefix(f"{directory}/").split("/")
        return not any(is_hidden(name) or _JOB_STATE_NAME.fullmatch(name) for name in names)

    return list(filter(is_data, fs.find(directory)))
