"""The parts of the matmul kernel for int4 and fp4 weights. Only such weights cause them to be compiled.

A block is one vector of words, so each lane holds eight consecutive inputs. A dot product takes the same code
from every word at once, and the inputs are transposed to match. Groups are a multiple of a quad: four words.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxgen.kernels.cpu.compiler import INT32, INT64, define_intrinsic, emit_call
from jaxgen.kernels.cpu.memory import emit_prefetch
from jaxgen.kernels.cpu.microkernels import (
    DOT_TILE_SHAPES,
    create_dot_sums,
    emit_barrier,
    emit_index,
    store_dot_sums,
    switch_on_shape,
)
from jaxgen.kernels.cpu.simd import (
    FLOATS,
    LANES,
    VECTOR,
    WORDS,
    Pointer,
    Vector,
    emit_decode_minifloat,
    emit_fma,
    emit_load,
    emit_splat,
    emit_widen,
)
from jaxgen.kernels.quantised import CODES_PER_WORD, INT4_OFFSET

INT4, FP4 = types.uint32, types.int32
_QUAD_WORDS = 4
GROUP_MULTIPLE = _QUAD_WORDS * CODES_PER_WORD
BLOCK_INPUTS = LANES * CODES_PER_WORD
_LAST_CODE = CODES_PER_WORD - 1


def count_row_floats(input_count: int) -> int:
    """Returns the size of a row from `transpose_inputs`: blocks, a term for each word, one for each group."""
    return -(-input_count // BLOCK_INPUTS) * (BLOCK_INPUTS + LANES + LANES // _QUAD_WORDS)


@define_intrinsic(types.void)
def transpose_inputs(
    builder: Any, argument_types: Any, row: Pointer, weight: Any, word_count: Any, group_count: Any
) -> None:
    """Rearranges a token's zero-padded inputs, in place, for `emit_packed_dot_tile`.

    An int4 code is converted where it lies in its word, which saves a shift. Its input is divided to match.
    The terms are what the codes' offset, and a zero point of 1, add to a word's and a group's dot product.
    For a `weight` of more bits, this compiles to nothing.
    """
    if argument_types[1].dtype not in (INT4, FP4):
        return
    block_count = _emit_block_count(builder, word_count)
    with cgutils.for_range(builder, block_count) as loop:
        block = emit_index(builder, row, None, (loop.index, BLOCK_INPUTS))
        block_type = ir.VectorType(ir.FloatType(), BLOCK_INPUTS)
        values = builder.load(builder.bitcast(block, block_type.as_pointer()), align=4)
        total = FLOATS(None)
        for code in range(CODES_PER_WORD):
            vector = builder.shuffle_vector(
                values, values, WORDS(list(range(code, BLOCK_INPUTS, CODES_PER_WORD)))
            )
            total = builder.fadd(total, vector)
            if argument_types[1].dtype == INT4 and code < _LAST_CODE:
                vector = builder.fmul(vector, FLOATS(16.0**-code))
            builder.store(vector, emit_index(builder, block, FLOATS, (code, LANES)), align=4)
        target = emit_index(builder, row, FLOATS, (block_count, BLOCK_INPUTS), (loop.index, LANES))
        builder.store(builder.fmul(total, FLOATS(-INT4_OFFSET)), target, align=4)

    words_per_group = builder.sdiv(word_count, group_count)
    with cgutils.for_range(builder, group_count) as groups:
        terms = emit_index(builder, row, None, (block_count, BLOCK_INPUTS), (groups.index, words_per_group))
        group_term = cgutils.alloca_once_value(builder, FLOATS.element(0))
        with cgutils.for_range(builder, words_per_group) as loop:
            term = builder.load(builder.gep(terms, [loop.index]))
            builder.store(builder.fadd(builder.load(group_term), term), group_term)
        target = emit_index(builder, row, None, (block_count, BLOCK_INPUTS + LANES), (groups.index, 1))
        builder.store(builder.fmul(builder.load(group_term), FLOATS.element(1 / INT4_OFFSET)), target)


def emit_packed_dot_tile(
    builder: Any,
    argument_types: Any,
    shape: Any,
    weights: Any,
    scales: Any,
    inputs: Any,
    result: Any,
    prefetch: Any,
    zero_points: Pointer,
) -> None:
    """As `emit_dot_tile`, where a column is a word. `zero_points` apply only if they are int8."""
    word_type, scale_type = argument_types[1][0].dtype, argument_types[2][0].dtype
    has_zero_points = argument_types[-1].dtype == types.int8
    weights, scales, inputs, result, prefetch = (
        cgutils.unpack_tuple(builder, part) for part in (weights, scales, inputs, result, prefetch)
    )
    block_count = _emit_block_count(builder, weights[1])
    # Dividing by the group's size is a multiplication by its reciprocal, in 32.32 fixed point.
    quads_per_group = builder.sdiv(weights[1], builder.mul(scales[1], INT64(_QUAD_WORDS)))
    reciprocal = builder.add(builder.udiv(INT64(2**32 - 1), quads_per_group), INT64(1))

    def accumulate(totals: list[list[Pointer]], block: ir.Value, count: ir.Value | None) -> None:
        word, tokens = builder.mul(block, INT64(LANES)), range(len(totals[0]))
        address = builder.add(prefetch[0], builder.mul(word, prefetch[1]))
        for offset in range(0, len(totals) * LANES * 4, 64):
            emit_prefetch(builder, builder.add(address, INT64(offset)))
        first_quad = builder.lshr(word, INT64(2))
        quads = (builder.add(first_quad, INT64(quad)) for quad in range(LANES // _QUAD_WORDS))
        groups = [builder.lshr(builder.mul(quad, reciprocal), INT64(32)) for quad in quads]
        if count is not None:
            last_group = builder.sub(scales[1], INT64(1))
            groups = [emit_call(builder, "llvm.umin.i64", INT64, group, last_group) for group in groups]

        def load_inputs(token: int, *terms: tuple[Any, Any]) -> ir.Value:
            return builder.load(emit_index(builder, inputs[0], FLOATS, (token, inputs[1]), *terms), align=4)

        def load_offset_terms(token: int) -> ir.Value:
            return (
                load_inputs(token, (block_count, BLOCK_INPUTS), (word, 1))
                if word_type == INT4
                else FLOATS(-0.0)
            )

        # Interleaved rows hide the latency of a multiply-add, as far as their sums fit the registers.
        for rows in itertools.batched(range(len(totals)), 4 if len(tokens) == 1 else 2):
            emit_barrier(builder)
            pointers = {
                row: emit_index(builder, weights[0], None, (row, weights[1]), (word, 1)) for row in rows
            }
            words = {row: emit_load(builder, pointers[row], word_type, count) for row in rows}
            sums = {(row, token): load_offset_terms(token) for row in rows for token in tokens}
            for code in range(CODES_PER_WORD):
                vectors = [load_inputs(token, (block, BLOCK_INPUTS), (code, LANES)) for token in tokens]
                for row in rows:
                    values = _emit_extract_code(builder, words[row], word_type, code)
                    for token in tokens:
                        sums[row, token] = emit_fma(builder, values, vectors[token], sums[row, token])
            for row in rows:
                row_scales = emit_index(builder, scales[0], None, (row, scales[1]))
                scale = _emit_load_quads(builder, row_scales, scale_type, groups)
                for token, total in enumerate(totals[row]):
                    builder.store(emit_fma(builder, sums[row, token], scale, builder.load(total)), total)

    def add_zero_point_terms(totals: list[list[Pointer]], vector: ir.Value, count: ir.Value | None) -> None:
        def load(pointer: Pointer, element_type: Any, *terms: tuple[Any, Any]) -> ir.Value:
            return emit_load(
                builder, emit_index(builder, pointer, None, (vector, LANES), *terms), element_type, count
            )

        for row, row_totals in enumerate(totals):
            factors = builder.fmul(
                load(zero_points, types.int8, (row, scales[1])), load(scales[0], scale_type, (row, scales[1]))
            )
            for token, total in enumerate(row_totals):
                terms = load(
                    inputs[0], types.float32, (token, inputs[1]), (block_count, BLOCK_INPUTS + LANES)
                )
                builder.store(emit_fma(builder, factors, terms, builder.load(total)), total)

    for row_count, token_count in switch_on_shape(builder, shape, DOT_TILE_SHAPES):
        totals = create_dot_sums(builder, row_count, token_count)
        _emit_vector_loop(builder, weights[1], functools.partial(accumulate, totals))
        if has_zero_points:
            _emit_vector_loop(builder, scales[1], functools.partial(add_zero_point_terms, totals))
        store_dot_sums(builder, totals, result)


def _emit_vector_loop(
    builder: Any, size: ir.Value, emit_body: Callable[[ir.Value, ir.Value | None], None]
) -> None:
    """`emit_body` takes a vector's index and, for a last partial one, its lane count."""
    whole_count, tail_count = builder.sdiv(size, INT64(LANES)), builder.srem(size, INT64(LANES))
    with cgutils.for_range(builder, whole_count) as loop:
        emit_body(loop.index, None)
    with builder.if_then(builder.icmp_signed(">", tail_count, INT64(0))):
        emit_body(whole_count, tail_count)


