"""The tasks of `matmul` and `grouped_matmul`. Weights stay [outputs, inputs], so no repacked copy is kept.

Phase 1 normalises and packs the live tokens. In phase 2, a task computes chunks of outputs for a segment of
tokens. With few tokens it streams the weights through dot products. With more, tokens lie along the lanes
and each weight is broadcast, from a panel that stays in the cache.
"""

from typing import Any, NamedTuple

from jaxgen.kernels.cpu.compiler import HAS_AVX512, jit
from jaxgen.kernels.cpu.elementwise import activate, index_live_tokens
from jaxgen.kernels.cpu.fixed_point import is_fixed_point
from jaxgen.kernels.cpu.memory import get_address, get_pointer, prefetch, view_as_words, view_like
from jaxgen.kernels.cpu.microkernels import build_outer_product_kernel
from jaxgen.kernels.cpu.segments import (
    FIRST_TOKEN,
    FIRST_VECTOR,
    GROUP,
    MAX_SEGMENT_TOKENS,
    TOKEN_COUNT,
    fill_table,
)
from jaxgen.kernels.cpu.simd import LANES, PAIRS, load, store, transpose_tile
from jaxgen.kernels.cpu.thread_pool import pack_task_counts
from jaxgen.kernels.cpu.token_packing import pack_tokens
from jaxgen.kernels.cpu.weight_access import (
    CHUNK_OUTPUTS,
    MAX_DOT_TOKENS,
    PANEL_DEPTH,
    PANEL_STRIDE,
    Weights,
    count_weight_bits,
    fill_panel,
    multiply_few_tokens,
)

_PREFETCH_TOKENS = 8
_STREAMS_PER_THREAD = 2
_TASKS_PER_THREAD = 16  # Enough to even out segments of unequal sizes.
# A tile's weight rows for 1, 2, 3 and 4 vectors of tokens. The accumulators fill 3/4 of the registers.
_TILE_ROWS = (12, 12, 8, 6) if HAS_AVX512 else (8, 6, 4)
_FIXED_POINT_TILE_ROWS = (8, 6, 3)  # A product needs a register before it is added.


def _list_tile_shapes(packed_type: Any) -> list[tuple[int, int]]:
    row_counts = _FIXED_POINT_TILE_ROWS if packed_type == PAIRS else _TILE_ROWS
    return [(row_count, index + 1) for index, row_count in enumerate(row_counts)]


_multiply_tile = build_outer_product_kernel(_list_tile_shapes, 1)


class Buffers(NamedTuple):
    """An optional operand that is absent has size 0."""

    inputs: Any  # [tokens, inputs]
    is_live: Any  # [tokens]
    input_indices: Any  # [tokens]: each token's row of `inputs`.
    group_sizes: Any  # [groups]: the live tokens of each expert, in order.
    weight: Any  # [groups * outputs, inputs or words]
    scales: Any  # [groups * outputs, scales], for quantised weights.
    zero_points: Any  # As `scales`, for int4 weights. If absent, it is not int8.
    gate_weight: Any
    gate_scales: Any
    gate_zero_points: Any
    bias: Any  # This and the next three have the model's dtype.
    gate_bias: Any
    norm_weight: Any
    norm_bias: Any
    norm_options: Any
    activation_id: Any
    residual: Any

    outputs: Any
    live_tokens: Any  # [tokens + 1]
    segments: Any
    # [vectors, padded inputs * LANES], in the dtype of the multiplication, which is int32 for fixed point.
    # A segment of few tokens uses its vectors' memory for rows.
    packed: Any
    # Scratch, with a leading axis for the threads. The two results are the projection's and the gate's.
    normalised: Any  # [padded inputs]
    staged: Any  # [LANES, padded inputs]
    panel: Any  # [CHUNK_OUTPUTS, PANEL_STRIDE]
    transposed_results: Any  # [CHUNK_OUTPUTS, MAX_SEGMENT_TOKENS + LANES]
    results: Any  # [2, MAX_SEGMENT_TOKENS, CHUNK_OUTPUTS]


