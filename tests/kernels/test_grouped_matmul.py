"""Every `grouped_matmul` back end conforms to a float64 NumPy computation.

On a CPU, the Hopper and TPU kernels run in Pallas's interpreters.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen.kernels.cpu import matmul
from jaxgen.kernels.cpu.matmul import NumbaGroupedMatmul
from jaxgen.kernels.gpu.grouped_matmul import HopperFp8GroupedMatmul, HopperGroupedMatmul
from jaxgen.kernels.grouped_matmul import XlaGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertShape
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.quantised import Quantised
from jaxgen.kernels.selection import KernelChoice, choose_grouped_matmul
from jaxgen.kernels.tpu.grouped_matmul import MegabloxGroupedMatmul
from jaxgen.kernels.verification import verify_kernels
from tests.kernels.guard_pages import guard_buffers, on_each_side
from tests.kernels.weights import FOUR_BIT_DTYPES, draw_weight

PLATFORM = jax.default_backend()
BACKENDS = {
    "xla": XlaGroupedMatmul(),
    "hopper": HopperGroupedMatmul(interpret=PLATFORM != "gpu"),
    "hopper fp8": HopperFp8GroupedMatmul(interpret=PLATFORM != "gpu"),
    "tpu": MegabloxGroupedMatmul(interpret=PLATFORM != "tpu"),
}
if PLATFORM == "cpu":
    BACKENDS["numba"] = NumbaGroupedMatmul()
# Relative to the largest output. The fp8 kernel rounds activations to 3 bits of mantissa.
TOLERANCES = {"float32": 5e-6, "float16": 2e-3, "hopper fp8": 0.1}


class Case(NamedTuple):
    token_count: int
    choice_count: int
    expert_count: int
    embed: int
    width: int


CASES = {
    "decode": Case(7, 2, 3, 640, 128),
    "prefill": Case(330, 1, 2, 64, 64),
    "odd widths": Case(40, 3, 5, 1101, 55),
}
if PLATFORM == "gpu":  # Too slow for the interpreter.
    CASES |= {
        "Qwen3-30B-A3B decode": Case(64, 8, 16, 2048, 768),
        "Qwen3-30B-A3B prefill": Case(1024, 8, 16, 2048, 768),
        "Mixtral prefill": Case(300, 2, 2, 4096, 14336),
    }


def draw_routings(generator, case):
    """Yields choices of one shape, so that they share a program. Expert -1 is padding."""
    shape, expert_count = (case.token_count, case.choice_count), case.expert_count
    # The last id is an expert of another device.
    mixed = generator.random((case.token_count, expert_count + 1)).argsort()[:, : case.choice_count]
    mixed[2::5] = -1
    yield mixed
    single_expert = np.full(shape, -1)
    single_expert[:, 0] = expert_count - 1
    yield single_expert
    yield np.full(shape, -1)


def run_experts(backend, inputs, chosen, gate, up, down):
    groups = backend.plan(chosen, up.shape[0])
    inner = backend(inputs, up, groups, gate=gate, activation="silu")
    return groups.scatter(backend(inner, down, groups, is_sorted=True))


def compute_expected(inputs, chosen, gate, up, down):
    outputs = np.zeros((*chosen.shape, inputs.shape[1]))
    for expert in range(len(up)):
        tokens, choices = np.nonzero(chosen == expert)
        gated = inputs[tokens] @ gate[expert].T
        inner = gated / (1 + np.exp(-gated)) * (inputs[tokens] @ up[expert].T)
        outputs[tokens, choices] = inner @ down[expert].T
    return outputs


def draw_operands(case, dtype):
    generator = np.random.default_rng(0)
    shapes = (case.width, case.embed), (case.width, case.embed), (case.embed, case.width)
    weights, exact = zip(*(draw_weight(generator, dtype, case.expert_count, *s) for s in shapes), strict=True)
    inputs = generator.standard_normal((case.token_count, case.embed), np.float32)
    return inputs, list(draw_routings(generator, case)), weights, exact


def list_supported_cases():
    for name, backend in BACKENDS.items():
        for dtype in backend.storage_dtypes:
            for case_name, case in CASES.items():
                shape = ExpertShape(
                    case.embed, case.width, jnp.dtype(dtype), 32, quantises_inputs="fp8" in name
                )
                fills_groups = dtype not in FOUR_BIT_DTYPES or case.embed % 32 == 0
                if fills_groups and not backend.find_unsupported_feature(shape):
                    yield name, dtype, case_name


@pytest.mark.parametrize(("backend", "dtype", "case"), list(list_supported_cases()))
def test_grouped_matmul_conforms(backend, dtype, case):
    inputs, routings, weights, exact_weights = draw_operands(CASES[case], dtype)
    inputs[0, 1] = np.nan  # It must reach this token's outputs, and no other's.
    run = jax.jit(run_experts, static_argnums=0)
    for chosen in routings:
        expected = compute_expected(inputs, chosen, *exact_weights)
        tolerance = TOLERANCES.get(backend, TOLERANCES.get(dtype, 1.5e-2)) * np.nanmax(np.abs(expected))
        actual = run(BACKENDS[backend], inputs, chosen, *weights)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


@on_each_side
@pytest.mark.skipif(PLATFORM != "cpu", reason="The kernel runs on a CPU.")
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_grouped_matmul_accesses_nothing_outside_its_buffers(monkeypatch, dtype, at_end):
    guard_buffers(monkeypatch, matmul, at_end)
    for case in "prefill", "odd widths":
        test_grouped_matmul_conforms("numba", dtype, case)


def test_reference_gradient_matches_finite_difference():
    inputs, (chosen, *_), weights, exact_weights = draw_operands(CASES["decode"], "float32")
    gradients = jax.jit(
        jax.grad(lambda x, *weights: run_experts(BACKENDS["xla"], x, chosen, *weights).sum(), range(4))
    )(inputs, *weights)
    operands, generator = [np.float64(inputs), *exact_weights], np.random.default_rng(1)
    directions = [generator.standard_normal(operand.shape) for operand in operands]

    def compute_loss(step):
        x, *weights = (operand + step * change for operand, change in zip(operands, directions, strict=True))
        return compute_expected(x, chosen, *weights).sum()

    actual = sum(np.vdot(gradient, change) for gradient, change in zip(gradients, directions, strict=True))
    assert actual == pytest.approx((compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if "fp8" not in name])
def test_grouped_matmul_runs_under_vmap(backend):
    inputs, routings, weights, exact_weights = draw_operands(Case(4, 1, 2, 64, 64), "bfloat16")
    run = jax.vmap(run_experts, (None, None, 0, None, None, None))
    actual = jax.jit(run, static_argnums=0)(BACKENDS[backend], inputs, np.stack(routings), *weights)
    expected = [compute_expected(inputs, chosen, *exact_weights) for chosen in routings]
    np.testing.assert_allclose(actual, expected, atol=0.03)


@pytest.mark.parametrize(
    "case",
    [Case(8, 8, 128, 2048, 768), Case(4096, 8, 16, 4096, 1536), Case(512, 2, 1, 4096, 7168)],
    ids=["Qwen3-30B-A3B decode", "Qwen3-235B-A22B prefill on 8", "Mixtral prefill on 16"],
)
@pytest.mark.parametrize(
    ("backend", "platform", "target"),
    [
        (MegabloxGroupedMatmul(), "tpu", "tpu_custom_call"),
        (HopperGroupedMatmul(), "cuda", "mosaic_gpu"),
        (HopperFp8GroupedMatmul(), "cuda", "mosaic_gpu"),
    ],
    ids=["tpu", "hopper", "hopper fp8"],
)
def test_kernel_lowers_without_transposing_weights(backend, platform, target, case):
    def describe_weight(*shape):
        values = jax.ShapeDtypeStruct((case.expert_count, *shape), backend.storage_dtypes[0])
        scales = jax.ShapeDtypeStruct((case.expert_count, shape[0], 1), jnp.bfloat16)
        return values if values.dtype == jnp.bfloat16 else Quantised(values, scales)

    up, down = describe_weight(case.width, case.embed), describe_weight(case.embed, case.width)
    inputs = jax.ShapeDtypeStruct((case.token_count, case.embed), jnp.float32)
    chosen = jax.ShapeDtypeStruct((case.token_count, case.choice_count), jnp.int32)
    export = jax.export.export(jax.jit(run_experts, static_argnums=0), platforms=[platform])
    module = export(backend, inputs, chosen, up, up, down).mlir_module()
    assert target in module
    assert "dot_general" not in module
    assert "stablehlo.transpose" not in module


@pytest.mark.parametrize(
    ("platform", "is_hopper", "width", "dtype", "expected_backend", "expected_reason"),
    [
        ("cpu", False, 55, "int8", NumbaGroupedMatmul, None),
        ("gpu", True, 192, "bfloat16", HopperGroupedMatmul, None),
        ("cpu", False, 64, "float8_e4m3fn", NumbaGroupedMatmul, None),
        ("cpu", False, 64, "fp8_weights", XlaGroupedMatmul, "no fp8 activations"),
        ("cpu", False, 96, "int4", NumbaGroupedMatmul, None),
        ("cpu", False, 48, "int4", XlaGroupedMatmul, "multiple of 32, not 16"),
        ("gpu", True, 768, "fp8_weights", HopperFp8GroupedMatmul, None),
        ("gpu", True, 768, "float8_e4m3fn", XlaGroupedMatmul, "not float8_e4m3fn"),
        ("gpu", True, 192, "fp8_weights", XlaGroupedMatmul, "128, not 2048 and 192"),
        ("gpu", True, 96, "bfloat16", XlaGroupedMatmul, "not 2048 and 96"),
        ("gpu", True, 768, "int8", XlaGroupedMatmul, "not int8"),
        ("gpu", False, 768, "bfloat16", XlaGroupedMatmul, "Hopper GPU"),
        ("tpu", False, 96, "bfloat16", MegabloxGroupedMatmul, None),
        ("tpu", False, 768, "float32", XlaGroupedMatmul, "not float32"),
    ],
)
def test_choice_reports_fallback_reason(platform, is_hopper, width, dtype, expected_backend, expected_reason):
    is_w8a8 = dtype == "fp8_weights"
    shape = ExpertShape(
        2048, width, jnp.dtype("float8_e4m3fn" if is_w8a8 else dtype), 128, quantises_inputs=is_w8a8
    )
    backend, reason = choose_grouped_matmul(shape, platform, is_hopper)
    assert type(backend) is expected_backend
    assert reason.endswith(expected_reason) if expected_reason else reason is None


def test_verification_replaces_only_a_wrong_kernel(caplog):
    @dataclass(frozen=True)
    class ReversedExperts(XlaGroupedMatmul):
        name = "reversed"

        def multiply(self, rows, weight, groups):
            return super().multiply(rows, weight[::-1], groups)

    def verify_on_tpu(backend):
        choice = KernelChoice(Kernels(None, None, backend), {"paged_attention": ""})
        mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform="tpu")]))
        return verify_kernels(choice, None, mesh).grouped_matmul

    assert verify_on_tpu(BACKENDS["tpu"]) is BACKENDS["tpu"]
    assert not caplog.text
    assert type(verify_on_tpu(ReversedExperts())) is XlaGroupedMatmul
    assert "reversed differs from it" in caplog.text
