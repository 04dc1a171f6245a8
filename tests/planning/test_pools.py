"""The memory plan of models with sliding windows or recurrent states."""

import json

import pytest

from jaxgen import JaxgenError
from jaxgen.api.model_plan import ModelPlan
from jaxgen.engine.beams import get_max_search_length
from jaxgen.engine.longrope import RopeSwitch
from jaxgen.planning.hardware import Hardware
from jaxgen.settings.model import ModelOptions
from jaxgen.text.prompts import Prompt

MISTRAL_7B = {"model_type": "mistral", "sliding_window": 4096}
GEMMA3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
}
QWEN3_5_9B = {"model_type": "qwen3_5_text"}


@pytest.fixture
def plan_on_h100(tmp_path, tokenizer_directory):
    def plan(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        options = ModelOptions(model=tmp_path, tokenizer=tokenizer_directory, **options)
        return ModelPlan(options, Hardware.from_name("h100")).plan

    return plan


def test_cache_of_a_sliding_window_model_does_not_grow_with_its_context(plan_on_h100):
    short, long = (
        plan_on_h100(MISTRAL_7B | {"max_position_embeddings": length}, batch_size=16)
        for length in (2**13, 2**20)
    )
    assert long.context_length == 2**20
    window_bytes = 4096 * 32 * 8 * 128 * 2 * 2
    assert 16 * window_bytes < short.cache_bytes == long.cache_bytes < 1.5 * 16 * window_bytes


def test_sliding_windows_leave_memory_for_longer_rows(plan_on_h100):
    full = plan_on_h100(GEMMA3_27B | {"layer_types": ["full_attention"] * 62}, batch_size=16)
    mixed = plan_on_h100(GEMMA3_27B, batch_size=16)
    assert full.context_length < 50_000 and mixed.context_length == 131072
    assert mixed.cache_bytes == pytest.approx(full.cache_bytes, rel=0.01)


def test_recurrent_states_take_at_most_half_of_the_cache(plan_on_h100):
    plan = plan_on_h100(QWEN3_5_9B)
    (pool,) = plan.bounded_pools
    assert pool.page_bytes == 24 * 4 * (32 * 128 * 128 + 3 * (2 * 16 + 32) * 128)
    assert pool.page_count >= 2 * plan.max_batch_size > 200 and pool.total_bytes < plan.cache_bytes / 2


def test_beams_beyond_the_pool_of_states_are_refused(plan_on_h100):
    plan, prompt = plan_on_h100(QWEN3_5_9B, batch_size=4), Prompt(token_ids=[5] * 100)
    assert get_max_search_length(prompt, 4, plan, RopeSwitch(None)) == plan.context_length
    with pytest.raises(JaxgenError, match=r"cannot hold 8 beams .* raise `batch_size`"):
        get_max_search_length(prompt, 8, plan, RopeSwitch(None))
