"""The families with gated delta-rule layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.api.dry_run import DryRun
from jaxgen.api.model_plan import ModelPlan
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.models.delta_rule import apply_to_chunk
from jaxgen.planning.hardware import Hardware
from jaxgen.settings.model import ModelOptions
from tests.seeded import create_prompts, write_checkpoint
from tests.support import ONE_DEVICE, Spy, get_token_ids, record_calls, reference, use_xla_matmul_with

RECORDED = reference("recurrent_families")


@pytest.fixture
def write_family(tmp_path):
    return lambda family: write_checkpoint(
        tmp_path / family, RECORDED[family]["config"], RECORDED[family]["shapes"]
    )


@pytest.fixture
def load_family(write_family, tokenizer_directory):
    """transformers would read the tokenizer in these families' directories as Qwen's."""
    return lambda family, mesh=ONE_DEVICE, **options: jaxgen.load(
        write_family(family), tokenizer=tokenizer_directory, mesh=mesh, **options
    )


@pytest.mark.parametrize("family", RECORDED)
def test_family_gives_transformers_logits_and_tokens_alone_and_in_a_batch(load_family, family):
    recorded, lm = RECORDED[family], load_family(family, speculation=False)
    prompts, options = (
        create_prompts(recorded["prompt_lengths"]),
        {"max_new_tokens": 32, "transforms": [Spy()]},
    )
    assert get_token_ids(lm.generate(prompts, **options)) == recorded["tokens"]
    for prompt, tokens, logits in zip(prompts, recorded["tokens"], recorded["every_16th_logit"], strict=True):
        jax.effects_barrier()
        Spy.seen.clear()
        assert get_token_ids(lm.generate([prompt], **options)) == [tokens]
        np.testing.assert_allclose(Spy.seen[0][0, :320:16], logits, atol=2e-4)


def test_chunk_equals_the_rule_applied_token_by_token_with_slow_decay_and_similar_keys():
    generator = np.random.default_rng(0)
    state, values = generator.normal(size=(2, 3, 8, 5)), generator.normal(size=(64, 2, 3, 5))
    queries, keys = generator.normal(2, size=(2, 64, 2, 8))
    keys /= np.linalg.norm(keys, axis=2, keepdims=True)
    strength, log_decay = generator.uniform(size=(64, 2, 3)), -generator.uniform(0, 0.02, (64, 2, 3))
    actual = jax.jit(apply_to_chunk)(*map(jnp.float32, (state, queries, keys, values, strength, log_decay)))

    outputs = np.zeros_like(values)
    for token, head, member in np.ndindex(strength.shape):
        key, gate = keys[token, head], strength[token, head, member]
        matrix = np.exp(log_decay[token, head, member]) * state[head, member]
        state[head, member] = (np.eye(8) - gate * np.outer(key, key)) @ matrix
        state[head, member] += gate * np.outer(key, values[token, head, member])
        outputs[token, head, member] = queries[token, head] @ state[head, member]
    np.testing.assert_allclose(actual[0], outputs, atol=1e-4)
    np.testing.assert_allclose(actual[1], state, atol=1e-5)


def test_no_program_copies_the_pool_of_states(load_family, monkeypatch):
    use_xla_matmul_with(monkeypatch, XlaPagedAttention())
    lm = load_family("qwen3_5_text", batch_size=8192)
    with record_calls("prefill") as prefills, record_calls("decode_chunk") as chunks:
        lm.generate("a cup of tea", max_new_tokens=2)
    pool_bytes = min(pool.nbytes for pool in prefills[0].arguments[0].layers[0])
    for call in prefills[0], chunks[0]:
        assert call.trace().lower().compile().memory_analysis().temp_size_in_bytes < pool_bytes / 2


def test_gradient_matches_a_finite_difference(load_family):
    lm, name = load_family("qwen3_5_text"), "blocks.0.mixer.decay_rate.weight"
    tokens, lengths = np.array(create_prompts([80, 80])), np.array([80, 9])

    @jax.jit
    @jax.value_and_grad
    def compute_loss(shift):
        return lm.token_logprobs({**lm.weights, name: lm.weights[name] + shift}, tokens, lengths).sum()

    expected = (compute_loss(0.001)[0] - compute_loss(-0.001)[0]) / 0.002
    np.testing.assert_allclose(compute_loss(0.0)[1], expected, rtol=0.03)


def test_recurrent_model_takes_a_draft_model_but_cannot_be_one(load_family, write_family, checkpoint):
    recorded, lm = RECORDED["qwen3_5_text"], load_family("qwen3_5_text", draft_model=checkpoint("mistral"))
    completions = lm.generate(create_prompts(recorded["prompt_lengths"]), max_new_tokens=32)
    assert get_token_ids(completions) == recorded["tokens"]
    with pytest.raises(jaxgen.JaxgenError, match="`draft_model` has recurrent layers"):
        load_family("qwen3_5_text", draft_model=write_family("qwen3_5"))


@pytest.mark.parametrize(("hardware_name", "platform"), [("v6e-4", "tpu"), ("8xh100", "cuda")])
def test_programs_lower_for_accelerators(write_family, tokenizer_directory, hardware_name, platform):
    hardware, directory = Hardware.from_name(hardware_name), write_family("qwen3_5_text")
    options = ModelOptions(
        model=directory, tokenizer=tokenizer_directory, dtype="bfloat16", mesh={"tensor": 4}
    )
    plan = ModelPlan(options, hardware)
    device = AbstractDevice(device_kind=hardware.chip.device_kinds[0], num_cores=1, platform=platform)
    requests = plan.builder.build_requests("a cup of tea", jaxgen.GenerationConfig(), index=0, seed=0)
    prefill, decode = DryRun(plan, device).find_generation_programs(requests)
    for program in prefill, decode:
        assert f"num_partitions = {hardware.device_count}" in program.lower_for_platform(platform).as_text()
    for pool in prefill.arguments[1].layers[0]:  # Two devices split the heads, and the others the rows.
        assert pool.sharding.shard_shape(pool.shape)[:2] == (2 * len(pool) // hardware.device_count, 1)


def test_stacked_experts_load_as_separate_ones_do(write_family, tokenizer_directory):
    directory, module = write_family("qwen3_5_moe"), "model.language_model.layers.{}.mlp.experts"
    expected = jaxgen.load(directory, tokenizer=tokenizer_directory, mesh=ONE_DEVICE).weights
    tensors = load_file(directory / "model.safetensors")
    for name in map(module.format, range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{name}.down_proj": down}
    save_file(tensors | {"mtp.norm.weight": np.ones(48, np.float32)}, directory / "model.safetensors")
    actual = jaxgen.load(directory, tokenizer=tokenizer_directory, mesh=ONE_DEVICE).weights
    np.testing.assert_equal(*(jax.tree.map(np.asarray, dict(weights)) for weights in (actual, expected)))
