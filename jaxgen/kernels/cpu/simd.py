"""A portable float32 vector for jitted code. LLVM lowers it to AVX-512, AVX2, NEON or SSE.

Loads and stores convert from and to the pointer's element type.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from jaxgen.kernels.cpu.compiler import HAS_AVX512, INT32, INT64, define_intrinsic, emit_call

LANES = 16 if HAS_AVX512 else 8
# Numba has no floats of 16 or 8 bits, so these integer types stand for them.
BFLOAT16, FLOAT16, FLOAT8 = types.uint16, types.int16, types.uint8
PAIRS = types.int32  # Words of two int16 values: see `fixed_point`.

FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_SUFFIX = f"v{LANES}f32"

type Vector = Any
type Pointer = Any


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def emit_splat(builder: Any, scalar: ir.Value) -> ir.Value:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(undefined, scalar, INT32(0)), undefined, WORDS(None))


def emit_fma(builder: Any, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fmuladd.{_SUFFIX}", FLOATS, left, right, addend)


def emit_pair_dot(builder: Any, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    """On AVX2, adds the dot product of the two int16 values in each word to the int32 `addend`."""
    operands = (builder.bitcast(operand, SHORTS) for operand in (left, right))
    products = emit_call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, *operands)
    return builder.add(builder.bitcast(addend, WORDS), products)


def emit_sum(builder: Any, vector: ir.Value) -> ir.Value:
    total = emit_call(
        builder, f"llvm.vector.reduce.fadd.{_SUFFIX}", ir.FloatType(), ir.FloatType()(-0.0), vector
    )
    total.fastmath.add("reassoc")
    return total


def emit_widen(builder: Any, stored: ir.Value, element_type: Any) -> ir.Value:
    if element_type == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(16)), FLOATS)
    if element_type == FLOAT16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if element_type == FLOAT8:
        top_bits = builder.shl(builder.zext(stored, WORDS), WORDS(24))
        return emit_decode_minifloat(builder, top_bits, exponent_bits=4, mantissa_bits=3)
    return builder.sitofp(stored, FLOATS) if element_type == types.int8 else stored


def emit_decode_minifloat(
    builder: Any, top_bits: ir.Value, exponent_bits: int, mantissa_bits: int
) -> ir.Value:
    """Widens the finite float at the top of each word. It makes no subnormal, which XLA's threads flush."""
    bias, mask = (
        2 ** (exponent_bits - 1) - 1,
        (2 ** (exponent_bits + mantissa_bits) - 1) << 23 - mantissa_bits,
    )
    fields = builder.and_(builder.lshr(top_bits, WORDS(8 - exponent_bits)), WORDS(mask))
    normal = builder.bitcast(builder.add(fields, WORDS(127 - bias << 23)), FLOATS)
    # An exponent of 0 has no implicit leading bit. Only there is this the smaller reading.
    subnormal = emit_fma(builder, normal, FLOATS(2.0), FLOATS(-(2.0 ** (1 - bias))))
    magnitude = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    sign = builder.and_(top_bits, WORDS(-(2**31)))
    return builder.bitcast(builder.or_(builder.bitcast(magnitude, WORDS), sign), FLOATS)


def emit_load(builder: Any, pointer: ir.Value, element_type: Any, count: ir.Value | None = None) -> ir.Value:
    """With `count`, it reads only that many lanes, and the others are zero."""
    stored_type = ir.VectorType(builder.numba_context.get_data_type(element_type), LANES)
    pointer = builder.bitcast(pointer, stored_type.as_pointer())
    if count is None:
        return emit_widen(builder, builder.load(pointer, align=1), element_type)
    name = f"llvm.masked.load.{_get_suffix(stored_type)}.p0"
    stored = emit_call(
        builder, name, stored_type, pointer, INT32(1), _emit_mask(builder, count), stored_type(None)
    )
    return emit_widen(builder, stored, element_type)


