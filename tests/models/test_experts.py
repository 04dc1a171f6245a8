"""Expert parallelism."""

import jax.numpy as jnp
import pytest
import transformers

import jaxgen
from jaxgen.kernels.selection import choose_grouped_matmul
from jaxgen.models.experts import find_expert_shape
from jaxgen.models.families import mixtral, qwen3_moe
from jaxgen.models.transformer import Transformer
from jaxgen.planning.hardware import Hardware
from jaxgen.planning.mesh import Layout
from tests.seeded import create_prompts
from tests.support import get_token_ids, reference


def test_four_devices_split_experts_and_give_transformers_tokens(checkpoint):
    recorded = reference("families")["mixtral"]
    lm = jaxgen.load(checkpoint("mixtral"), mesh={"tensor": 4}, speculation=False)
    shards = lm.weights["blocks.1.experts.up.weight"].addressable_shards
    assert {shard.data.shape for shard in shards} == {(1, 64, 48)}
    assert [shard.replica_id for shard in shards] == [0] * 4
    completions = lm.generate(create_prompts(recorded["prompt_lengths"]), max_new_tokens=32)
    assert get_token_ids(completions) == recorded["tokens"]


@pytest.mark.parametrize(
    ("family", "device_count", "expected_width"),
    [(qwen3_moe, 8, 1536), (qwen3_moe, 64, 1536), (qwen3_moe, 256, 768), (mixtral, 16, 7168)],
)
def test_large_models_keep_widths_that_the_kernels_take(family, device_count, expected_width):
    qwen3_235b = transformers.Qwen3MoeConfig(
        hidden_size=4096, num_attention_heads=64, head_dim=128, moe_intermediate_size=1536
    )
    config = qwen3_235b if family is qwen3_moe else transformers.MixtralConfig()
    config.num_hidden_layers, config.vocab_size = 1, 1024  # Neither affects an expert's shape.
    model = Transformer(family.architecture(config))
    rules = Layout.choose(model, Hardware.from_name(f"{device_count}xh100"), {"tensor": device_count}).rules
    shape = find_expert_shape(model, rules.expert_slice)._replace(storage_dtype=jnp.dtype(jnp.bfloat16))
    assert shape.width == expected_width
    assert choose_grouped_matmul(shape, "gpu", is_hopper=True)[1] is None
