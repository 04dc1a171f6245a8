"""The files of one job: its output, and beside it the manifest and the parts."""

import contextlib
import json
from collections.abc import Iterator
from typing import BinaryIO

from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import is_directory_output
from jaxgen.jobs.output.directory import ParquetDirectory
from jaxgen.jobs.output.manifest import FORMAT_VERSION, RETRY_FORMAT_VERSION, Manifest, is_valid_manifest
from jaxgen.jobs.output.parts import PartDirectory
from jaxgen.jobs.output.retry import get_attempt
from jaxgen.locations import create_file, move_file, remove_file, resolve_location, wrap_io_errors

# A job that overwrites another one takes the unused suffix, so that the old parts survive if it fails.
PARTS_SUFFIXES = ("parts", "parts-2")


class CorruptManifestError(JaxgenError):
    pass


class OutputStore:
    def __init__(self, output: str) -> None:
        self.output = output
        self.fs, path = resolve_location(output)
        self.path, self.is_directory = path.rstrip("/"), is_directory_output(output)
        if self.is_directory and "/" not in self.path:
            raise JaxgenError(
                f"`output` cannot be the root {output}, because the job's state is stored beside it. "
                "Name a directory in it."
            )
        self.is_parquet = self.is_directory or self.path.lower().endswith(".parquet")
        self._manifest_path, self._temporary_path = f"{self.path}.manifest.json", f"{self.path}.unfinished"
        self.staging = ParquetDirectory(self.fs, f"{self.path}.staging")  # A directory's unpublished files.

    def has_output(self) -> bool:
        return bool(self.list_output_files())

    def list_output_files(self) -> list[str]:
        """Raises if the output's path holds something that a job must not replace."""
        with wrap_io_errors(f"Cannot access {self.output}"):
            if not self.is_directory:
                if self.fs.isdir(self.path):
                    raise JaxgenError(f"`output` must be a file, got the directory {self.output}.")
                return [self.path] if self.fs.exists(self.path) else []
            if self.fs.isfile(self.path):
                raise JaxgenError(f"`output` must be a directory, got the file {self.path}.")
        directory = ParquetDirectory(self.fs, self.path)
        directory.check_no_other_files()
        return directory.list_files()

    def publish_output(self, suffix: str = "") -> None:
        """Moves the temporary file, or a directory's staged files, to the output's path with `suffix`."""
        if self.is_directory:
            ParquetDirectory(self.fs, self.path + suffix).replace_files(self.staging)
        else:
            self._rename_temporary_file(self.path + suffix)

    def remove_output(self, suffix: str) -> None:
        if self.is_directory:
            return ParquetDirectory(self.fs, self.path + suffix).remove()
        with wrap_io_errors(f"Cannot remove {self.path}{suffix}"):
            remove_file(self.fs, self.path + suffix)

    def has_manifest(self) -> bool:
        self.fs.invalidate_cache()
        return self.fs.exists(self._manifest_path)

    def read_manifest(self) -> Manifest | None:
        with wrap_io_errors(f"Cannot read {self.output}.manifest.json"):
            if not self.has_manifest():
                return None
            data = self.fs.cat_file(self._manifest_path)
        try:
            manifest = json.loads(data)
        except (ValueError, RecursionError):
            manifest = None
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if isinstance(version, int) and version > RETRY_FORMAT_VERSION:
            raise JaxgenError(f"{self.output} has `format_version` {version}, which needs a newer jaxgen.")
        if not is_valid_manifest(manifest):
            raise CorruptManifestError(
                f"{self.output}.manifest.json is truncated or corrupt, so the job cannot resume. "
                "Restore the file, choose another `output`, or start over with `overwrite=true`."
            )
        return manifest

    def write_manifest(self, manifest: Manifest | None) -> None:
        """Replaces the manifest atomically. None removes it."""
        if manifest is None:
            with wrap_io_errors(f"Cannot remove {self.output}.manifest.json"):
                return remove_file(self.fs, self._manifest_path)
        with self.create_temporary_file() as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1).encode())
        self._rename_temporary_file(self._manifest_path)

    def get_parts(self, manifest: Manifest) -> PartDirectory:
        return PartDirectory(self.fs, f"{self.path}.{get_parts_suffix(manifest)}", get_attempt(manifest))

    def remove_parts(self, *, keep: Manifest | None = None) -> None:
        """Removes all parts, except those of the job `keep`."""
        for suffix in PARTS_SUFFIXES:
            if keep is None or suffix != get_parts_suffix(keep):
                PartDirectory(self.fs, f"{self.path}.{suffix}").remove()

    @contextlib.contextmanager
    def create_temporary_file(self) -> Iterator[BinaryIO]:
        """Opens the file that `publish_output` moves. It is removed if the block raises."""
        try:
            with (
                wrap_io_errors(f"Cannot write {self.output}"),
                create_file(self.fs, self._temporary_path) as file,
            ):
                yield file
        except BaseException:
            with contextlib.suppress(OSError):
                self.fs.rm_file(self._temporary_path)
            raise

    def _rename_temporary_file(self, path: str) -> None:
        with wrap_io_errors(f"Cannot write {path}"):
            move_file(self.fs, self._temporary_path, path)


def get_parts_suffix(manifest: Manifest) -> str:
    return PARTS_SUFFIXES[manifest.get("parts") == PARTS_SUFFIXES[1]]
