"""The shapes and the prompts that both engines get."""

import random

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "num_attention_heads": 32, "rope_theta": 5e5}
SHAPES = {
    "llama-3-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 48}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "tiny": {"vocab_size": 512, "num_key_value_heads": 2, "num_attention_heads": 4}
    | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
}
# Prompt and output lengths of the workloads in TensorRT-LLM's performance overview.
QUEUE_LENGTHS = ((128, 128), (128, 2048), (1000, 1000), (2048, 128))


def create_config(shape: str):
    import transformers

    return transformers.AutoConfig.for_model(
        **{"model_type": "llama"} | SHAPES[shape], max_position_embeddings=8192, eos_token_id=None
    )


def draw_prompts(lengths: list[int], seed: int = 0) -> list[list[int]]:
    """No two start alike for long, so nothing is gained from a prefix cache."""
    generator = random.Random(seed)
    return [generator.choices(range(256), k=length) for length in lengths]


def draw_mixed_prompts(rows: int, length: int, seed: int = 0) -> list[list[int]]:
    return draw_prompts(random.Random(seed).choices(range(length // 4, 2 * length), k=rows), seed)
