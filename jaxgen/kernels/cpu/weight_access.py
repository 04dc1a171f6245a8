"""The matmul kernel's two ways to read a chunk of weights: through dot products, or into a panel.

The weights' dtype selects the code at compile time, so a model builds only what its own weights need.
"""

from typing import Any

from numba import types

from jaxgen.kernels.cpu.compiler import HAS_BF16_DOT, INT64, define_intrinsic, dispatch_on_types, jit
from jaxgen.kernels.cpu.fixed_point import convert_floats
from jaxgen.kernels.cpu.four_bit import FP4, INT4, emit_packed_dot_tile, load_codes
from jaxgen.kernels.cpu.int8 import convert_int8, emit_int8_dot_tile
from jaxgen.kernels.cpu.memory import copy_bytes, get_address, get_pointer
from jaxgen.kernels.cpu.microkernels import DOT_TILE_ROWS, DOT_TILE_TOKENS, emit_dot_tile
from jaxgen.kernels.cpu.simd import BFLOAT16, LANES, PAIRS, load, load_splat, splat, store
from jaxgen.kernels.quantised import CODES_PER_WORD

MAX_DOT_TOKENS = 6 if HAS_BF16_DOT else 12
CHUNK_OUTPUTS = 48
PANEL_DEPTH = 1024
PANEL_STRIDE = PANEL_DEPTH + 32  # Keeps the panel's rows in different cache sets.
_DOT_PREFETCH_BYTES = 4096

type Weights = tuple[Any, Any, Any]  # The values, the scales and the zero points.


@define_intrinsic(types.int64)
def count_weight_bits(builder: Any, argument_types: Any, weight: Any) -> Any:
    element_type = argument_types[0].dtype
    return INT64(4 if element_type in (INT4, FP4) else element_type.bitwidth)


@jit
def multiply_few_tokens(
    weights: Weights,
    packed: Any,
    inputs: Any,
    results: Any,
    outputs: tuple[int, int],
    token_count: int,
) -> None:
    """`inputs` is a pointer to words of `packed`, and a row stride."""
    (weight, scales, zero_points), (first_output, output_count) = weights, outputs
    row = 0
    while row < output_count:
        row_count = DOT_TILE_ROWS if row + DOT_TILE_ROWS <= output_count else 1
        tile_tokens = DOT_TILE_TOKENS if row_count > 1 else 1
        # Rows are contiguous, so prefetching is one sequential stream. The tiles of tokens take equal shares
        # of it, which keeps memory busy while later ones read the same weights from the cache.
        prefetch_address = (
            get_address(get_pointer(weight, first_output + row + row_count)) + _DOT_PREFETCH_BYTES
        )
        prefetch_step = -(-row_count * weight.itemsize // -(-token_count // tile_tokens))
        for token in range(0, token_count, tile_tokens):
            _compute_dot_tile(
                (row_count, min(tile_tokens, token_count - token)),
                (get_pointer(weight, first_output + row), weight.shape[1]),
                (get_pointer(scales, first_output + row), scales.shape[1]),
                (inputs[0] + token * inputs[1], inputs[1]),
                (results + (token * CHUNK_OUTPUTS + row), CHUNK_OUTPUTS),
                (prefetch_address, prefetch_step),
                packed,
                get_pointer(zero_points, first_output + row),
            )
            prefetch_address += prefetch_step * weight.shape[1]
        row += row_count


@define_intrinsic(types.void)
def _compute_dot_tile(
    builder: Any,
    argument_types: Any,
    shape: Any,
    weights: Any,
    scales: Any,
    inputs: Any,
    result: Any,
    prefetch: Any,
    packed: Any,
    zero_points: Any,
) -> None:
    arguments = builder, argument_types, shape, weights, scales, inputs, result, prefetch
    weight_type, packed_type = argument_types[1][0].dtype, argument_types[-2].dtype
    if weight_type in (INT4, FP4):
        emit_packed_dot_tile(*arguments, zero_points)
    elif weight_type == types.int8 and packed_type == PAIRS:
        emit_int8_dot_tile(*arguments)
    else:
        emit_dot_tile(*arguments)


@dispatch_on_types
def fill_panel(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> Any:
    """Converts `size` columns of a chunk's weights to the format of the `packed` tokens."""
    if packed.dtype != PAIRS:
        return _fill_float_panel(panel, packed, weights, outputs, start, size)
    converters = {BFLOAT16: _convert_bfloat16, types.int8: _convert_int8}
    return converters.get(weights[0].dtype, _convert_dequantised)


def _convert_bfloat16(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> None:
    for row in range(outputs[1]):
        convert_floats(panel + row * PANEL_STRIDE, get_pointer(weights[0], (outputs[0] + row, start)), size)


def _convert_int8(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> None:
    weight, scales, _ = weights
    group_size = weight.shape[1] // scales.shape[1]
    first_group, offset = divmod(start, group_size)
    for row in range(outputs[1]):
        values = get_pointer(weight, (outputs[0] + row, start))
        row_scales = get_pointer(scales, (outputs[0] + row, first_group))
        convert_int8(panel + row * PANEL_STRIDE, values, row_scales, group_size, group_size - offset, size)


def _convert_dequantised(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> None:
    _fill_float_panel(panel, packed, weights, outputs, start, size)
    for row in range(outputs[1]):
        convert_floats(panel + row * PANEL_STRIDE, panel + row * PANEL_STRIDE, size)


@dispatch_on_types
def _fill_float_panel(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> Any:
    return _fill_panel_from_words if weights[0].dtype in (INT4, FP4) else _fill_panel_from_elements


def _fill_panel_from_elements(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> None:
    weight, scales, _ = weights
    is_quantised = weight.itemsize == 1
    group_size = weight.shape[1] // scales.shape[1] if is_quantised else weight.shape[1]
    first_group = start // group_size
    for row in range(outputs[1]):
        source, target = get_pointer(weight, (outputs[0] + row, start)), panel + row * PANEL_STRIDE
        if weight.itemsize == packed.itemsize:
            copy_bytes(target, source, size * packed.itemsize)
        else:
            column, group = 0, first_group
            while column < size:
                stop = min((group + 1) * group_size - start, size)
                scale = (
                    load_splat(get_pointer(scales, (outputs[0] + row, group))) if is_quantised else splat(1)
                )
                # A whole vector may run into the next group, whose own pass then overwrites that part.
                while column < min(stop, size - LANES + 1):
                    store(target + column, load(source + column, LANES) * scale, LANES)
                    column += LANES
                if column < stop:
                    store(target + column, load(source + column, size - column) * scale, LANES)
                column, group = stop, group + 1
        target[size] = 0  # Completes the last pair of an odd depth.


def _fill_panel_from_words(
    panel: Any, packed: Any, weights: Weights, outputs: tuple[int, int], start: int, size: int
) -> None:
    weight, scales, zero_points = weights
    group_size = weight.shape[1] * CODES_PER_WORD // scales.shape[1]
    first_group = start // group_size
    for row in range(outputs[1]):
        output, target = outputs[0] + row, panel + row * PANEL_STRIDE
        words, column, group = get_pointer(weight, (output, start // CODES_PER_WORD)), 0, first_group
        while column < size:
            stop = min((group + 1) * group_size - start, size)
            scale = load_splat(get_pointer(scales, (output, group)))
            zero_point = splat(zero_points[output, group] if len(zero_points) else 0)
            while column < stop:
                store(target + column, (load_codes(words) - zero_point) * scale, LANES)
                words, column = words + LANES // CODES_PER_WORD, column + LANES
            group += 1
