"""Logits and greedy tokens of the families with gated delta-rule layers."""

from tests.record_references.configs import LLAMA
from tests.record_references.families import record_families

TEXT = LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
}
MULTIMODAL = TEXT | {
    "rope_parameters": TEXT["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 16,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
FAMILIES = {
    "qwen3_next": TEXT
    | EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": MULTIMODAL | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5", "text_config": MULTIMODAL, "vision_config": VISION},
    "qwen3_5_moe_text": MULTIMODAL | EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": MULTIMODAL | EXPERTS,
        "vision_config": VISION,
    },
}


def record_references():
    return record_families(FAMILIES)
