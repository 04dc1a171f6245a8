"""Streams tensors from their files into sharded arrays.

Worker threads read blocks of rows and copy each block to every local shard that needs it. So a host reads
no byte twice, whatever the mesh, and holds only the parameters in flight.
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import jax
import numpy as np
from flax import nnx
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxgen.checkpoints.formats.matrix import Tensor
from jaxgen.checkpoints.parts import Part, Region, list_regions

_THREAD_COUNT = 16  # Object stores limit the throughput of one connection.
_BLOCK_BYTES = 8 * 2**20
_PREFETCH_BYTES = 256 * 2**20
_ALIGNMENT = 64  # XLA's CPU client adopts an aligned buffer, and copies any other.

type Target = tuple[nnx.Param, Sequence[Part], Sharding]


def stream_parameters(targets: Mapping[str, Target]) -> Iterator[tuple[str, jax.Array]]:
    """Yields each path with its array, in an order that is the same on every host."""
    groups: dict[object, dict[str, Target]] = defaultdict(dict)
    for path, target in targets.items():  # Parameters that share a tensor are read together.
        groups[target[1][0].tensor or path][path] = target

    pool, pending = ThreadPoolExecutor(_THREAD_COUNT, "jaxgen-weights"), deque[_Transfer]()
    try:
        for group in groups.values():
            pending.append(_Transfer(group, pool))
            while len(pending) > 1 and sum(transfer.byte_count for transfer in pending) > _PREFETCH_BYTES:
                yield from pending.popleft().finish()
        while pending:
            yield from pending.popleft().finish()
    finally:
        pool.shutdown(cancel_futures=True)


class _Transfer:
    """Some parameters whose local shards are being filled."""

    def __init__(self, targets: Mapping[str, Target], pool: Executor) -> None:
        self._targets = targets
        self._shards: dict[tuple[str, tuple[slice, ...] | None], np.ndarray] = {}
        regions: dict[Tensor, list[Region]] = defaultdict(list)
        for path, (parameter, parts, sharding) in targets.items():
            for index in dict.fromkeys(sharding.addressable_devices_indices_map(parameter.shape).values()):
                assert index is not None
                shard = _allocate_zeros(sharding.shard_shape(parameter.shape), parameter.dtype)
                self._shards[path, index] = shard
                for region in list_regions(parameter, parts, shard, index):
                    if region.part.tensor:
                        regions[region.part.tensor].append(region)
        self.byte_count = sum(shard.nbytes for shard in self._shards.values())
        self._futures = [
            pool.submit(_copy_block, tensor, block, tensor_regions)
            for tensor, tensor_regions in regions.items()
            for block in _list_blocks(tensor, tensor_regions)
        ]

    def finish(self) -> Iterator[tuple[str, jax.Array]]:
        for future in self._futures:
            future.result()
        for path, (parameter, _, sharding) in self._targets.items():
            indices = sharding.addressable_devices_indices_map(parameter.shape)
            arrays = jax.device_put([self._shards[path, index] for index in indices.values()], list(indices))
            array = jax.make_array_from_single_device_arrays(parameter.shape, sharding, arrays)
            yield path, array.block_until_ready()  # Until then the transfer holds the host's copy.


def _allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def _get_rows(tensor: Tensor, region: Region) -> range:
    return range(tensor.shape[0])[region.stored_index[0]]


def _list_blocks(tensor: Tensor, regions: Sequence[Region]) -> list[range]:
    """Returns disjoint ranges over the regions' rows. A row-major tensor's are about `_BLOCK_BYTES`."""
    merged: list[range] = []
    for rows in sorted((_get_rows(tensor, region) for region in regions), key=lambda rows: rows.start):
        if merged and rows.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, rows.stop))
        else:
            merged.append(range(rows.start, rows.stop))
    if not tensor.is_row_major:
        return [range(merged[0].start, merged[-1].stop)]
    row_count = math.ceil(_BLOCK_BYTES * tensor.shape[0] / tensor.byte_count)
    return [rows[start : start + row_count] for rows in merged for start in range(0, len(rows), row_count)]


def _copy_block(tensor: Tensor, block: range, regions: Sequence[Region]) -> None:
    block_values = tensor.read_rows(block.start, block.stop)
    for region in regions:
        rows, columns = _get_rows(tensor, region), region.stored_index[1:]
        start, stop = bisect_left(rows, block.start), bisect_left(rows, block.stop)
        if rows := rows[start:stop]:
            values = block_values[rows.start - block.start : rows.stop - block.start : rows.step, *columns]
            if region.part.update:
                values = region.part.update.apply(values, (slice(rows.start, rows.stop, rows.step), *columns))
            region.view[start:stop] = values