def run_matmul(buffers: Buffers, phase: int, task: int, thread: int) -> int:
    segments, output_count = buffers.segments, buffers.outputs.shape[1]
    chunk_count = -(-output_count // CHUNK_OUTPUTS)
    if phase == 0:
        token_count = index_live_tokens(buffers.live_tokens, buffers.is_live, 1)
        vector_count = fill_table(segments, buffers.group_sizes, token_count)
        return pack_task_counts(vector_count, _count_columns(buffers, chunk_count) * segments[-1, 0])
    if phase == 1:
        pack_tokens(buffers, task, thread)
        return 0

    column_count = _count_columns(buffers, chunk_count)
    segment, column = task // column_count, task % column_count
    tokens = segments[segment, FIRST_TOKEN] + 0, segments[segment, TOKEN_COUNT] + 0
    packed = get_pointer(buffers.packed, segments[segment, FIRST_VECTOR])
    # With a task for each chunk, threads claim chunks in turn.
    chunk_step = len(buffers.panel) if column_count == chunk_count else 1
    for chunk in range(column * chunk_count // column_count, (column + 1) * chunk_count // column_count):
        outputs = chunk * CHUNK_OUTPUTS, min(CHUNK_OUTPUTS, output_count - chunk * CHUNK_OUTPUTS)
        rows = segments[segment, GROUP] * output_count + outputs[0], outputs[1]
        for part in range(2 if len(buffers.gate_weight) else 1):
            weights = (
                (buffers.gate_weight, buffers.gate_scales, buffers.gate_zero_points)
                if part
                else (buffers.weight, buffers.scales, buffers.zero_points)
            )
            results = get_pointer(buffers.results, (thread, part))
            if tokens[1] <= MAX_DOT_TOKENS:
                inputs = view_as_words(packed), buffers.staged.shape[2]
                multiply_few_tokens(weights, buffers.packed, inputs, results, rows, tokens[1])
            else:
                _multiply_many_tokens(buffers, weights, packed, results, rows, tokens[1], chunk_step, thread)
        _write_outputs(buffers, outputs, tokens, thread)
    return 0


@jit
def _count_columns(buffers: Buffers, chunk_count: int) -> int:
    """Returns the number of tasks for each segment."""
    if not len(buffers.group_sizes) and buffers.live_tokens[-1] > MAX_DOT_TOKENS:
        return chunk_count
    # Few tokens for each weight are bound by memory, which is fastest in long sequential reads.
    thread_count, segment_count = len(buffers.panel), max(buffers.segments[-1, 0], 1)
    even_count = -(-_TASKS_PER_THREAD * thread_count // segment_count)
    return min(chunk_count, _STREAMS_PER_THREAD * thread_count, even_count)


@jit
def _multiply_many_tokens(
    buffers: Buffers,
    weights: Weights,
    packed_tokens: Any,
    results: Any,
    outputs: tuple[int, int],
    token_count: int,
    chunk_step: int,
    thread: int,
) -> None:
    """Prefetches the weights `chunk_step` chunks ahead."""
    weight, packed, panel = weights[0], buffers.packed, get_pointer(buffers.panel, thread)
    sums, sum_stride = get_pointer(buffers.transposed_results, thread), MAX_SEGMENT_TOKENS + LANES
    depth, packing, weight_bits = buffers.inputs.shape[1], 4 // packed.itemsize, count_weight_bits(weight)
    vector_count, vector_stride = -(-token_count // LANES), packed.shape[1]
    next_chunk = get_address(get_pointer(weight, outputs[0] + chunk_step * CHUNK_OUTPUTS))
    is_fixed = is_fixed_point(packed)
    word_values = 2 if is_fixed else packing
    # Fixed point is fastest on 2 vectors, and takes 3 for an odd count. A segment here has at least 2.
    tile_count = vector_count // 2 if is_fixed else -(-vector_count // len(_TILE_ROWS))

    # Weights in the right dtype need no panel, unless a tile would overrun them or thrash a cache set.
    is_direct = weight_bits == 8 * packed.itemsize and outputs[1] == CHUNK_OUTPUTS
    is_direct = is_direct and depth % packing == 0 and weight.strides[0] % 4096 != 0

    for start in range(0, depth, PANEL_DEPTH):
        size = min(PANEL_DEPTH, depth - start)
        if is_direct:
            rows, row_stride = view_like(get_pointer(weight, (outputs[0], start)), panel), depth
        else:
            fill_panel(panel, packed, weights, outputs, start, size)
            rows, row_stride = panel, PANEL_STRIDE
        word_count = -(-size // word_values)
        for tile in range(tile_count):
            vector = tile * vector_count // tile_count
            tile_vectors = (tile + 1) * vector_count // tile_count - vector
            tile_rows = _FIXED_POINT_TILE_ROWS[tile_vectors - 1] if is_fixed else _TILE_ROWS[tile_vectors - 1]
            # The tiles of tokens take equal shares of the prefetching.
            prefetch_step = -(-tile_rows * word_values * weight_bits // (8 * tile_count))
            prefetch_address = next_chunk + (start + size * tile // tile_count) * (
                CHUNK_OUTPUTS * weight_bits // 8
            )
            for row in range(0, outputs[1], tile_rows):
                _multiply_tile(
                    (tile_rows, tile_vectors),
                    (rows + row * row_stride, row_stride),
                    (
                        packed_tokens + (vector * vector_stride + start * LANES),
                        LANES * packing,
                        vector_stride,
                    ),
                    (sums + (row * sum_stride + vector * LANES), sum_stride),
                    word_count,
                    start > 0,
                    (prefetch_address, prefetch_step),
                )
                prefetch_address += prefetch_step * word_count

    for token in range(0, token_count, LANES):
        for row in range(0, outputs[1], LANES):
            target = results + (token * CHUNK_OUTPUTS + row)
            transpose_tile(target, CHUNK_OUTPUTS, sums + (row * sum_stride + token), sum_stride)


@jit
def _write_outputs(buffers: Buffers, outputs: tuple[int, int], tokens: tuple[int, int], thread: int) -> None:
    activation_id = buffers.activation_id[0]
    for index in range(tokens[1]):
        token = buffers.live_tokens[tokens[0] + index]
        # A chunk's outputs are a few cache lines in each of many rows, which the hardware does not prefetch.
        later = buffers.live_tokens[tokens[0] + min(index + _PREFETCH_TOKENS, tokens[1] - 1)], outputs[0]
        for offset in range(0, CHUNK_OUTPUTS, 16):
            prefetch(get_pointer(buffers.outputs, later) + offset)
            if len(buffers.residual):
                prefetch(get_pointer(buffers.residual, later) + offset)
        for offset in range(0, outputs[1], LANES):
            column, count = outputs[0] + offset, outputs[1] - offset
            values = load(get_pointer(buffers.results, (thread, 0, index, offset)), LANES)
            if len(buffers.bias):
                values += load(get_pointer(buffers.bias, column), count)
            if len(buffers.gate_weight):
                gate = load(get_pointer(buffers.results, (thread, 1, index, offset)), LANES)
                if len(buffers.gate_bias):
                    gate += load(get_pointer(buffers.gate_bias, column), count)
                values *= activate(gate, activation_id)
            elif activation_id:
                values = activate(values, activation_id)
            if len(buffers.residual):
                values += load(get_pointer(buffers.residual, (token, column)), count)
            store(get_pointer(buffers.outputs, (token, column)), values, count)
