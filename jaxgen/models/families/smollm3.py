"""SmolLM3: Llama with no position embedding (NoPE) in some layers."""

import dataclasses
from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama

sources = llama.sources


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    arch = llama.like_llama(
        config, window=config.sliding_window, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias
    )
    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
    layers = (
        layer if config.no_rope_layers[index] else dataclasses.replace(layer, rope=None)
        for index, layer in enumerate(arch.layers)
    )
    return dataclasses.replace(arch, layers=tuple(layers))
