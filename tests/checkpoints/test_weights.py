"""Which stored tensors a model takes, and which it rejects."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxgen
from jaxgen.sharding import ShardingRules
from tests.checkpoints.support import WEIGHTS, edit_tensors, load_arrays
from tests.seeded import seeded_tensor

TIED = {  # The embedding's and the head's names.
    "llama3": ("model.embed_tokens.weight", "lm_head.weight"),
    "gpt2": ("transformer.wte.weight", "lm_head.weight"),
    "gemma3": ("language_model.model.embed_tokens.weight", "language_model.lm_head.weight"),
    "t5": ("shared.weight", "lm_head.weight"),
    "bart": ("model.shared.weight", "lm_head.weight"),
}


@pytest.mark.parametrize("family", TIED)
def test_tied_head_is_untied_only_if_its_stored_values_differ(checkpoint, family):
    (embedding_name, head_name), directory = TIED[family], checkpoint(family)
    embedding = load_file(directory / WEIGHTS)[embedding_name]
    edit_tensors(directory, lambda tensors: tensors | {head_name: embedding})
    assert "head.weight" not in load_arrays(directory)

    head = embedding.copy()
    head[-1, -1] += 1  # In the second device's shard.
    edit_tensors(directory, lambda tensors: tensors | {head_name: head})
    weights = load_arrays(directory, ShardingRules(tensor=2))
    np.testing.assert_array_equal(weights["head.weight"][:320], head)
    np.testing.assert_array_equal(weights["embedding.weight"][:320], embedding)


def test_logits_come_from_a_stored_head_that_the_config_ties(checkpoint, tiny):
    lm = jaxgen.load(checkpoint(tie_word_embeddings=True), mesh={"data": 1}, speculation=False)
    assert lm.generate("tea", max_new_tokens=9) == tiny.generate("tea", max_new_tokens=9)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("llama", "model.", ""),
        ("llama3", "model.embed_tokens", "lm_head"),
        ("gemma3", "language_model.model.", "model.language_model."),
        ("gemma3", "language_model.model.", "language_model."),
        ("gemma3", "language_model.model.", "model.language_model.model."),
        ("t5", "shared", "decoder.embed_tokens"),
    ],
)
def test_other_tensor_names_give_the_same_weights(checkpoint, family, old, new):
    directory = checkpoint(family)
    expected = load_arrays(directory)
    edit_tensors(directory, lambda tensors: {name.replace(old, new): tensors[name] for name in tensors})
    np.testing.assert_equal(load_arrays(directory), expected)


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("mistral", "model.layers.0.self_attn.q_proj.bias", (64,)),
        ("mistral", "model.layers.1.self_attn.k_norm.weight", (16,)),
        ("mistral", "model.layers.2.mlp.up_proj.weight", (64, 48)),
        ("mistral", "model.layers.0.mlp.up_proj.weight_scale", (1,)),
        ("mistral", "norm.weight", (48,)),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w1.weight", (64, 48)),
        ("gpt2", "lm_head.bias", (320,)),
        ("t5", "encoder.embed_tokens.weight", (320, 48)),  # It differs from `shared.weight`.
    ],
)
def test_unused_tensor_is_rejected_by_name(checkpoint, family, name, shape):
    directory = edit_tensors(checkpoint(family), lambda tensors: tensors | {name: seeded_tensor(name, shape)})
    with pytest.raises(jaxgen.JaxgenError, match=f"`{name}`"):
        load_arrays(directory)


def test_buffers_other_modalities_and_equal_copies_are_ignored(checkpoint):
    directory = checkpoint("t5")
    expected = load_arrays(directory)
    ignored = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6, np.float32),
        "transformer.h.0.attn.attention.bias": np.ones((1, 1, 4, 4), np.uint8),
        "transformer.h.0.attn.masked_bias": np.array(-1e4, np.float32),
        "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": np.ones(
            (32, 4), np.float32
        ),
        "model.encoder.version": np.ones(1, np.float32),
        "model.vision_tower.post_layernorm.bias": np.ones(8, np.float32),
        "encoder.embed_tokens.weight": load_file(directory / WEIGHTS)["shared.weight"],
    }
    np.testing.assert_equal(load_arrays(edit_tensors(directory, lambda tensors: tensors | ignored)), expected)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("phi3", {"num_key_value_heads": 1}, r"qkv_proj.weight` has shape \[96, 48\].* 72 outputs"),
        ("phi3", {"num_key_value_heads": 4}, r"qkv_proj.weight` has shape \[96, 48\].* 144 outputs"),
        ("llama", {"vocab_size": 330}, r"has shape \[320, 48\], but the config requires \[330, 48\]"),
        ("mistral", {"num_key_value_heads": 1}, r"q_proj.weight`, with 2 more"),
    ],
)
def test_shape_mismatch_is_rejected(checkpoint, family, changes, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        load_arrays(checkpoint(family, **changes))
