"""The parts of the matmul kernel for int8 weights in fixed point, where they stay integers."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from jaxgen.kernels.cpu.compiler import INT32, INT64, define_intrinsic, emit_call, jit
from jaxgen.kernels.cpu.fixed_point import VECTOR_VALUES, compute_scale, emit_round
from jaxgen.kernels.cpu.memory import emit_prefetch
from jaxgen.kernels.cpu.microkernels import (
    DOT_TILE_SHAPES,
    create_dot_sums,
    emit_index,
    store_dot_sums,
    switch_on_shape,
)
from jaxgen.kernels.cpu.simd import (
    FLOATS,
    LANES,
    SHORTS,
    WORDS,
    Pointer,
    emit_fma,
    emit_load_splat,
    emit_pair_dot,
    emit_splat,
)

GROUP_MULTIPLE = VECTOR_VALUES // 2
_INT8_LIMIT = 2**7
_LANE_INDICES = ir.VectorType(INT32, VECTOR_VALUES)


@jit
def convert_int8(
    target: Pointer, values: Pointer, scales: Pointer, group_size: int, first_stop: int, size: int
) -> None:
    """Writes a fixed-point row. The first group ends at `first_stop`, and the last at `size`.

    The groups' scales bound the row's norm, which spares a pass over its values.
    """
    squared_norm, column, stop, group = float32(0), 0, first_stop, 0
    while column < size:
        stop, group_scale = min(stop, size), _load_scalar(scales + group)
        squared_norm += group_scale * group_scale * float32(stop - column)
        column, stop, group = stop, stop + group_size, group + 1
    scale = compute_scale(squared_norm * float32(_INT8_LIMIT**2))
    factor, column, stop, group = float32(_INT8_LIMIT) / scale, 0, first_stop, 0
    while column < size:
        stop, multiplier = min(stop, size), _load_scalar(scales + group) * factor
        _rescale_int8(target + (column >> 1), values + column, stop - column, multiplier)
        column, stop, group = stop, stop + group_size, group + 1
    target[size >> 1] = scale


@define_intrinsic(types.float32)
def _load_scalar(builder: Any, argument_types: Any, pointer: Pointer) -> Any:
    return builder.extract_element(emit_load_splat(builder, pointer, argument_types[0].dtype), INT32(0))


@define_intrinsic(types.void)
def _rescale_int8(builder: Any, _: Any, target: Pointer, values: Pointer, size: Any, multiplier: Any) -> None:
    """Writes `values * multiplier / _INT8_LIMIT` as int16, padded with zeros to a whole vector."""
    halves = builder.bitcast(emit_round(builder, emit_splat(builder, multiplier), FLOATS(1.0)), SHORTS)
    multipliers = builder.shuffle_vector(halves, halves, _LANE_INDICES(None))
    for vector, count in _iterate_vectors(builder, size):
        shifted = builder.shl(_emit_load_int8(builder, values, vector, count), SHORTS(8))
        products = emit_call(builder, "llvm.x86.avx2.pmul.hr.sw", SHORTS, shifted, multipliers)
        builder.store(products, emit_index(builder, target, SHORTS, (vector, LANES)), align=4)


def _iterate_vectors(builder: Any, size: ir.Value) -> Iterator[tuple[ir.Value, int]]:
    """Yields an index and a value count inside a loop over whole vectors, and then for any half vector."""
    whole_count = builder.udiv(size, INT64(VECTOR_VALUES))
    with cgutils.for_range(builder, whole_count) as loop:
        yield loop.index, VECTOR_VALUES
    with builder.if_then(cgutils.is_not_null(builder, builder.urem(size, INT64(VECTOR_VALUES)))):
        yield whole_count, GROUP_MULTIPLE


def _emit_load_int8(builder: Any, values: Pointer, vector: ir.Value, count: int) -> ir.Value:
    stored_type = ir.VectorType(ir.IntType(8), count)
    stored = builder.load(emit_index(builder, values, stored_type, (vector, VECTOR_VALUES)), align=1)
    lanes = _LANE_INDICES(list(range(VECTOR_VALUES)))
    return builder.sext(builder.shuffle_vector(stored, stored_type(None), lanes), SHORTS)


def emit_int8_dot_tile(
    builder: Any,
    argument_types: Any,
    shape: Any,
    weights: Any,
    scales: Any,
    inputs: Any,
    result: Any,
    prefetch: Any,
) -> None:
    """As `emit_dot_tile`, where each token's inputs are one fixed-point row."""
    scale_type = argument_types[2][0].dtype
    weights, scales, inputs, result, prefetch = (
        cgutils.unpack_tuple(builder, part) for part in (weights, scales, inputs, result, prefetch)
    )
    group_size = builder.sdiv(weights[1], scales[1])

    def load_inputs(token: int, column: ir.Value, value_type: ir.Type) -> ir.Value:
        row = emit_index(builder, inputs[0], SHORTS.element, (token, inputs[1]))
        return builder.load(emit_index(builder, row, value_type, (column, 1)), align=4)

    def add_group(totals: list[list[Pointer]], group: ir.Value) -> None:
        start, tokens = builder.mul(group, group_size), range(len(totals[0]))
        sums = [[cgutils.alloca_once_value(builder, WORDS(None)) for _ in tokens] for _ in totals]
        for vector, count in _iterate_vectors(builder, group_size):
            column = builder.add(start, builder.mul(vector, INT64(VECTOR_VALUES)))
            emit_prefetch(builder, builder.add(prefetch[0], builder.mul(column, prefetch[1])))
            vectors = [load_inputs(token, column, SHORTS) for token in tokens]
            for row, row_sums in enumerate(sums):
                values = emit_index(builder, weights[0], None, (row, weights[1]), (start, 1))
                weight = _emit_load_int8(builder, values, vector, count)
                for pairs, total in zip(vectors, row_sums, strict=True):
                    builder.store(emit_pair_dot(builder, weight, pairs, builder.load(total)), total)
        for row, row_totals in enumerate(totals):
            pointer = emit_index(builder, scales[0], None, (row, scales[1]), (group, 1))
            scale = emit_load_splat(builder, pointer, scale_type)
            for group_sum, total in zip(sums[row], row_totals, strict=True):
                values = builder.sitofp(builder.load(group_sum), FLOATS)
                builder.store(emit_fma(builder, values, scale, builder.load(total)), total)

    for row_count, token_count in switch_on_shape(builder, shape, DOT_TILE_SHAPES):
        totals = create_dot_sums(builder, row_count, token_count)
        with cgutils.for_range(builder, scales[1]) as groups:
            add_group(totals, groups.index)
        for row_totals in totals:
            for token, total in enumerate(row_totals):
                scale = emit_splat(builder, load_inputs(token, weights[1], FLOATS.element))
                builder.store(builder.fmul(builder.load(total), scale), total)
        store_dot_sums(builder, totals, result)
