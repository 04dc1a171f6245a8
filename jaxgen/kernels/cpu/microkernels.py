"""The register tiles of the matmuls. Python loops here unroll them into LLVM IR."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxgen.kernels.cpu.compiler import HAS_AVX512, INT32, INT64, define_intrinsic, emit_call
from jaxgen.kernels.cpu.memory import emit_prefetch
from jaxgen.kernels.cpu.simd import (
    BFLOAT16,
    FLOATS,
    LANES,
    PAIRS,
    WORDS,
    Pointer,
    emit_fma,
    emit_load,
    emit_load_splat,
    emit_pair_dot,
    emit_splat,
    emit_sum,
)

DOT_TILE_ROWS, DOT_TILE_TOKENS = 4, 3
DOT_TILE_SHAPES = [(1, 1), *((DOT_TILE_ROWS, count + 1) for count in range(DOT_TILE_TOKENS))]


def build_outer_product_kernel(
    get_shapes: Callable[[Any], Sequence[tuple[int, int]]], prefetch_lines: int
) -> Any:
    """Returns `multiply_tile` for the shapes, rows by vectors, that `get_shapes` lists for a dtype."""

    @define_intrinsic(types.void)
    def multiply_tile(
        builder: Any,
        argument_types: Any,
        shape: Any,
        left: Any,
        right: Any,
        result: Any,
        depth: Any,
        accumulate: Any,
        prefetch: Any,
    ) -> None:
        """Computes `left @ right` into `result`, or adds it there if `accumulate`.

        `left` and `result` are a pointer and a row stride. `right` is a pointer, a stride along the depth
        and a stride between vectors. `depth` counts 32-bit words of `right`: a word packs as many
        consecutive rows as fit. `prefetch` is an address, and the bytes that it advances in each step.
        If `right` is `PAIRS`, both operands are rows of `fixed_point`, whose scales are at index `depth`.
        """
        left_type, right_type = argument_types[1][0].dtype, argument_types[2][0].dtype
        left, right, result, prefetch = (
            cgutils.unpack_tuple(builder, part) for part in (left, right, result, prefetch)
        )
        emit_step = _emit_pair_step if left_type == BFLOAT16 or right_type == PAIRS else _emit_float32_step

        def index_rows(count: int, word: ir.Value) -> list[Pointer]:
            column = word, 32 // right_type.bitwidth
            return [emit_index(builder, left[0], None, (row, left[1]), column) for row in range(count)]

        def index_vectors(count: int, word: ir.Value) -> list[Pointer]:
            row = word, right[1]
            return [emit_index(builder, right[0], WORDS, row, (vector, right[2])) for vector in range(count)]

        for row_count, vector_count in switch_on_shape(builder, shape, get_shapes(right_type)):
            tile = list(itertools.product(range(row_count), range(vector_count)))
            targets = [
                emit_index(builder, result[0], FLOATS, (row, result[1]), (vector, LANES))
                for row, vector in tile
            ]
            sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in tile]
            with cgutils.for_range(builder, depth) as loop:
                address = builder.add(prefetch[0], builder.mul(prefetch[1], loop.index))
                for line in range(prefetch_lines):
                    emit_prefetch(builder, builder.add(address, INT64(64 * line)))
                rows, words = index_rows(row_count, loop.index), index_vectors(vector_count, loop.index)
                emit_step(builder, rows, words, right_type, sums)
            if right_type == PAIRS:
                _emit_apply_scales(
                    builder, index_rows(row_count, depth), index_vectors(vector_count, depth), sums
                )
            with builder.if_then(accumulate):
                for total, target in zip(sums, targets, strict=True):
                    builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
            for total, target in zip(sums, targets, strict=True):
                builder.store(builder.load(total), target, align=4)

    return multiply_tile


def emit_barrier(builder: Any) -> None:
    """Keeps loads in program order. LLVM would hoist or reuse them, and spill the sums to make room."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _emit_pair_step(
    builder: Any, rows: list[Pointer], words: list[Pointer], element_type: Any, sums: list[Pointer]
) -> None:
    """Multiplies and adds two 16-bit pairs in each lane. For `PAIRS`, the bits of `sums` are int32."""
    vectors = [builder.load(pointer, align=4) for pointer in words]
    for index, row in enumerate(rows):
        emit_barrier(builder)
        pair = emit_splat(builder, builder.load(builder.bitcast(row, INT32.as_pointer()), align=2))
        for vector, total in zip(vectors, sums[index * len(vectors) :], strict=False):
            addend = builder.load(total)
            if element_type == PAIRS:
                added = builder.bitcast(emit_pair_dot(builder, vector, pair, addend), FLOATS)
            else:
                added = emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, vector, pair)
            builder.store(added, total)


def _emit_apply_scales(builder: Any, rows: list[Pointer], words: list[Pointer], sums: list[Pointer]) -> None:
    for (row, word), total in zip(itertools.product(rows, words), sums, strict=True):
        values = builder.sitofp(builder.bitcast(builder.load(total), WORDS), FLOATS)
        values = builder.fmul(values, builder.bitcast(builder.load(word, align=4), FLOATS))
        builder.store(builder.fmul(values, emit_splat(builder, builder.load(row))), total)


