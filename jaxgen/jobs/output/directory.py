"""A directory of Parquet files. It holds nothing else, so that every Parquet reader opens it as it is."""

import contextlib
import math
import posixpath

from fsspec import AbstractFileSystem

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.listing import DATA_FILE_NAME, format_data_file_name, is_hidden
from jaxgen.locations import apply_concurrently, move_file, remove_file, wrap_io_errors

_MAX_FILE_ROW_COUNT = 100_000


def assign_files(indices: range, host_count: int) -> dict[str, range]:
    """Returns the row indices of each file by its name. Each host can write at least one, given the rows."""
    row_count = len(indices)
    count = max(min(host_count, row_count), math.ceil(row_count / _MAX_FILE_ROW_COUNT), 1)
    return {
        format_data_file_name(number, count): indices[
            row_count * number // count : row_count * (number + 1) // count
        ]
        for number in range(count)
    }


class ParquetDirectory:
    def __init__(self, fs: AbstractFileSystem, path: str) -> None:
        self._fs, self.path = fs, path

    def list_files(self) -> list[str]:
        """Returns the paths of the files, in index order."""
        return [f"{self.path}/{name}" for name in self._list_names() if DATA_FILE_NAME.fullmatch(name)]

    def check_no_other_files(self) -> None:
        for name in self._list_names():
            if not (DATA_FILE_NAME.fullmatch(name) or is_hidden(name)):
                raise JaxgenError(
                    f"The directory {self.path} holds {name}, which no job wrote. "
                    "`output` needs a directory of its own."
                )

    def replace_files(self, source: "ParquetDirectory") -> None:
        """Moves files here. Old ones are removed first, so an interruption never mixes two runs."""
        paths = source.list_files()
        match = paths and DATA_FILE_NAME.fullmatch(posixpath.basename(paths[0]))
        if not match or int(match[1]) != len(paths):
            raise JaxgenError(f"A file is missing from {source.path}. Rerun the job.")
        with wrap_io_errors(f"Cannot write {self.path}"):
            self._remove_files()
            self._fs.makedirs(self.path, exist_ok=True)
            apply_concurrently(
                lambda path: move_file(self._fs, path, f"{self.path}/{posixpath.basename(path)}"), paths
            )
        source.remove()

    def remove(self) -> None:
        with wrap_io_errors(f"Cannot remove {self.path}"):
            self._remove_files()
            with contextlib.suppress(OSError):  # An object store has no empty directories.
                self._fs.rmdir(self.path)

    def _remove_files(self) -> None:
        apply_concurrently(lambda path: remove_file(self._fs, path), self.list_files())

    def _list_names(self) -> list[str]:
        with wrap_io_errors(f"Cannot list {self.path}"):
            self._fs.invalidate_cache()
            paths = self._fs.ls(self.path, detail=False) if self._fs.isdir(self.path) else []
        # An object store can list a marker for the directory itself.
        return sorted(posixpath.basename(path) for path in paths if path.rstrip("/") != self.path)
