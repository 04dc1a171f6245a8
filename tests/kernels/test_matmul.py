"""Every `matmul` back end conforms to a float64 NumPy computation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxgen.checkpoints.quantised import quantise_weight
from jaxgen.kernels.cpu import matmul
from jaxgen.kernels.cpu.matmul import NumbaMatmul
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.operands import Normalisation, Projection
from tests.kernels.guard_pages import guard_buffers, on_each_side

BACKENDS = {"xla": XlaMatmul(), "xla, narrow": XlaMatmul(has_narrow_outputs=True), "numba": NumbaMatmul()}
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
# Tokens, inputs, outputs, and what is fused. The sizes cross each tile, panel and task boundary.
CASES = {
    "one token": (1, 576, 96, {"norm": "rms"}),
    "few tokens, odd sizes": (7, 101, 55, {"bias": True, "residual": True}),
    "narrower than a vector": (12, 3, 2, {"norm": "layer", "activation": "relu"}),
    "gated": (40, 72, 50, {"norm": "rms", "gate": True, "bias": True, "activation": "silu"}),
    "deeper than a panel": (21, 2120, 49, {"activation": "gelu", "residual": True}),
    "few tokens, groups of half vectors": (6, 1216, 50, {"gate": True, "activation": "silu"}),
    "groups that straddle panels": (50, 1216, 50, {"norm": "rms"}),
    "a prefill chunk": (512, 99, 130, {"norm": "layer", "gate": True, "activation": "gelu_tanh"}),
}


def draw_case(case, dtype):
    """Returns the arguments of a back end. Every fifth token is padding, and holds NaN."""
    token_count, input_count, output_count, fused = CASES[case]
    generator, float_dtype = np.random.default_rng(0), "bfloat16" if dtype == "int8" else dtype

    def draw(*shape, scale=1.0, dtype=float_dtype):
        return jnp.asarray((scale * generator.standard_normal(shape)).astype(dtype))

    def draw_projection():
        weight = draw(output_count, input_count, scale=2 * input_count**-0.5)
        weight = quantise_weight(weight, math.gcd(input_count, 8)) if dtype == "int8" else weight
        return Projection(weight, draw(output_count) if fused.get("bias") else None)

    is_live = np.arange(token_count) % 5 != 2
    inputs = np.where(is_live[:, None], draw(token_count, input_count, dtype="float32"), np.nan)
    norm = Normalisation(
        draw(input_count, scale=0.1), draw(input_count) if fused.get("norm") == "layer" else None, 1e-3, 1.0
    )
    return (inputs, draw_projection(), is_live), {
        "norm": norm if "norm" in fused else None,
        "gate": draw_projection() if "gate" in fused else None,
        "activation": fused.get("activation"),
        "residual": draw(token_count, output_count, dtype="float32") if "residual" in fused else None,
    }


def compute_expected(inputs, projection, is_live, *, norm, gate, activation, residual):
    inputs = np.float64(inputs[is_live])
    if norm:
        inputs -= 0 if norm.bias is None else inputs.mean(axis=1, keepdims=True)
        inputs *= (np.float64(norm.weight) + 1) / np.sqrt(
            (inputs**2).mean(axis=1, keepdims=True) + norm.epsilon
        )
        inputs += 0 if norm.bias is None else np.float64(norm.bias)

    def project(weight, bias):
        if hasattr(weight, "scales"):
            weight = np.float64(weight.values) * np.float64(weight.scales).repeat(
                weight.shape[1] // weight.scales.shape[1], 1
            )
        return inputs @ np.float64(weight).T + (0 if bias is None else np.float64(bias))

    outputs = project(*projection)
    if activation:
        outputs = (
            ACTIVATIONS[activation](project(*gate)) * outputs if gate else ACTIVATIONS[activation](outputs)
        )
    return outputs + (0 if residual is None else np.float64(residual)[is_live])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_matmul_conforms(backend, dtype, case):
    arguments, options = draw_case(case, dtype)
    actual = jax.jit(BACKENDS[backend], static_argnames="activation")(*arguments, **options)
    expected = compute_expected(*arguments, **options)
    errors = np.abs(np.asarray(actual)[arguments[2]] - expected) / np.abs(expected).max()
    assert errors.max() < {"float32": 5e-6, "float16": 1e-3}.get(dtype, 1e-2)


def multiply_with_numba(inputs, weight):
    """Returns the kernel's outputs, and the exact ones."""
    arguments = np.float32(inputs), Projection(weight), np.ones(len(inputs), bool)
    expected = compute_expected(*arguments, norm=None, gate=None, activation=None, residual=None)
    return np.asarray(jax.jit(NumbaMatmul())(*arguments)), expected


