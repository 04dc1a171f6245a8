"""Gemma 2: pre- and post-norms, soft-capped scores and logits, and sliding-window layers."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    return like_gemma(config, softcap=config.attn_logit_softcapping)


def like_gemma(config: Any, **changes: Any) -> Architecture:
    return llama.like_llama(
        config,
        window=config.sliding_window,
        scale=config.query_pre_attn_scalar**-0.5,
        activation=config.hidden_activation,
        norm="rms_plus_one",
        norm_position="around",
        token_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        **changes,
    )


def sources(config: Any) -> Sources:
    return llama.sources(config) | {
        "blocks.{}.attention_out_norm": [Source("model.layers.{}.post_attention_layernorm")],
        "blocks.{}.mlp_norm": [Source("model.layers.{}.pre_feedforward_layernorm")],
        "blocks.{}.mlp_out_norm": [Source("model.layers.{}.post_feedforward_layernorm")],
    }
