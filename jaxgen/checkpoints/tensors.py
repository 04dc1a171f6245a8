"""Reads byte ranges of safetensors files through fsspec.

The safetensors library opens only local files, and holds the GIL while it copies from them.
"""

import json
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from fsspec import AbstractFileSystem
from jax.typing import DTypeLike
from jaxtyping import Float32

from jaxgen.locations import wrap_io_errors

FLOAT_DTYPES: dict[str, DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
_DTYPES: dict[str, DTypeLike] = FLOAT_DTYPES | {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
_MAX_HEADER_BYTES = 100_000_000


class File(NamedTuple):
    fs: AbstractFileSystem
    path: str

    def read_range(self, start: int, stop: int) -> bytes:
        return self.fs.cat_file(self.path, start=start, end=stop)


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    left: Float32[np.ndarray, "rows rank"]
    right: Float32[np.ndarray, "rank columns"]
    scale: float

    def apply(self, values: np.ndarray, index: tuple[slice, ...]) -> np.ndarray:
        """Adds `scale * left @ right` at `index` to `values`, which are the matrix at `index`."""
        return values.astype(np.float32) + self.scale * (self.left[index[0]] @ self.right[:, index[1]])


@dataclass(frozen=True)
class StoredTensor:
    file: File
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = field(repr=False)
    byte_count: int = field(repr=False)
    is_row_major = True

    def select(self, index: int) -> Self:
        """Returns `tensor[index]`, unread."""
        byte_count = self.byte_count // self.shape[0]
        return replace(
            self, shape=self.shape[1:], offset=self.offset + index * byte_count, byte_count=byte_count
        )

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        row_bytes = self.byte_count // self.shape[0]
        return self._read(start * row_bytes, (stop - start, *self.shape[1:]))

    def read(self) -> np.ndarray:
        return self._read(0, self.shape)

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        with wrap_io_errors(f"Cannot read the tensor `{self.name}` of {self.file.path}"):
            dtype, start = np.dtype(_DTYPES[self.dtype]), self.offset + offset
            data = self.file.read_range(start, start + math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape)


def read_header(file: File) -> dict[str, StoredTensor]:
    """Returns a file's tensors by name. Raises `ValueError` with the cause if the file is not valid."""
    file_size = file.fs.size(file.path)

    def check_size(expected: int) -> None:
        if file_size < expected:
            raise ValueError(
                f"the file is truncated: it has {file_size:,} bytes, and needs at least {expected:,}. "
                "Download or copy it again."
            )

    check_size(_LENGTH_BYTES)
    prefix = file.read_range(0, _LENGTH_BYTES)
    if prefix == b"version ":
        raise ValueError("the file is a Git LFS pointer. Run `git lfs pull` to fetch the weights.")
    data_start = _LENGTH_BYTES + int.from_bytes(prefix, "little")
    if not _LENGTH_BYTES < data_start <= _MAX_HEADER_BYTES:
        raise ValueError(f"the file is not in safetensors format: it starts with {prefix!r}.")
    check_size(data_start)
    try:
        header = json.loads(file.read_range(_LENGTH_BYTES, data_start))
        header.pop("__metadata__", None)
        tensors = {name: _parse_entry(file, name, data_start, **entry) for name, entry in header.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"the safetensors header is corrupt: {error}") from error

    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.byte_count)):
        if tensor.offset != end:
            raise ValueError(f"the safetensors header is corrupt: `{tensor.name}` has a wrong offset.")
        end += tensor.byte_count
    check_size(end)
    if file_size > end:
        raise ValueError(
            f"the file is corrupt: it has {file_size:,} bytes, but its header describes {end:,}."
        )
    return tensors


def _parse_entry(
    file: File, name: str, data_start: int, *, dtype: str, shape: list[int], data_offsets: list[int]
) -> StoredTensor:
    start, stop = data_offsets
    if dtype in _DTYPES and math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize != stop - start:
        raise ValueError(f"`{name}` has shape {shape} and dtype {dtype}, but {stop - start:,} bytes.")
    return StoredTensor(file, name, dtype, tuple(shape), data_start + start, stop - start)
