import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxgen
from jaxgen.api.model_plan import ModelPlan
from jaxgen.checkpoints.quantised import quantise_weight
from jaxgen.kernels.matmul import project
from jaxgen.kernels.operands import Projection
from jaxgen.models.parameters import count_weight_bytes
from jaxgen.settings.model import ModelOptions
from tests.seeded import create_prompts
from tests.support import ONE_DEVICE, SMOL

SHARDED = {"data": 2, "tensor": 2}


@pytest.mark.parametrize("family", ["llama", "mixtral", "t5"])
def test_int8_weights_and_cache_shard_and_keep_the_scores(checkpoint, family):
    directory, (context, continuation) = checkpoint(family), create_prompts([300, 40])
    exact, small = (
        jaxgen.load(directory, mesh=SHARDED, int8_weights=on, int8_cache=on) for on in (False, True)
    )
    expected, ours = (
        np.array(lm.score([context], [continuation])[0].token_logprobs) for lm in (exact, small)
    )
    assert 0 < np.abs(ours - expected).mean() < 0.05 * expected.std() + 0.1
    for leaf in jax.tree.leaves(small.weights):
        if leaf.dtype == np.int8:
            assert leaf.addressable_shards[0].data.size == leaf.size // 2
    completion = small.generate([context], max_new_tokens=8, logprobs=True)[0]
    np.testing.assert_allclose(
        completion.logprobs, small.score([context], [completion.token_ids])[0].token_logprobs, atol=0.1
    )


def test_int8_takes_about_half_of_the_memory():
    full, small = (
        jaxgen.load(
            "distilbert/distilgpt2", dtype="bfloat16", mesh=ONE_DEVICE, int8_weights=on, int8_cache=on
        )
        for on in (False, True)
    )
    assert count_weight_bytes(small.model) <= 0.55 * count_weight_bytes(full.model)
    assert small.plan.page_bytes <= 0.55 * full.plan.page_bytes


def test_fp8_weights_compute_with_rounded_weights_and_activations():
    generator = np.random.default_rng(0)
    inputs, weight = generator.standard_normal((2, 16, 64), np.float32) * np.logspace(-3, 3, 16)[:, None]

    def round_rows(matrix):
        scales = np.abs(matrix).max(axis=1, keepdims=True) / 448
        return (matrix / scales).astype(ml_dtypes.float8_e4m3fn).astype(float) * scales

    actual = project(inputs, Projection(quantise_weight(jnp.asarray(weight), 1, jnp.float8_e4m3fn)))
    np.testing.assert_allclose(actual, round_rows(inputs) @ round_rows(weight).T, rtol=2**-8)


@pytest.mark.parametrize(("family", "mesh"), [("llama", {"tensor": 4}), ("mixtral", SHARDED)])
def test_fp8_weights_and_cache_shard_and_keep_the_scores(checkpoint, family, mesh):
    directory, (context, continuation) = checkpoint(family), create_prompts([100, 40])
    exact = jaxgen.load(directory, mesh=ONE_DEVICE)
    small = jaxgen.load(directory, mesh=mesh, fp8_weights=True, fp8_cache=True)
    expected, actual = (lm.score([context], [continuation])[0].token_logprobs for lm in (exact, small))
    assert 0.95 < np.corrcoef(actual, expected)[0, 1] < 0.99999  # Rounding can change a chosen expert.
    assert count_weight_bytes(small.model.blocks) < 0.35 * count_weight_bytes(exact.model.blocks)


def test_two_formats_for_one_part_are_refused(tiny_directory):
    with pytest.raises(jaxgen.JaxgenError, match="`int8_cache` or `fp8_cache`, not both"):
        jaxgen.load(tiny_directory, int8_cache=True, fp8_cache=True)


def test_an_emulated_fp8_cache_leaves_memory_for_its_converted_copy():
    plan = ModelPlan(ModelOptions(model=SMOL, fp8_cache=True, mesh=ONE_DEVICE))
    assert 8 * plan.plan.cache_bytes < plan.layout.hardware.device_bytes
