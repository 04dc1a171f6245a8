"""Checkpoints with Qwen3-0.6B's layer shapes, random weights and SmolLM2's vocabulary."""

from pathlib import Path

import ml_dtypes
import numpy as np
import transformers
from safetensors.numpy import save_file

from scripts.benchmark.workloads import SMOL

_EMBED, _MLP_WIDTH, _HEAD_DIM, _HEAD_COUNT, _KV_HEAD_COUNT = 1024, 3072, 128, 16, 8
_EXPERT_COUNT, _EXPERT_WIDTH = 64, 384
_ATTENTION_SHAPES = {
    "input_layernorm": (_EMBED,),
    "post_attention_layernorm": (_EMBED,),
    "self_attn.q_norm": (_HEAD_DIM,),
    "self_attn.k_norm": (_HEAD_DIM,),
    "self_attn.q_proj": (_HEAD_COUNT * _HEAD_DIM, _EMBED),
    "self_attn.k_proj": (_KV_HEAD_COUNT * _HEAD_DIM, _EMBED),
    "self_attn.v_proj": (_KV_HEAD_COUNT * _HEAD_DIM, _EMBED),
    "self_attn.o_proj": (_EMBED, _HEAD_COUNT * _HEAD_DIM),
}

type Shapes = dict[str, tuple[int, ...]]


def write_wide_checkpoint(directory: Path) -> None:
    config = transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=28)
    _write_checkpoint(directory, config, _get_mlp_shapes("mlp", _MLP_WIDTH))


def write_experts_checkpoint(directory: Path) -> None:
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        num_hidden_layers=8,
        num_experts=_EXPERT_COUNT,
        num_experts_per_tok=8,
        moe_intermediate_size=_EXPERT_WIDTH,
        norm_topk_prob=True,
    )
    shapes: Shapes = {"mlp.gate": (_EXPERT_COUNT, _EMBED)}
    for expert in range(_EXPERT_COUNT):
        shapes |= _get_mlp_shapes(f"mlp.experts.{expert}", _EXPERT_WIDTH)
    _write_checkpoint(directory, config, shapes)


def _get_mlp_shapes(module: str, width: int) -> Shapes:
    shapes = {"gate_proj": (width, _EMBED), "up_proj": (width, _EMBED), "down_proj": (_EMBED, width)}
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _write_checkpoint(directory: Path, config: transformers.PreTrainedConfig, mlp_shapes: Shapes) -> None:
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(SMOL), np.random.default_rng(0)
    tokenizer.save_pretrained(directory)
    config.update(
        {
            "vocab_size": len(tokenizer),
            "hidden_size": _EMBED,
            "intermediate_size": _MLP_WIDTH,
            "num_attention_heads": _HEAD_COUNT,
            "num_key_value_heads": _KV_HEAD_COUNT,
            "head_dim": _HEAD_DIM,
            "tie_word_embeddings": True,
            "eos_token_id": tokenizer.eos_token_id,
            "dtype": "bfloat16",
        }
    )
    config.save_pretrained(directory)

    shapes: Shapes = {"embed_tokens": (len(tokenizer), _EMBED), "norm": (_EMBED,)}
    shapes |= {
        f"layers.{layer}.{name}": shape
        for layer in range(config.num_hidden_layers)
        for name, shape in (_ATTENTION_SHAPES | mlp_shapes).items()
    }
    tensors = {
        f"model.{name}.weight": (
            0.02 * generator.standard_normal(shape, np.float32) + (len(shape) == 1)
        ).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
