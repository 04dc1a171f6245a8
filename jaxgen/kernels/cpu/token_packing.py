"""The matmul kernel's first phase: it normalises the live tokens, and packs them for the multiplication.

A segment of few tokens has a row for each. In a larger one, the tokens lie along the lanes of its vectors.
"""

from typing import Any

from numba import types

from jaxgen.kernels.cpu.compiler import dispatch_on_types, jit
from jaxgen.kernels.cpu.elementwise import normalise
from jaxgen.kernels.cpu.fixed_point import convert_floats
from jaxgen.kernels.cpu.four_bit import transpose_inputs
from jaxgen.kernels.cpu.memory import get_pointer, view_as_words
from jaxgen.kernels.cpu.segments import FIRST_TOKEN, FIRST_VECTOR, TOKEN_COUNT, find_segment
from jaxgen.kernels.cpu.simd import LANES, PAIRS, Pointer, load, round_like, store, transpose_tile
from jaxgen.kernels.cpu.weight_access import MAX_DOT_TOKENS, PANEL_DEPTH

type Buffers = Any  # Those of `matmul_kernel`.


@jit
def pack_tokens(buffers: Buffers, vector: int, thread: int) -> None:
    segments, segment = buffers.segments, find_segment(buffers.segments, vector)
    offset = (vector - segments[segment, FIRST_VECTOR]) * LANES
    token_count = min(segments[segment, TOKEN_COUNT] - offset, LANES)
    is_few = segments[segment, TOKEN_COUNT] <= MAX_DOT_TOKENS
    packed = view_as_words(get_pointer(buffers.packed, vector))
    for lane in range(token_count if is_few else LANES):
        token = buffers.live_tokens[segments[segment, FIRST_TOKEN] + offset + min(lane, token_count - 1)]
        source = _normalise_token(buffers, token, thread)
        if is_few:
            _write_dot_inputs(buffers, packed + lane * buffers.staged.shape[2], source)
        else:
            _stage_inputs(buffers, get_pointer(buffers.staged, (thread, lane)), source)
    if not is_few:
        _transpose_staged(buffers, packed, view_as_words(get_pointer(buffers.staged, thread)))


@jit
def _normalise_token(buffers: Buffers, token: int, thread: int) -> Pointer:
    row = buffers.input_indices[token] if len(buffers.input_indices) else token
    source, target = get_pointer(buffers.inputs, row), get_pointer(buffers.normalised, thread)
    if not len(buffers.norm_weight):
        return source
    weight, bias = get_pointer(buffers.norm_weight, 0), get_pointer(buffers.norm_bias, 0)
    has_bias = len(buffers.norm_bias) > 0
    normalise(target, source, buffers.inputs.shape[1], weight, bias, has_bias, buffers.norm_options)
    return target


@dispatch_on_types
def _write_dot_inputs(buffers: Buffers, target: Pointer, source: Pointer) -> Any:
    def convert_row(buffers: Buffers, target: Pointer, source: Pointer) -> None:
        convert_floats(target, source, buffers.inputs.shape[1])

    def copy_row(buffers: Buffers, target: Pointer, source: Pointer) -> None:
        _copy_inputs(buffers, target, source)
        transpose_inputs(target, buffers.weight, buffers.weight.shape[1], buffers.scales.shape[1])

    is_int8 = buffers.array_types["weight"].dtype == types.int8
    return convert_row if is_int8 and _is_fixed_point(buffers) else copy_row


@dispatch_on_types
def _stage_inputs(buffers: Buffers, target: Pointer, source: Pointer) -> Any:
    def convert_panels(buffers: Buffers, target: Pointer, source: Pointer) -> None:
        depth = buffers.inputs.shape[1]
        for start in range(0, depth, PANEL_DEPTH):
            convert_floats(target + start, source + start, min(PANEL_DEPTH, depth - start))

    return convert_panels if _is_fixed_point(buffers) else _copy_inputs.py_func


@dispatch_on_types
def _transpose_staged(buffers: Buffers, packed: Pointer, staged: Pointer) -> Any:
    def transpose_panels(buffers: Buffers, packed: Pointer, staged: Pointer) -> None:
        """A fixed-point row and its scale fill just over half of the panel's words."""
        word_count = buffers.staged.shape[2]
        for start in range(0, word_count, PANEL_DEPTH):
            for word in range(start, start + min(PANEL_DEPTH, word_count - start) // 2 + 1, LANES):
                transpose_tile(packed + word * LANES, LANES, staged + word, word_count)

    def transpose_rows(buffers: Buffers, packed: Pointer, staged: Pointer) -> None:
        word_count = buffers.staged.shape[2] * buffers.staged.itemsize // 4
        for word in range(0, word_count, LANES):
            transpose_tile(packed + word * LANES, LANES, staged + word, word_count)

    return transpose_panels if _is_fixed_point(buffers) else transpose_rows


def _is_fixed_point(frame_type: Any) -> bool:
    return frame_type.array_types["packed"].dtype == PAIRS


@jit
def _copy_inputs(buffers: Buffers, target: Pointer, source: Pointer) -> None:
    """Rounds to the model's dtype, and pads with zeros."""
    depth = buffers.inputs.shape[1]
    for index in range(0, buffers.staged.shape[2], LANES):
        store(target + index, round_like(load(source + index, depth - index), buffers.bias), LANES)
