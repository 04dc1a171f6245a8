"""The fields of published configs that differ from transformers' defaults. No weights are needed."""

import json

from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.settings.model import ModelOptions


def _list_layer_types(period, repeat_count):
    return (["sliding_attention"] * (period - 1) + ["full_attention"]) * repeat_count


_DEEPSEEK_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
_GEMMA_E2B |= {"num_hidden_layers": 35, "layer_types": _list_layer_types(5, 7)}
_GEMMA_E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_GEMMA_26B = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "sliding_window": 1024,
}
_GEMMA_26B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
_GEMMA_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA_26B |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
CONFIGS = {
    "deepseek-v3": {"model_type": "deepseek_v3", "max_position_embeddings": 163840}
    | {
        "rope_scaling": _DEEPSEEK_YARN,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    "glm-4.5-air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "gemma-4-e2b": {"model_type": "gemma4", "text_config": _GEMMA_E2B},
    "gemma-4-26b-a4b": {"model_type": "gemma4", "text_config": _GEMMA_26B},
}


def create_published_model(directory, name):
    """Returns the model as shapes."""
    (directory / "config.json").write_text(json.dumps(CONFIGS[name] | {"dtype": "bfloat16"}))
    return StoredModel(ModelOptions(model=directory)).device_shapes
