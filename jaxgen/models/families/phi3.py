"""Phi-3 and Phi-4: Llama with fused projections."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    return llama.like_llama(config, window=config.sliding_window)


def sources(config: Any) -> Sources:
    arch = architecture(config)
    query_width, key_width = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    spans = (
        range(query_width),
        range(query_width, query_width + key_width),
        range(query_width + key_width, query_width + 2 * key_width),
    )
    gate_up = "model.layers.{}.mlp.gate_up_proj"
    return llama.sources(config) | {
        "blocks.{}.attention.qkv": [
            Source("model.layers.{}.self_attn.qkv_proj", outputs=span) for span in spans
        ],
        "blocks.{}.mlp.gate": [Source(gate_up, outputs=range(arch.mlp))],
        "blocks.{}.mlp.up": [Source(gate_up, outputs=range(arch.mlp, 2 * arch.mlp))],
    }
