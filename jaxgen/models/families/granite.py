"""Granite: Llama with four multipliers."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama

sources = llama.sources


def architecture(config: Any) -> Architecture:
    return llama.like_llama(
        config,
        scale=config.attention_multiplier,
        input_scale=config.embedding_multiplier,
        branch_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
