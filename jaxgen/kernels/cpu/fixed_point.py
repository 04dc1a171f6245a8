"""16-bit fixed point, in which the matmul kernel multiplies for bfloat16 models on AVX2.

AVX2 has no bfloat16 instructions, but `vpmaddwd` multiplies twice as many values as a float32 instruction.
A fixed-point row is words of two int16 values each, and then one float32 scale. Its values have a norm
below 2**15, so by the Cauchy-Schwarz inequality no dot product of two rows overflows 32 bits.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from jaxgen.kernels.cpu.compiler import INT64, define_intrinsic, jit
from jaxgen.kernels.cpu.microkernels import (
    emit_index,
)
from jaxgen.kernels.cpu.simd import (
    BFLOAT16,
    FLOATS,
    LANES,
    PAIRS,
    VECTOR,
    WORDS,
    Pointer,
    Vector,
    emit_fma,
    reduce_sum,
    splat,
)

VECTOR_VALUES = 2 * LANES
_MAX_NORM = 32_000  # Leaves room for rounding to add to it.
_MIN_SQUARED_NORM = 1e-30  # Above any sum of squares that underflow.


@define_intrinsic(types.boolean)
def is_fixed_point(builder: Any, argument_types: Any, packed: Any) -> Any:
    return cgutils.true_bit if argument_types[0].dtype == PAIRS else cgutils.false_bit


@jit
def convert_floats(target: Pointer, source: Pointer, size: int) -> None:
    """Writes a fixed-point row, in place or not. A NaN or an infinity ends up in its scale."""
    even_squares = odd_squares = splat(0)
    for index in range(0, size, VECTOR_VALUES):
        even, odd = _load_pairs(source + index, size - index)
        even_squares, odd_squares = even_squares + even * even, odd_squares + odd * odd
    scale = compute_scale(reduce_sum(even_squares + odd_squares))
    factor = splat(float32(1) / scale)
    for index in range(0, size, VECTOR_VALUES):
        even, odd = _load_pairs(source + index, size - index)
        _store_pairs(target + (index >> 1), even, odd, factor)
    target[(size + 1) >> 1] = scale


@jit
def compute_scale(squared_norm: float) -> float:
    return math.sqrt(squared_norm + float32(_MIN_SQUARED_NORM)) * float32(1 / _MAX_NORM)


@define_intrinsic(types.UniTuple(VECTOR, 2))
def _load_pairs(builder: Any, argument_types: Any, pointer: Pointer, count: Any) -> tuple[Vector, Vector]:
    """Returns the even and the odd ones of `min(count, VECTOR_VALUES)` floats. The other lanes are zero."""
    element_type = argument_types[0].dtype
    stored_type = ir.VectorType(pointer.type.pointee, VECTOR_VALUES)
    stored = cgutils.alloca_once(builder, stored_type)
    is_full = builder.icmp_signed(">=", count, INT64(VECTOR_VALUES))
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            builder.store(builder.load(builder.bitcast(pointer, stored.type), align=1), stored)
        with partial:
            padded = cgutils.alloca_once_value(builder, stored_type(None))
            cgutils.raw_memcpy(builder, padded, pointer, count, element_type.bitwidth // 8)
            builder.store(builder.load(padded), stored)
    values = builder.load(stored)
    if element_type == BFLOAT16:
        words = builder.bitcast(values, WORDS)
        halves = builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-(2**16)))
    else:
        indices = (WORDS(list(range(first, VECTOR_VALUES, 2))) for first in (0, 1))
        halves = tuple(builder.shuffle_vector(values, values, lanes) for lanes in indices)
    return cgutils.pack_array(builder, [builder.bitcast(half, FLOATS) for half in halves])


@define_intrinsic(types.void)
def _store_pairs(builder: Any, _: Any, target: Pointer, even: Vector, odd: Vector, factor: Vector) -> None:
    low, high = (emit_round(builder, values, factor) for values in (even, odd))
    words = builder.or_(builder.and_(low, WORDS(2**16 - 1)), builder.shl(high, WORDS(16)))
    builder.store(words, emit_index(builder, target, WORDS), align=4)


def emit_round(builder: Any, values: ir.Value, factor: ir.Value) -> ir.Value:
    """Adding 1.5 * 2**23 leaves the nearest integer in a word's low bits, and is defined for a NaN too."""
    return builder.bitcast(emit_fma(builder, values, factor, FLOATS(1.5 * 2**23)), WORDS)
