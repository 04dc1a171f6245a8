"""Detects a file that changes between two reads, before any changed byte is parsed."""

import io
import zlib
from typing import Any, BinaryIO

from jaxgen.errors import JaxgenError

BLOCK_BYTES = 2**20
CHANGE_ERROR = (
    "it changed while the job was running. Restore it to resume from the saved rows, "
    "or start over with `overwrite=true`."
)


class ChecksumReader(io.RawIOBase):
    """Reads `file` in blocks. It adds a new block's CRC to `checksums`, and verifies a known block's."""

    def __init__(self, file: BinaryIO, size: int | None, checksums: dict[int, int]) -> None:
        self._file, self._size, self._checksums = file, size, checksums
        self._position, self._block_index, self._block = 0, -1, bytearray()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        index, offset = divmod(self._position, BLOCK_BYTES)
        if index != self._block_index:
            self.load_block(index)
        data = self._block[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def load_block(self, index: int) -> None:
        if index != self._block_index + 1:  # An HTTP stream cannot seek.
            self._file.seek(index * BLOCK_BYTES)
        block = bytearray()
        # A network stream can return fewer bytes than were requested before its end.
        while len(block) < BLOCK_BYTES and (data := self._file.read(BLOCK_BYTES - len(block))):
            block += data
        self._block_index, self._block = index, block
        checksum = zlib.crc32(self._block)
        if self._checksums.setdefault(index, checksum) != checksum:
            raise JaxgenError(CHANGE_ERROR)
