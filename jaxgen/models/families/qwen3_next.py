"""Qwen3-Next: Qwen3.5's layers with fused projections, and a mixture of experts with a shared one."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import mixtral, qwen3_5_moe_text, qwen3_5_text
from jaxgen.models.families.qwen3_5_text import MIXER
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    routing = qwen3_5_moe_text.get_routing(config, renormalise=config.norm_topk_prob)
    skipped = [layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step]
    return mixtral.add_experts(
        qwen3_5_text.architecture(config), routing, dense_layers=[*config.mlp_only_layers, *skipped]
    )


def sources(config: Any) -> Sources:
    return qwen3_5_moe_text.sources(config) | {
        "blocks.{}.mixer.qkv": [Source(f"{MIXER}.in_proj_qkvz")],
        "blocks.{}.mixer.decay_projection": [Source(f"{MIXER}.in_proj_ba")],
    }
