"""`matmul` on the quantised weights of published checkpoints conforms to a float64 NumPy computation."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxgen.kernels.cpu import matmul
from jaxgen.kernels.cpu.matmul import NumbaMatmul
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.operands import Normalisation, Projection
from jaxgen.kernels.quantised import Quantised
from tests.kernels.guard_pages import guard_buffers, on_each_side
from tests.kernels.weights import BFLOAT16, draw_weight

BACKENDS = {"xla": XlaMatmul(), "numba": NumbaMatmul()}
DTYPES = ("int4", "float4_e2m1fn", "float8_e4m3fn")
# Tokens, inputs, outputs and the group size. They cross each block, tile and panel boundary.
CASES = {
    "one token": (1, 512, 97, 128),
    "one short block": (2, 32, 5, 32),
    "groups that straddle blocks": (5, 1056, 50, 96),
    "the most tokens of a dot product": (12, 160, 49, 160),
    "groups that straddle panels": (21, 2112, 53, 192),
}


def check_gated_matmul(backend, token_count, up, gate):
    """`up` and `gate` are each an operand and its exact values."""
    input_count = up[1].shape[1]
    # Inputs of 1 or 3 in size are exact in bfloat16, and so is the norm. Their mean is not 0.
    inputs = np.random.default_rng(1).choice(np.float32([-1, 1, 1]), (token_count, input_count))
    norm = Normalisation(np.resize([1, 3, 1], input_count).astype(BFLOAT16), None, 0.0)
    actual = jax.jit(BACKENDS[backend], static_argnames="activation")(
        inputs,
        Projection(up[0]),
        np.ones(token_count, bool),
        norm=norm,
        gate=Projection(gate[0]),
        activation="relu",
    )
    normalised = inputs * np.float64(norm.weight)
    expected = np.maximum(normalised @ gate[1].T, 0) * (normalised @ up[1].T)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_quantised_matmul_conforms(backend, dtype):
    generator = np.random.default_rng(0)
    for token_count, input_count, output_count, group_size in CASES.values():
        up, gate = (
            draw_weight(generator, dtype, output_count, input_count, group_size=group_size) for _ in "ug"
        )
        check_gated_matmul(backend, token_count, up, gate)


@on_each_side
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantised_matmul_accesses_nothing_outside_its_buffers(monkeypatch, dtype, at_end):
    guard_buffers(monkeypatch, matmul, at_end)
    test_quantised_matmul_conforms("numba", dtype)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_fp8_value_is_decoded_exactly(backend):
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    values = values[np.isfinite(values), None]
    projection = Projection(Quantised(values, np.ones(values.shape, BFLOAT16)))
    actual = BACKENDS[backend](jnp.ones((1, 1)), projection, np.ones(1, bool))
    np.testing.assert_array_equal(actual[0], np.float32(values[:, 0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_gate_and_projection_may_have_different_input_orders(backend):
    generator = np.random.default_rng(0)

    def draw_reordered_weight():
        (weight, exact), order = draw_weight(generator, "int4", 20, 96), generator.permutation(96)
        original = np.empty_like(exact)
        original[:, order] = exact
        return weight.replace(input_order=order), original

    up = draw_reordered_weight()
    np.testing.assert_allclose(np.float64(up[0][...]), up[1], rtol=2**-8)
    check_gated_matmul(backend, 3, up, draw_reordered_weight())


@pytest.mark.parametrize(
    ("dtype", "group_size", "expected_reason"),
    [("int4", 16, "multiple of 32, not 16"), ("int8", 32, "no zero points")],
)
def test_numba_matmul_leaves_unsupported_weights_to_xla(dtype, group_size, expected_reason):
    generator = np.random.default_rng(0)
    up = draw_weight(generator, dtype, 20, 96, group_size=group_size, has_zero_points=True)
    assert expected_reason in matmul.find_unsupported_weight(up[0])
    check_gated_matmul("numba", 3, up, draw_weight(generator, "int4", 20, 96))
