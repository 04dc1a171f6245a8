"""A tiny config of each family, with the fields set that distinguish it."""

SMALL = {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
LLAMA = SMALL | {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
GEMMA = LLAMA | {"head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 20, "pad_token_id": 0}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
GEMMA4 = LLAMA | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 24}
GEMMA4 |= {"pad_token_id": 0, "vocab_size_per_layer_input": 320, "final_logit_softcapping": 4.0}
DEEPSEEK_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
DEEPSEEK_EXPERTS |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
T5 = SMALL | {"model_type": "t5", "d_model": 48, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0, "pad_token_id": 0, "relative_attention_max_distance": 40}
BART_SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
FAMILIES = {
    "gpt2": SMALL
    | {
        "model_type": "gpt2",
        "n_embd": 48,
        "n_head": 4,
        "n_layer": 2,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neo": SMALL
    | {
        "model_type": "gpt_neo",
        "hidden_size": 48,
        "num_heads": 4,
        "num_layers": 2,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 24,
    },
    "llama": LLAMA | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": LLAMA
    | {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 24, "head_dim": 16},
    "qwen2": LLAMA
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6},
    "granite": LLAMA
    | {"model_type": "granite", "attention_multiplier": 0.2, "embedding_multiplier": 3.0}
    | {"residual_multiplier": 0.7, "logits_scaling": 2.0},
    "phi3": LLAMA
    | {
        "model_type": "phi3",
        "sliding_window": 100,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 80,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 5.0, 9.0]},
    },
    "smollm3": LLAMA
    | {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 24,
    },
    "olmo3": LLAMA
    | {
        "model_type": "olmo3",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 24,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": GEMMA3,
        "vision_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
        "eos_token_id": 2,
    },
    # As the large sizes: experts, and global layers whose values come from their keys.
    "gemma4_text": GEMMA4
    | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    # As the small sizes: per-layer embeddings, and layers that read another layer's cache.
    "gemma4": {
        "model_type": "gemma4",
        "text_config": GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
        "eos_token_id": 2,
    },
    "gpt_oss": LLAMA
    | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 24, "swiglu_limit": 0.4}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": LLAMA
    | DEEPSEEK_EXPERTS
    | {"model_type": "glm4_moe", "head_dim": 16, "use_qk_norm": True, "attention_bias": True}
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "deepseek_v3": LLAMA
    | DEEPSEEK_EXPERTS
    | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 24}
    | {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    | {
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
        | {"mscale": 0.7, "mscale_all_dim": 1.0}
    },
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 24},
    "qwen3_moe": LLAMA
    | {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
    | {"mlp_only_layers": [0]},
    "t5": T5 | {"num_decoder_layers": 1},
    "t5_v1_1": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": SMALL
    | {
        "model_type": "bart",
        "d_model": 48,
        "scale_embedding": True,
        "decoder_start_token_id": 2,
        "pad_token_id": 0,
    }
    | {"forced_eos_token_id": None, "max_position_embeddings": 160}
    | {f"{side}_{size}": value for side in ("encoder", "decoder") for size, value in BART_SIZES.items()},
}
