"""OLMo 3: Llama with a norm after each branch and none before, and QK norm over all heads together."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    return llama.like_llama(
        config,
        window=config.sliding_window,
        norm_position="after",
        projection_norm=True,
        qkv_bias=bias,
        out_bias=bias,
    )


def sources(config: Any) -> Sources:
    return llama.sources(config) | {
        "blocks.{}.attention.projection_norm.query": [Source("model.layers.{}.self_attn.q_norm")],
        "blocks.{}.attention.projection_norm.key": [Source("model.layers.{}.self_attn.k_norm")],
        "blocks.{}.attention_out_norm": [Source("model.layers.{}.post_attention_layernorm")],
        "blocks.{}.mlp_out_norm": [Source("model.layers.{}.post_feedforward_layernorm")],
    }
