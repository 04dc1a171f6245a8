"""Qwen3: Llama with normalised queries and keys."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama

sources = llama.sources


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    return llama.like_llama(
        config, window=config.sliding_window, head_norm=True, qkv_bias=bias, out_bias=bias
    )