@define_intrinsic(VECTOR)
def load_codes(builder: Any, argument_types: Any, words: Pointer) -> Vector:
    """Decodes `LANES` consecutive weights, before their zero point and scale."""
    stored_type = ir.VectorType(INT32, LANES // CODES_PER_WORD)
    stored = builder.load(builder.bitcast(words, stored_type.as_pointer()), align=4)
    spread = builder.shuffle_vector(stored, stored, WORDS([lane // CODES_PER_WORD for lane in range(LANES)]))
    shifts = [4 * (lane % CODES_PER_WORD) for lane in range(LANES)]
    if argument_types[0].dtype == FP4:
        return _emit_decode_fp4(builder, builder.shl(spread, WORDS([28 - shift for shift in shifts])))
    codes = builder.and_(builder.lshr(spread, WORDS(shifts)), WORDS(15))
    return builder.sitofp(builder.sub(codes, WORDS(INT4_OFFSET)), FLOATS)


def _emit_block_count(builder: Any, word_count: ir.Value) -> ir.Value:
    return builder.sdiv(builder.add(word_count, INT64(LANES - 1)), INT64(LANES))


def _emit_extract_code(builder: Any, words: ir.Value, word_type: Any, code: int) -> ir.Value:
    if word_type == FP4:
        return _emit_decode_fp4(builder, builder.shl(words, WORDS(28 - 4 * code)))
    if code == _LAST_CODE:  # In place it would be the sign.
        return builder.sitofp(builder.lshr(words, WORDS(28)), FLOATS)
    return builder.sitofp(builder.and_(words, WORDS(15 << 4 * code)), FLOATS)


def _emit_decode_fp4(builder: Any, top_bits: ir.Value) -> ir.Value:
    return emit_decode_minifloat(builder, top_bits, exponent_bits=2, mantissa_bits=1)


def _emit_load_quads(builder: Any, pointer: Pointer, element_type: Any, indices: list[ir.Value]) -> ir.Value:
    """Returns a vector whose lanes, four at a time, are the elements at `indices`."""
    vector = None
    for quad, index in enumerate(indices):
        splat = emit_splat(builder, builder.load(builder.gep(pointer, [index])))
        lanes = [lane + LANES * (lane // _QUAD_WORDS == quad) for lane in range(LANES)]
        vector = splat if vector is None else builder.shuffle_vector(vector, splat, WORDS(lanes))
    return emit_widen(builder, vector, element_type)
