"""The limits of the TPU attention kernel, against the `pallas_call` that JAX's source builds."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk

from jaxgen.kernels.interface import AttentionMetadata
from jaxgen.kernels.operands import Heads, Scoring
from jaxgen.kernels.tpu.limits import get_tpu_info
from jaxgen.kernels.tpu.paged_attention import choose_tpu_attention
from tests.support import create_spec

SPEC = dataclasses.replace(create_spec(8), heads=16, kv_heads=8, head_dim=256, cache_dtype=jnp.bfloat16)


def trace_kernel_calls(backend, spec, row_count, table_width):
    """Returns the `pallas_call` equations of one decode step."""

    def attend(projected, pages, positions, table):
        metadata = AttentionMetadata(positions, positions + 1, jnp.arange(row_count), table, True)
        return backend(Heads(projected), pages, backend.plan(metadata), Scoring(1.0), None)

    def find_calls(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                yield equation
            elif equation.primitive.name == "jit":
                yield from find_calls(equation.params["jaxpr"])

    part_count = spec.heads // spec.kv_heads + 2
    arguments = (
        jax.ShapeDtypeStruct((row_count, spec.kv_heads, part_count, spec.head_dim), jnp.float32),
        backend.get_pool_shapes(spec, 100),
        jax.ShapeDtypeStruct((row_count,), jnp.int32),
        jax.ShapeDtypeStruct((row_count, table_width), jnp.int32),
    )
    return list(find_calls(jax.make_jaxpr(attend)(*arguments)))


def list_buffers(call, memory_space):
    return [var.aval for var in call.params["jaxpr"].invars if str(var.aval.memory_space) == memory_space]


def count_bytes(buffers):
    return sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers)


@pytest.mark.parametrize("version", ["v4", "v5e", "7x"])
def test_kernel_buffers_fit_and_match_those_of_the_check_at_load(version):
    tpu, (backend, _) = get_tpu_info(version), choose_tpu_attention([SPEC], 1, version)
    (small_call,) = trace_kernel_calls(backend, SPEC, row_count=8, table_width=7)
    large_calls = trace_kernel_calls(backend, SPEC, row_count=2048, table_width=129)
    for call in large_calls:
        limit = call.params["compiler_params"].vmem_limit_bytes
        assert 0 < count_bytes(list_buffers(call, "vmem")) < limit < tpu.vmem_capacity_bytes
        assert 0 < count_bytes(list_buffers(call, "smem")) < tpu.smem_capacity_bytes
        assert list_buffers(call, "vmem") == list_buffers(small_call, "vmem")
        assert call.params["jaxpr"].invars[5].aval == small_call.params["jaxpr"].invars[5].aval  # Queries.


@pytest.mark.parametrize("kv_heads", range(1, 34))
def test_head_count_limit_matches_jax(kv_heads):
    spec = dataclasses.replace(SPEC, heads=4 * kv_heads, kv_heads=2 * kv_heads, head_dim=128)
    _, reason = choose_tpu_attention([spec], 2, "v6e")
    if reason:
        assert reason.endswith(f"key-value heads on a device, not {kv_heads}")
        with pytest.raises(ValueError, match="fully tiled"):
            get_min_heads_per_blk(2 * kv_heads, 2 * kv_heads, jnp.bfloat16, jnp.bfloat16)
    else:
        assert get_min_heads_per_blk(2 * kv_heads, 2 * kv_heads, jnp.bfloat16, jnp.bfloat16)


@pytest.mark.parametrize(
    ("version", "changes", "expected"),
    [
        ("v3", {}, "TPU v4 or later, not v3"),
        ("v5e", {"int8_cache": True}, "bfloat16 cache, not int8"),
        ("v5e", {"source_length": 9}, "no cross-attention"),
        ("v5e", {"has_relative_bias": True}, "no relative position bias"),
        ("v5e", {"heads": None}, "`heads`"),
        ("v5e", {"context_length": 10_000_000}, "scalar memory"),
        ("v4", {"heads": 128, "head_dim": 512}, "VMEM for 128 heads of 512"),
    ],
)
def test_unsupported_draft_model_falls_back_with_reason(version, changes, expected):
    backend, reason = choose_tpu_attention([SPEC, dataclasses.replace(SPEC, **changes)], 1, version)
    assert backend.name == "XLA" and expected in reason