def emit_load_splat(builder: Any, pointer: ir.Value, element_type: Any) -> ir.Value:
    return emit_widen(builder, emit_splat(builder, builder.load(pointer)), element_type)


def _get_suffix(vector_type: ir.VectorType) -> str:
    return f"v{LANES}{vector_type.element.intrinsic_name}"


def _emit_mask(builder: Any, count: ir.Value) -> ir.Value:
    return builder.icmp_signed(
        "<", WORDS(list(range(LANES))), emit_splat(builder, builder.trunc(count, INT32))
    )


def _emit_narrow(builder: Any, vector: ir.Value, element_type: Any) -> ir.Value:
    """Rounds to nearest, with ties to even."""
    if element_type == types.int8:
        rounded = builder.fptosi(emit_call(builder, f"llvm.rint.{_SUFFIX}", FLOATS, vector), WORDS)
        return builder.trunc(rounded, ir.VectorType(ir.IntType(8), LANES))
    if element_type != BFLOAT16:
        return vector
    bits = builder.bitcast(vector, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.add(builder.add(bits, WORDS(0x7FFF)), is_odd)
    rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), WORDS(0x7FC00000), rounded)
    return builder.trunc(builder.lshr(rounded, WORDS(16)), ir.VectorType(ir.IntType(16), LANES))


def _coerce(builder: Any, argument_types: Sequence[Any], *values: ir.Value) -> list[ir.Value]:
    """Broadcasts the scalars among `values`."""
    cast = builder.numba_context.cast
    return [
        value if kind == VECTOR else emit_splat(builder, cast(builder, value, kind, types.float32))
        for kind, value in zip(argument_types, values, strict=True)
    ]


def _define_operator(instruction: str, *functions: Any) -> None:
    def infer_result(left: Any, right: Any) -> Any:
        return VECTOR if VECTOR in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        builder.numba_context = context
        return getattr(builder, instruction)(
            *_coerce(builder, signature.args, *arguments), flags=["contract"]
        )

    for function in functions:
        type_callable(function)(lambda _: infer_result)
        for pair in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
            lower_builtin(function, *pair)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


@define_intrinsic(VECTOR)
def splat(builder: Any, argument_types: Any, scalar: Any) -> Vector:
    return _coerce(builder, argument_types, scalar)[0]


@define_intrinsic(VECTOR)
def load(builder: Any, argument_types: Any, pointer: Pointer, count: Any) -> Vector:
    """Loads `min(count, LANES)` elements. The other lanes are zero."""
    element_type, result = argument_types[0].dtype, cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), likely=True) as branches:
        for branch, lane_count in zip(branches, (None, count), strict=True):
            with branch:
                builder.store(emit_load(builder, pointer, element_type, lane_count), result)
    return builder.load(result)


@define_intrinsic(types.void)
def store(builder: Any, argument_types: Any, pointer: Pointer, vector: Vector, count: Any) -> None:
    """Stores `min(count, LANES)` elements."""
    stored = _emit_narrow(builder, vector, argument_types[0].dtype)
    pointer = builder.bitcast(pointer, stored.type.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), likely=True) as (full, partial):
        with full:
            builder.store(stored, pointer, align=1)
        with partial:
            name = f"llvm.masked.store.{_get_suffix(stored.type)}.p0"
            emit_call(builder, name, ir.VoidType(), stored, pointer, INT32(1), _emit_mask(builder, count))


@define_intrinsic(VECTOR)
def load_splat(builder: Any, argument_types: Any, pointer: Pointer) -> Vector:
    return emit_load_splat(builder, pointer, argument_types[0].dtype)


@define_intrinsic(VECTOR)
def round_like(builder: Any, argument_types: Any, vector: Vector, array: Any) -> Vector:
    """Rounds to bfloat16 if that is the dtype of `array`."""
    is_narrow = argument_types[1].dtype == BFLOAT16
    return emit_widen(builder, _emit_narrow(builder, vector, BFLOAT16), BFLOAT16) if is_narrow else vector


