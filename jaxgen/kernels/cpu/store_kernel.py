"""The tasks that write the KV cache: storing keys and values, and copying pages."""

from typing import Any, NamedTuple

from jaxgen.cache.paged import NO_PAGE
from jaxgen.kernels.cpu.compiler import jit
from jaxgen.kernels.cpu.elementwise import normalise
from jaxgen.kernels.cpu.memory import advise_huge_pages, copy_bytes, get_address, get_pointer
from jaxgen.kernels.cpu.page_layout import KEYS, PAGE_SIZE, VALUES, Buffers, get_key_offset
from jaxgen.kernels.cpu.simd import (
    LANES,
    Pointer,
    absolute,
    load,
    maximum,
    reduce_max,
    select_less,
    splat,
    store,
)
from jaxgen.kernels.cpu.thread_pool import pack_task_counts
from jaxgen.kernels.softmax import MAX_VALID_MAGNITUDE, POISON

_HUGE_PAGE_BYTES = 2**21


@jit
def transform_head(buffers: Buffers, target: Pointer, token: int, head: int, part: int, norm: Any) -> None:
    """Writes a query or a key, normalised and rotated, and padded with zeros."""
    source, head_dim = get_pointer(buffers.heads, (token, head, part)), buffers.heads.shape[3]
    for index in range(0, buffers.vectors.shape[2], LANES):
        store(target + index, load(source + index, head_dim - index), LANES)
    if len(norm):
        weight = get_pointer(norm, 0)
        normalise(target, source, head_dim, weight, weight, False, buffers.norm_options)
    half = buffers.cos.shape[1]
    for index in range(0, half, LANES):
        count = half - index
        cos, sin = (
            load(get_pointer(buffers.cos, (token, index)), count),
            load(get_pointer(buffers.sin, (token, index)), count),
        )
        first, second = load(target + index, count), load(target + (half + index), count)
        store(target + index, first * cos - second * sin, count)
        store(target + (half + index), second * cos + first * sin, count)


@jit
def store_token(buffers: Buffers, token: int, thread: int) -> None:
    position, row = buffers.positions[token], buffers.rows[token]
    column, slot = position // PAGE_SIZE, position % PAGE_SIZE
    page = buffers.table[row, column] if column < buffers.table.shape[1] else NO_PAGE
    if page >= len(buffers.pages):
        return
    _, head_count, part_count, head_dim = buffers.heads.shape
    width, packing = buffers.vectors.shape[2], 4 // buffers.pages.itemsize
    value_part = buffers.pages.shape[2] - 1
    key, value = get_pointer(buffers.vectors, (thread, KEYS)), get_pointer(buffers.vectors, (thread, VALUES))
    # Values are read in pairs of slots, and a slot that was never written may hold a NaN.
    has_successor = (
        token + 1 < len(buffers.rows) and buffers.rows[token + 1] == row and buffers.positions[token + 1] >= 0
    )
    clears_next_slot = packing == 2 and slot % 2 == 0 and not has_successor

    for head in range(head_count):
        transform_head(buffers, key, token, head, part_count - 2, buffers.key_norm)
        source = get_pointer(buffers.heads, (token, head, part_count - 1))
        for index in range(0, width, LANES):  # As `softmax.encode_nans`.
            keys, values = load(key + index, LANES), load(source + index, head_dim - index)
            magnitude = absolute(keys) + absolute(values)
            store(key + index, select_less(magnitude, MAX_VALID_MAGNITUDE, keys, 0), LANES)
            store(value + index, select_less(magnitude, MAX_VALID_MAGNITUDE, values, POISON), LANES)

        for part in range(2):  # For a latent, the values' scale overwrites the keys'.
            vector, divisor = get_pointer(buffers.vectors, (thread, part)), splat(1)
            if packing == 4:
                largest = splat(0)
                for index in range(0, width, LANES):
                    largest = maximum(largest, absolute(load(vector + index, LANES)))
                buffers.scales[page, head, min(part, value_part), slot] = scale = reduce_max(largest) / 127
                divisor = splat(scale if scale > 0 else 1)
            for index in range(0, width, LANES):
                store(
                    get_pointer(buffers.converted, (thread, part, index)),
                    load(vector + index, LANES) / divisor,
                    LANES,
                )

        converted, target = (
            get_pointer(buffers.converted, thread),
            get_pointer(buffers.pages, (page, head, KEYS)),
        )
        for index in range(0, width if value_part == VALUES else 0, packing):
            copy_bytes(target + get_key_offset(slot, index, width, packing), converted + index, 4)
        target = get_pointer(
            buffers.pages, (page, head, value_part, slot // packing * packing * width + slot % packing)
        )
        for index in range(width):
            target[index * packing] = converted[width + index]
            if clears_next_slot:
                target[index * packing + 1] = 0


class CopyBuffers(NamedTuple):
    old_pool: Any  # [pages, kv_heads, 2, elements]
    sources: Any
    targets: Any
    pool: Any  # Aliases `old_pool`.


def run_copy_pages(buffers: CopyBuffers, phase: int, task: int, thread: int) -> int:
    if phase == 0:
        return pack_task_counts(len(buffers.targets), 0)
    pool, source, target = buffers.pool, buffers.sources[task], buffers.targets[task]
    if max(source, target) < len(pool):
        copy_bytes(get_pointer(pool, target), get_pointer(pool, source), pool.strides[0])
    return 0


class AllocationBuffers(NamedTuple):
    pool: Any


def run_allocate(buffers: AllocationBuffers, phase: int, task: int, thread: int) -> int:
    """Writes nothing, so the operating system commits no memory for the result."""
    address = get_address(get_pointer(buffers.pool, 0))
    skipped = -address % _HUGE_PAGE_BYTES
    # Attention reads scattered pages, each of which would miss the TLB.
    advise_huge_pages(address + skipped, max(len(buffers.pool) * buffers.pool.strides[0] - skipped, 0))
    return 0