@pytest.mark.parametrize("outlier_factor", [1, 30, 1000])
def test_numba_matmul_conforms_as_closely_as_bfloat16_inputs_would(outlier_factor):
    generator = np.random.default_rng(0)
    inputs, weight = generator.standard_normal((2, 64, 2048), np.float32)
    inputs[:, [5, 1500]] *= outlier_factor
    weight = weight.astype(jnp.bfloat16)
    actual, expected = multiply_with_numba(inputs, weight)
    from_rounded_inputs = np.float64(inputs.astype(jnp.bfloat16)) @ np.float64(weight).T
    assert np.std(actual - expected) < 1.01 * np.std(from_rounded_inputs - expected)


@pytest.mark.parametrize("token_count", [8, 16])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_numba_matmul_conforms_on_extreme_rows(dtype, token_count):
    """For their norms, parallel rows have the largest dot product, and one-hot rows the largest value."""
    ones, one_hot = np.ones(2048), np.eye(1, 2048, 7)[0]
    rows = np.stack([ones, -ones, one_hot, -one_hot, 0 * ones, 1e-9 * ones, 1e9 * ones, ones])
    inputs, weight = np.resize(rows, (token_count, 2048)), jnp.asarray(rows, jnp.bfloat16)
    inputs[6, 3], inputs[7, 2000] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        actual, expected = multiply_with_numba(
            inputs, quantise_weight(weight, 8) if dtype == "int8" else weight
        )
    assert not np.isfinite(actual[6:8]).any()
    np.testing.assert_allclose(*(np.delete(values, [6, 7], 0) for values in (actual, expected)), rtol=1e-2)


@pytest.mark.parametrize("backend", ["xla", "numba"])
def test_logsumexp_conforms(backend):
    for width in (3, 50_021):
        logits = np.random.default_rng(0).normal(-30, 1, (7, width)).astype(np.float32)
        logits[1, 0], logits[2, 1:], logits[3] = -12, -np.inf, np.nan  # A peak, a mask and padding.
        logits[4, 1], logits[5, -1], logits[6] = np.nan, np.inf, -np.inf
        actual = np.asarray(jax.jit(BACKENDS[backend].compute_logsumexp)(logits, np.arange(7) != 3))
        expected = scipy.special.logsumexp(np.float64(logits[:3]), axis=1)
        np.testing.assert_allclose(actual[:4], [*expected, 0], atol=4e-6)
        assert not np.isfinite(actual[4:]).any()


@on_each_side
def test_logsumexp_accesses_nothing_outside_its_buffers(monkeypatch, at_end):
    guard_buffers(monkeypatch, matmul, at_end)
    test_logsumexp_conforms("numba")


@on_each_side
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_matmul_accesses_nothing_outside_its_buffers(monkeypatch, dtype, at_end):
    guard_buffers(monkeypatch, matmul, at_end)
    for case in CASES:
        test_matmul_conforms("numba", dtype, case)


def test_narrow_outputs_do_not_round_logits():
    arguments, _ = draw_case("one token", "bfloat16")
    np.testing.assert_array_equal(XlaMatmul(has_narrow_outputs=True)(*arguments), XlaMatmul()(*arguments))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerator_matmul_lowers_to_one_dot(platform):
    inputs, weight = (jax.ShapeDtypeStruct((size, 512), jnp.bfloat16) for size in (32, 9))
    traced = jax.jit(XlaMatmul(has_narrow_outputs=True)).trace(inputs, Projection(weight), np.ones(32, bool))
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("dot_general") == 1