def _emit_float32_step(
    builder: Any, rows: list[Pointer], words: list[Pointer], element_type: Any, sums: list[Pointer]
) -> None:
    bits = element_type.bitwidth
    for part in range(32 // bits):
        if part:
            emit_barrier(builder)
        vectors = []
        for pointer in words:
            top = builder.shl(builder.load(pointer, align=4), WORDS(32 - bits * (part + 1)))
            if element_type == types.int8:
                vectors.append(builder.sitofp(builder.ashr(top, WORDS(24)), FLOATS))
            else:
                vectors.append(builder.bitcast(builder.and_(top, WORDS(-1 << 32 - bits)), FLOATS))
        for index, row in enumerate(rows):
            if HAS_AVX512:  # With 16 registers, this order is no better than LLVM's.
                emit_barrier(builder)
            scalar = emit_splat(builder, builder.load(builder.gep(row, [INT64(part)])))
            for vector, total in zip(vectors, sums[index * len(vectors) :], strict=False):
                builder.store(emit_fma(builder, scalar, vector, builder.load(total)), total)


def emit_dot_tile(
    builder: Any,
    argument_types: Any,
    shape: Any,
    weights: Any,
    scales: Any,
    inputs: Any,
    result: Any,
    prefetch: Any,
) -> None:
    """Computes `result[token, row] = inputs[token] @ weights[row]`, for a tile of rows by tokens.

    It vectorises along the depth, so it wastes no lanes on few tokens. Each operand is a pointer and a
    row stride, which for `weights` is the depth. `scales` apply to 8-bit weights only. `prefetch` is an
    address, and the bytes that it advances for each column.
    """
    weight_type, scale_type = argument_types[1][0].dtype, argument_types[2][0].dtype
    is_quantised = weight_type.bitwidth == 8
    weights, scales, inputs, result, prefetch = (
        cgutils.unpack_tuple(builder, part) for part in (weights, scales, inputs, result, prefetch)
    )
    group_count = scales[1] if is_quantised else INT64(1)
    group_size = builder.sdiv(weights[1], group_count)
    vector_count, tail_count = builder.sdiv(group_size, INT64(LANES)), builder.srem(group_size, INT64(LANES))

    def accumulate(
        sums: list[list[Pointer]], group: ir.Value, vector: ir.Value, count: ir.Value | None
    ) -> None:
        column = builder.add(builder.mul(group, group_size), builder.mul(vector, INT64(LANES)))
        column_bytes = len(sums) * weight_type.bitwidth // 8
        address = builder.add(prefetch[0], builder.mul(column, prefetch[1]))
        for offset in range(0, column_bytes * LANES, 64):
            emit_prefetch(builder, builder.add(address, INT64(offset)))
        vectors = [
            emit_load(
                builder,
                emit_index(builder, inputs[0], None, (token, inputs[1]), (column, 1)),
                types.float32,
                count,
            )
            for token in range(len(sums[0]))
        ]
        for row, row_sums in enumerate(sums):
            weight = emit_load(
                builder,
                emit_index(builder, weights[0], None, (row, weights[1]), (column, 1)),
                weight_type,
                count,
            )
            if is_quantised:
                pointer = emit_index(builder, scales[0], None, (row, scales[1]), (group, 1))
                weight = builder.fmul(weight, emit_load_splat(builder, pointer, scale_type))
            for values, total in zip(vectors, row_sums, strict=True):
                builder.store(emit_fma(builder, weight, values, builder.load(total)), total)

    for row_count, token_count in switch_on_shape(builder, shape, DOT_TILE_SHAPES):
        sums = create_dot_sums(builder, row_count, token_count)
        with cgutils.for_range(builder, group_count) as groups:
            with cgutils.for_range(builder, vector_count) as loop:
                accumulate(sums, groups.index, loop.index, None)
            with builder.if_then(builder.icmp_signed(">", tail_count, INT64(0))):
                accumulate(sums, groups.index, vector_count, tail_count)
        store_dot_sums(builder, sums, result)


def create_dot_sums(builder: Any, row_count: int, token_count: int) -> list[list[Pointer]]:
    return [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(token_count)]
        for _ in range(row_count)
    ]


def store_dot_sums(builder: Any, sums: list[list[Pointer]], result: Sequence[ir.Value]) -> None:
    for row, row_sums in enumerate(sums):
        for token, total in enumerate(row_sums):
            target = emit_index(builder, result[0], None, (token, result[1]), (row, 1))
            builder.store(emit_sum(builder, builder.load(total)), target)


def switch_on_shape(
    builder: Any, shape: ir.Value, shapes: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yields each of `shapes` inside a branch that runs if `shape` equals it."""
    actual = cgutils.unpack_tuple(builder, shape)
    for candidate in shapes:
        matches = [
            builder.icmp_signed("==", size, INT64(expected))
            for size, expected in zip(actual, candidate, strict=True)
        ]
        with builder.if_then(builder.and_(*matches)):
            yield candidate


def emit_index(builder: Any, pointer: Pointer, view_type: ir.Type | None, *terms: tuple[Any, Any]) -> Pointer:
    """Advances `pointer` by the product of each pair in `terms`, and optionally reinterprets it."""
    for term in terms:
        pointer = builder.gep(pointer, [builder.mul(*(INT64(x) if isinstance(x, int) else x for x in term))])
    return builder.bitcast(pointer, view_type.as_pointer()) if view_type else pointer
