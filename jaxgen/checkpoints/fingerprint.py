"""Content hashes of checkpoints, with which a job detects that its model changed between two runs."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import xxhash
from fsspec.implementations.local import LocalFileSystem

from jaxgen.checkpoints.tensors import File

_BLOCK_BYTES = 8 * 2**20
_MAX_THREAD_COUNT = 16
_MIN_CACHED_BYTES = 64 * 2**20
_TIMESTAMP_RESOLUTION_SECONDS = 2  # An edit this soon after the last may leave the timestamps as they are.
_STORE_CHECKSUM_KEYS = ("crc32c", "md5Hash", "ETag", "etag")  # In the listings of GCS, S3 and Azure.
_SAMPLE_COUNT, _SAMPLE_BYTES = 64, 16384


def hash_contents(metadata: bytes, files: Sequence[File]) -> str:
    """Returns a hash that depends on every byte, and on no local path or timestamp."""
    return xxhash.xxh3_128_hexdigest(metadata + "".join(map(_hash_file, files)).encode())


def hash_samples(metadata: bytes, files: Sequence[File]) -> str:
    """Returns the hash that manifests of job format 1 hold, which covers only samples of `files`."""
    digest = hashlib.sha256(metadata)
    for fs, path in files:
        size = fs.size(path)
        starts = range(0, size, max(size // _SAMPLE_COUNT, _SAMPLE_BYTES))
        ends = [min(start + _SAMPLE_BYTES, size) for start in starts]
        digest.update(b"".join(fs.cat_ranges([path] * len(ends), list(starts), ends, on_error="raise")))
    return digest.hexdigest()[:16]


def _hash_file(file: File) -> str:
    if isinstance(file.fs, LocalFileSystem):
        return _hash_local_file(file)
    # Hashing a remote file downloads it a second time, so that is the last resort.
    entry = file.fs.info(file.path)
    if checksum := next((entry[key] for key in _STORE_CHECKSUM_KEYS if entry.get(key)), None):
        return f"{entry['size']}:{checksum}"
    try:
        return f"{entry['size']}:{file.fs.modified(file.path)}"
    except NotImplementedError:
        return _hash_blocks(file, entry["size"])


def _hash_local_file(file: File) -> str:
    """Caches a large file's hash by its inode and timestamps, as Git's index does.

    Every write changes `st_ctime`, which `os.utime` cannot set back.
    """
    stat = Path(file.path).stat()
    if stat.st_size < _MIN_CACHED_BYTES or time.time() - stat.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:
        return _hash_blocks(file, stat.st_size)
    key = repr((file.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    entry = platformdirs.user_cache_path("jaxgen") / "hashes" / xxhash.xxh3_128_hexdigest(key.encode())
    with contextlib.suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{32}", digest := entry.read_text("latin-1")):
            return digest
    digest = _hash_blocks(file, stat.st_size)
    with contextlib.suppress(OSError):  # A read-only home directory only costs time.
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def _hash_blocks(file: File, size: int) -> str:
    def hash_block(start: int) -> bytes:
        return xxhash.xxh3_128_digest(file.read_range(start, start + _BLOCK_BYTES))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(hash_block, range(0, size, _BLOCK_BYTES))))
