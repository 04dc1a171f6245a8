"""The lock that admits one run at a time to an output. The lock of a dead run does not block a resume."""

import contextlib
import posixpath
import secrets
import threading
import time
from pathlib import Path

import filelock
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaxgen.errors import JaxgenError
from jaxgen.jobs.output.store import OutputStore
from jaxgen.locations import remove_file, wrap_io_errors

_RENEWAL_SECONDS = 2.0  # Google Cloud Storage allows one write a second to an object.
_EXPIRY_SECONDS = 10.0


class OutputLock:
    """A file lock for a local output, which the kernel releases, and a lease for a remote one."""

    def __init__(self, store: OutputStore) -> None:
        self._store, self._path = store, f"{store.path}.lock"
        self._lock: _LocalLock | _Lease = (
            _LocalLock(self._path, blocking=False, thread_local=False)
            if isinstance(store.fs, LocalFileSystem)
            else _Lease(store.fs, self._path)
        )

    def acquire(self) -> None:
        with wrap_io_errors(f"Cannot write {self._store.output}.lock"):
            self._store.fs.makedirs(posixpath.dirname(self._path), exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise JaxgenError(
                    f"Another run is writing {self._store.output}. Wait for it, or choose another `output`."
                ) from None

    def check_not_expired(self) -> None:
        if isinstance(self._lock, _Lease) and self._lock.has_expired:
            raise JaxgenError(f"The lock on {self._store.output} expired, and another run acquired it.")

    def close(self) -> None:
        """Releases the lock, if this run holds it."""
        if self._lock.is_locked:
            self._lock.release()


class _LocalLock(filelock.FileLock):
    def release(self, force: bool = False) -> None:
        if self.is_locked:
            with contextlib.suppress(OSError):  # A lock file that remains blocks no run.
                Path(self.lock_file).unlink()
        super().release(force)


class _Lease:
    """A file that its owner keeps rewriting. It expires when it stops changing, so clocks need not agree."""

    def __init__(self, fs: AbstractFileSystem, path: str) -> None:
        self._fs, self._path, self._owner = fs, path, secrets.token_hex(8).encode()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_periodically, daemon=True)
        self.is_locked = self.has_expired = False

    def acquire(self) -> None:
        deadline = time.monotonic() + _EXPIRY_SECONDS
        initial = self._read_file()
        while (content := self._read_file()) is not None:
            if content != initial:
                raise filelock.Timeout(self._path)
            if time.monotonic() > deadline:
                remove_file(self._fs, self._path)
                break
            time.sleep(_RENEWAL_SECONDS / 10)
        try:
            self._fs.pipe_file(self._path, self._owner, mode="create")
        except FileExistsError:
            raise filelock.Timeout(self._path) from None
        self.is_locked = True
        self._renewer.start()

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        self.is_locked = False
        with contextlib.suppress(Exception):  # A lease that remains expires.
            if self._is_owner():
                remove_file(self._fs, self._path)

    def _is_owner(self) -> bool:
        return (self._read_file() or self._owner).startswith(self._owner)

    def _read_file(self) -> bytes | None:
        self._fs.invalidate_cache(self._path)
        try:
            return self._fs.cat_file(self._path)
        except FileNotFoundError:
            return None

    def _renew_periodically(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next renewal is the retry.
                if not self._is_owner():
                    self.has_expired = True
                    return
                self._fs.pipe_file(self._path, b"%s %f" % (self._owner, time.time()))
