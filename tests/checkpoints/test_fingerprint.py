import os
import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxgen.checkpoints import checkpoint as checkpoint_module
from jaxgen.checkpoints import fingerprint
from jaxgen.checkpoints.checkpoint import Checkpoint
from tests.checkpoints.support import WEIGHTS

_FILE_BYTES = 3_000_000  # Job format 1 sampled the first 16,384 bytes of each 46,875.


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(fingerprint, "_BLOCK_BYTES", 2**20)
    monkeypatch.setattr(fingerprint, "_MIN_CACHED_BYTES", 0)
    (directory := tmp_path / "model").mkdir()
    (directory / "config.json").write_text("{}")
    (directory / WEIGHTS).write_bytes(bytes(range(250)) * (_FILE_BYTES // 250))
    return directory


def compute_fingerprint(location):
    return Checkpoint.open(location).compute_fingerprint()


def overwrite_byte(path, offset):
    """Leaves the size, inode and modification time as they were."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_model.safetensors"])
def test_any_edited_byte_changes_the_fingerprint(directory, name):
    path = (directory / WEIGHTS).rename(directory / name)
    fingerprints = {compute_fingerprint(directory)}
    for offset in (20_000, 2**20, _FILE_BYTES - 1):
        overwrite_byte(path, offset)
        fingerprints.add(compute_fingerprint(directory))
    assert len(fingerprints) == 4


def test_copying_or_touching_keeps_the_fingerprint(directory, tmp_path):
    expected = compute_fingerprint(directory)
    os.utime(directory / WEIGHTS, (0, 0))
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert {compute_fingerprint(name) for name in (directory, copy, f"file://{copy}")} == {expected}


def test_first_hash_is_that_of_job_format_1(directory):
    assert (
        compute_fingerprint(directory).partition("-")[0] == "d8e01a7ac68951d3"
    )  # What the release of that format gave.


def test_unchanged_file_is_not_hashed_again(directory, monkeypatch):
    hashed, hash_blocks = [], fingerprint._hash_blocks
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    monkeypatch.setattr(fingerprint, "_hash_blocks", lambda *file: hashed.append(file) or hash_blocks(*file))
    before = compute_fingerprint(directory)
    assert compute_fingerprint(directory) == before and len(hashed) == 1

    ctime = (directory / WEIGHTS).stat().st_ctime_ns
    while (directory / WEIGHTS).stat().st_ctime_ns == ctime:
        overwrite_byte(directory / WEIGHTS, 20_000)
    assert compute_fingerprint(directory) != before


def test_large_remote_file_takes_the_stores_checksum(monkeypatch):
    fs, info, checksums = fsspec.filesystem("memory"), MemoryFileSystem.info, {}
    monkeypatch.setattr(checkpoint_module, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "info", lambda self, path: info(self, path) | checksums)

    def upload_and_hash(name, **entry):
        checksums.update(entry)
        fs.pipe_file(f"/{name}/{WEIGHTS}", b"weights")
        return compute_fingerprint(f"memory://{name}")

    assert upload_and_hash("first") != upload_and_hash("first")  # With no checksum, a rewrite counts.
    assert upload_and_hash("first", crc32c="a") == upload_and_hash("second", crc32c="a")
    assert upload_and_hash("first", crc32c="a") != upload_and_hash("first", crc32c="b")
