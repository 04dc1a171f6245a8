"""The sizes in the configs of large public checkpoints."""

import json
import shutil

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN = {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960}
_QWEN_MOE = _QWEN | {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_MODELS = {
    "llama-8b": (_LLAMA, 4096, 14336, 32, 32, 8),
    "llama-70b": (_LLAMA, 8192, 28672, 80, 64, 8),
    "llama-405b": (_LLAMA, 16384, 53248, 126, 128, 8),
    "qwen3-32b": (_QWEN, 5120, 25600, 64, 64, 8),
    "qwen3-30b-a3b": (_QWEN_MOE | {"moe_intermediate_size": 768}, 2048, 6144, 48, 32, 4),
    "qwen3-235b-a22b": (_QWEN_MOE | {"moe_intermediate_size": 1536}, 4096, 12288, 94, 64, 4),
}


def write_large_model(directory, name, tokenizer_directory, **changes):
    """Writes a config.json and a tokenizer, and no weights."""
    common, *sizes = _MODELS[name]
    config = common | dict(zip(_FIELDS, sizes, strict=True))
    config |= {"head_dim": 128, "dtype": "bfloat16", "tie_word_embeddings": False}
    shutil.copytree(tokenizer_directory, directory)
    (directory / "config.json").write_text(json.dumps(config | changes))
    return directory
