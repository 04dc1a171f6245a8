"""Qwen3 with a mixture of experts in some or all layers."""

from typing import Any

from jaxgen.models.architecture import Architecture, ExpertRouting
from jaxgen.models.families import mixtral, qwen3
from jaxgen.models.sources import Sources


def architecture(config: Any) -> Architecture:
    routing = ExpertRouting(
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        mlp=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
    )
    skipped = [layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step]
    return mixtral.add_experts(
        qwen3.architecture(config), routing, dense_layers=[*config.mlp_only_layers, *skipped]
    )


def sources(config: Any) -> Sources:
    return mixtral.get_expert_sources(
        config, "mlp", config.num_experts, gate="gate_proj", up="up_proj", down="down_proj"
    )