@define_intrinsic(VECTOR)
def keep_lanes(builder: Any, argument_types: Any, vector: Vector, start: Any, stop: Any, fill: Any) -> Vector:
    """Sets the lanes outside `range(start, stop)` to `fill`."""
    is_kept = builder.and_(builder.not_(_emit_mask(builder, start)), _emit_mask(builder, stop))
    return builder.select(is_kept, vector, *_coerce(builder, argument_types[3:], fill))


@define_intrinsic(VECTOR)
def select_less(
    builder: Any, argument_types: Any, left: Any, right: Any, if_less: Any, otherwise: Any
) -> Vector:
    """`if_less if left < right else otherwise`, in each lane."""
    left, right, if_less, otherwise = _coerce(builder, argument_types, left, right, if_less, otherwise)
    return builder.select(builder.fcmp_ordered("<", left, right), if_less, otherwise)


@define_intrinsic(VECTOR)
def maximum(builder: Any, argument_types: Any, left: Any, right: Any) -> Vector:
    """Returns `left` where either is NaN."""
    left, right = _coerce(builder, argument_types, left, right)
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)


@define_intrinsic(VECTOR)
def absolute(builder: Any, _: Any, vector: Vector) -> Vector:
    return emit_call(builder, f"llvm.fabs.{_SUFFIX}", FLOATS, vector)


@define_intrinsic(types.float32)
def reduce_sum(builder: Any, _: Any, vector: Vector) -> Any:
    return emit_sum(builder, vector)


@define_intrinsic(types.float32)
def reduce_max(builder: Any, _: Any, vector: Vector) -> Any:
    for distance in (LANES >> level for level in range(1, LANES.bit_length())):
        other = builder.shuffle_vector(vector, vector, WORDS([lane ^ distance for lane in range(LANES)]))
        vector = builder.select(builder.fcmp_ordered("<", vector, other), other, vector)
    return builder.extract_element(vector, INT32(0))


@define_intrinsic(VECTOR)
def exp(builder: Any, _: Any, vector: Vector) -> Vector:
    """Accurate to float32's rounding. It is 0 below -87.7, saturates at 88 and keeps a NaN."""
    for comparison, bound in ("<", FLOATS(-88.0)), (">", FLOATS(88.0)):
        vector = builder.select(builder.fcmp_ordered(comparison, vector, bound), bound, vector)
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
    shifter = FLOATS(1.5 * 2**23 + 127)
    shifted = emit_fma(builder, vector, FLOATS(math.log2(math.e)), shifter)
    exponent = builder.fsub(shifted, shifter)
    leading_log2 = 355 / 512  # Has few bits, so its product with `exponent` is exact.
    for part in leading_log2, math.log(2) - leading_log2:
        vector = emit_fma(builder, exponent, FLOATS(-part), vector)
    series = FLOATS(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = emit_fma(builder, series, vector, FLOATS(1 / math.factorial(degree)))
    return builder.fmul(
        series, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    )


@define_intrinsic(types.void)
def transpose_tile(
    builder: Any, _: Any, target: Pointer, target_stride: Any, source: Pointer, source_stride: Any
) -> None:
    """Transposes LANES by LANES 32-bit words."""

    def get_row(pointer: Pointer, stride: ir.Value, row: int) -> Pointer:
        return builder.bitcast(builder.gep(pointer, [builder.mul(stride, INT64(row))]), FLOATS.as_pointer())

    half = LANES // 2
    rows = [builder.load(get_row(source, source_stride, row), align=4) for row in range(LANES)]
    interleavings = [
        WORDS([lane + side for lane in range(first, first + half) for side in (0, LANES)])
        for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            builder.shuffle_vector(rows[row], rows[row + half], mask)
            for row in range(half)
            for mask in interleavings
        ]
    for row, vector in enumerate(rows):
        builder.store(vector, get_row(target, target_stride, row), align=4)
