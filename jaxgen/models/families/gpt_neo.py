"""GPT-Neo: GPT-2's layers, with unscaled scores and a sliding window in some."""

from typing import Any

from jaxgen.kernels.operands import Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.families import gpt2
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    return Architecture(
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        embed=config.hidden_size,
        mlp=config.intermediate_size or 4 * config.hidden_size,
        heads=config.num_heads,
        kv_heads=config.num_heads,
        head_dim=config.hidden_size // config.num_heads,
        layers=tuple(
            Layer(Scoring(1.0, config.window_size if layer_type == "local" else None))
            for layer_type in config.attention_layers
        ),
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        activation=config.activation_function,
        gated=False,
        learned_positions=True,
        tied_head=config.tie_word_embeddings,
        out_bias=True,
        mlp_bias=True,
    )


def sources(config: Any) -> Sources:
    return gpt2.sources(config) | {
        "blocks.{}.attention.qkv": [
            Source(f"transformer.h.{{}}.attn.attention.{part}_proj") for part in "qkv"
        ],
        "blocks.{}.attention.out": [Source("transformer.h.{}.attn.attention.out_proj")],
        "blocks.{}.mlp.up": [Source("transformer.h.{}.mlp.c_fc")],
        "blocks.{}.mlp.down": [Source("transformer.h.{}.mlp.c_proj")],
    }
