"""A pytest plugin that gives the CPU kernels their AVX-512 tiles and bfloat16 operands on any CPU.

LLVM splits the wide vectors, and `vdpbf16ps` becomes two multiply-adds.
"""

from jaxgen.kernels.cpu import compiler

compiler.HAS_AVX512 = compiler.HAS_BF16_DOT = True

from jaxgen.kernels.cpu import microkernels  # noqa: E402
from jaxgen.kernels.cpu.simd import FLOATS, WORDS, emit_fma  # noqa: E402


def emit_emulated_dot(builder, name, result_type, total, left, right):
    assert "dpbf16ps" in name
    for extract_half in (
        lambda words: builder.shl(words, WORDS(16)),
        lambda words: builder.and_(words, WORDS(-(2**16))),
    ):
        total = emit_fma(
            builder, *(builder.bitcast(extract_half(words), FLOATS) for words in (left, right)), total
        )
    return total


microkernels.emit_call = emit_emulated_dot
