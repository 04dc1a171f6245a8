"""What published checkpoints have beyond the tiny ones: their sizes, and extra tensors and fields."""

import math

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import jaxgen
from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.kernels.cpu.paged_attention import NumbaPagedAttention
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.selection import choose_kernels
from jaxgen.models.sources import is_skipped
from jaxgen.planning.pools import count_page_bytes
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules
from tests.checkpoints.support import WEIGHTS, edit_tensors, load_arrays
from tests.models.published import create_published_model
from tests.support import ONE_DEVICE, reference


@pytest.mark.parametrize(
    ("name", "expected_billions"),  # From the model cards.
    [("deepseek-v3", 671), ("glm-4.5-air", 106), ("gpt-oss-120b", 116.8), ("gemma-4-26b-a4b", 25.2)],
)
def test_parameter_count_is_the_published_one(tmp_path, name, expected_billions):
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(create_published_model(tmp_path, name)))
    assert count / 1e9 == pytest.approx(expected_billions, rel=0.01)


def test_latent_cache_has_the_size_in_deepseeks_paper(tmp_path):
    spec = create_published_model(tmp_path, "deepseek-v3").spec
    for backend in (XlaPagedAttention(), NumbaPagedAttention()):
        # (d_c + d_h^R) * l values for each token (DeepSeek-AI, 2024, table 1), in bfloat16.
        assert count_page_bytes(spec, backend) == {None: (512 + 64) * 61 * 2 * backend.page_size}


def test_layers_that_share_a_cache_take_no_pages(tmp_path):
    backend = XlaPagedAttention()
    page_bytes = count_page_bytes(create_published_model(tmp_path, "gemma-4-e2b").spec, backend)
    # Of the first 15 layers, 3 are global. Keys and values take 2 bytes each.
    assert sorted(page_bytes.values()) == [width * 4 * backend.page_size for width in (3 * 512, 12 * 256)]


@pytest.mark.parametrize(
    ("name", "gpu_reason", "tpu_reason"),
    [
        ("deepseek-v3", "the kernel takes no latent cache", "the kernel takes no latent cache"),
        ("gpt-oss-120b", None, "the kernel takes no attention sinks"),
        ("gemma-4-e2b", "the kernel needs a `head_dim` of 64, 128 or 256, not 512", None),
    ],
)
def test_attention_back_end_names_the_feature_that_it_lacks(tmp_path, name, gpu_reason, tpu_reason):
    spec = create_published_model(tmp_path, name).spec
    for platform, expected in (("gpu", gpu_reason), ("tpu", tpu_reason)):
        choice = choose_kernels(spec, platform, True, ShardingRules(), tpu_version="v6e")
        assert choice.fallback_reasons.get("paged_attention") == expected


@pytest.mark.parametrize(
    ("family", "skipped_name", "refused_name"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", "model.layers.20.eh_proj.weight"),
        ("glm4_moe", "model.layers.2.shared_head.norm.weight", "model.layers.3.shared_head.norm.weight"),
        (
            "gemma4",
            "model.language_model.layers.3.self_attn.k_proj.weight",
            "model.language_model.layers.3.self_attn.sinks",
        ),
        ("gemma4", "model.embed_audio.embedding_projection.weight", "model.embed_text.weight"),
    ],
)
def test_only_tensors_known_to_be_unused_are_skipped(checkpoint, family, skipped_name, refused_name):
    directory, extra = checkpoint(family), np.ones(4, np.float32)
    expected = load_arrays(directory)
    edit_tensors(directory, lambda tensors: tensors | {skipped_name: extra})
    np.testing.assert_equal(load_arrays(directory), expected)
    with pytest.raises(jaxgen.JaxgenError, match=refused_name):
        load_arrays(edit_tensors(directory, lambda tensors: tensors | {refused_name: extra}))


def test_selection_bias_keeps_float32_in_a_bfloat16_model(checkpoint, tmp_path):
    directory, name = checkpoint("deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    jaxgen.load(directory, dtype="bfloat16", mesh=ONE_DEVICE).save(tmp_path)
    np.testing.assert_array_equal(load_file(tmp_path / WEIGHTS)[name], load_file(directory / WEIGHTS)[name])


def test_gemma4_unified_is_gemma4_without_experts_or_layer_embeddings(checkpoint):
    fields = reference("families")["gemma4"]["config"]["text_config"]
    unified = {
        name: value for name, value in fields.items() if not name.endswith(("per_layer_input", "model_type"))
    }
    actual, expected = (
        StoredModel(ModelOptions(model=checkpoint("gemma4", **changes)))
        for changes in (
            {"model_type": "gemma4_unified", "text_config": unified},
            {"text_config": fields | {"hidden_size_per_layer_input": 0}},
        )
    )
    assert actual.device_shapes.arch == expected.device_shapes.arch
    assert is_skipped("model.vision_embedder.pos_embedding", actual.sources)


def test_gemma4_config_with_per_layer_overrides_gives_the_same_model(checkpoint):
    directory = checkpoint("gemma4_text")
    expected = StoredModel(ModelOptions(model=directory)).device_shapes.arch
    transformers.AutoConfig.from_pretrained(directory).save_pretrained(directory)
    assert "per_layer_config" in (directory / "config.json").read_text()
    assert StoredModel(ModelOptions(model=directory)).device_shapes.arch == expected


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 2}),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 32}}}),
        ("gemma4_text", {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}),
    ],
)
def test_unsupported_config_field_is_refused_by_name(checkpoint, family, changes):
    with pytest.raises(jaxgen.JaxgenError, match=next(iter(changes))):
        StoredModel(ModelOptions(model=checkpoint(family, **changes)))
