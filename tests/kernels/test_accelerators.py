"""Accelerator back ends on a CPU: kernel inputs, the check at load, kernel choice and collectives."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

import jaxgen
from jaxgen.kernels.gpu.paged_attention import HopperPagedAttention
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.selection import choose_kernels
from jaxgen.kernels.tpu.paged_attention import RaggedPagedAttention
from jaxgen.kernels.verification import find_attention_mismatch
from jaxgen.sharding import ShardingRules
from tests.kernels.ragged_attention_stub import run_ragged_attention_stub
from tests.seeded import create_prompts
from tests.support import ONE_DEVICE, create_spec, get_token_ids, record_calls, reference, use_xla_matmul_with

OPTIONS = {
    "temperature": 0.7,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "stop_strings": "\n",
    "max_new_tokens": 2,
}
SPEC = dataclasses.replace(create_spec(8), kv_heads=2, head_dim=16, cache_dtype=jnp.bfloat16)


def test_stub_matches_jax_reference_kernel():
    queries, pool = (jax.random.normal(jax.random.key(0), shape) for shape in ((7, 4, 8), (4, 64, 4, 8)))
    arrays = (
        queries,
        pool,
        jnp.array([70, 2]),
        jnp.array([[2, 0], [3, 1]]),
        jnp.array([0, 5, 7]),
        jnp.array([2]),
    )
    options = {"sm_scale": 0.3, "sliding_window": 9, "soft_cap": 2.0}
    np.testing.assert_allclose(
        run_ragged_attention_stub(*arrays, **options),
        ragged.ref_ragged_paged_attention(*arrays, **options),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        (RaggedPagedAttention(run_ragged_attention_stub), "gemma2"),
        (RaggedPagedAttention(run_ragged_attention_stub, 3 * 128), "llama"),
        (XlaPagedAttention(), "mistral"),
        (XlaPagedAttention(), "t5"),
    ],
    ids=["tpu", "tpu with a wide table", "xla", "xla with an encoder"],
)
def test_accelerator_back_ends_match_transformers_tokens(checkpoint, monkeypatch, backend, family):
    use_xla_matmul_with(monkeypatch, backend)
    lm, recorded = (
        jaxgen.load(checkpoint(family), mesh=ONE_DEVICE, cache_tokens=2048),
        reference("families")[family],
    )
    assert (
        get_token_ids(lm.generate(create_prompts(recorded["prompt_lengths"]), max_new_tokens=32))
        == recorded["tokens"]
    )
    assert find_attention_mismatch(backend, SPEC, ShardingRules().create_mesh()) is None


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (
            RaggedPagedAttention(
                lambda queries, pool, *rest, **options: run_ragged_attention_stub(
                    queries, pool[::-1], *rest, **options
                )
            ),
            "differs",
        ),
        (RaggedPagedAttention(), "failed"),
        (HopperPagedAttention(group_size=1, local_head_count=2), "failed"),
    ],
    ids=["wrong", "no tpu", "no gpu"],
)
def test_verification_rejects_a_wrong_or_unavailable_kernel(backend, message):
    assert message in find_attention_mismatch(backend, SPEC, ShardingRules().create_mesh(jax.devices("cpu")))


@pytest.mark.parametrize(
    ("is_hopper", "changes", "expected"),
    [
        (True, {}, "Pallas Mosaic GPU (Hopper)"),
        (False, {}, "XLA, because the kernel needs a Hopper GPU"),
        (True, {"cache_dtype": jnp.float32}, "not float32"),
        (True, {"head_dim": 96}, "XLA, because the kernel needs a `head_dim` of 64, 128 or 256, not 96"),
    ],
)
def test_gpu_kernel_choice_names_back_end_and_fallback_reason(is_hopper, changes, expected):
    spec = dataclasses.replace(SPEC, **{"heads": 8, "head_dim": 128} | changes)
    assert choose_kernels(spec, "gpu", is_hopper, ShardingRules()).describe()[1].endswith(expected)


def test_layer_has_two_collectives_and_gathers_no_weights_or_cache(tiny_directory, checkpoint):
    def find_collectives(directory):
        lm = jaxgen.load(directory, mesh={"data": 2, "tensor": 2}, speculation=False)
        with record_calls("decode_chunk") as calls:
            lm.generate("a cup ", **OPTIONS)
        text = calls[0].trace().lower().compile().as_text()
        return re.findall(
            r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)", text
        )

    one_layer, two_layers = (
        find_collectives(checkpoint(num_hidden_layers=1)),
        find_collectives(tiny_directory),
    )
    assert len(two_layers) - len(one_layer) == 2
    for result, kind in two_layers:
        for shape in re.findall(r"\[([\d,]+)\]", result):
            sizes = list(map(int, shape.split(",")))
            # Each is a value for some of the 16 rows. Every weight and every pool is larger in two axes.
            assert sorted([1, *sizes])[-2] <= 16 and len([size for size in sizes if size > 2]) <= 2, (
                kind,
                result,
            )
