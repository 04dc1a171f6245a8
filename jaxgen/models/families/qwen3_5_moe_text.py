"""Qwen3.5 with a mixture of experts in each layer, and a gated shared expert."""

import copy
import dataclasses
from typing import Any

from jaxgen.models.architecture import Architecture, ExpertRouting
from jaxgen.models.families import mixtral, qwen3_5_text, qwen3_moe
from jaxgen.models.sources import Source, Sources

_MLP = "model.layers.{}.mlp"


def architecture(config: Any, **changes: Any) -> Architecture:
    config = copy.copy(config)
    config.intermediate_size = config.moe_intermediate_size  # No layer is dense, so the config has none.
    arch = qwen3_5_text.architecture(config, **changes)
    return mixtral.add_experts(arch, get_routing(config, renormalise=True))


def get_routing(config: Any, *, renormalise: bool) -> ExpertRouting:
    return ExpertRouting(
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        mlp=config.moe_intermediate_size,
        renormalise=renormalise,
        shared_mlp=config.shared_expert_intermediate_size,
        shared_gate=True,
    )


def sources(config: Any) -> Sources:
    """transformers saves a tensor for each expert, but the published checkpoints stack them."""
    separate = qwen3_5_text.add_multimodal_names(
        qwen3_moe.sources(config)
        | qwen3_5_text.get_mixer_sources(config)
        | mixtral.get_mlp_sources("blocks.{}.shared_mlp", f"{_MLP}.shared_expert")
        | {"blocks.{}.shared_mlp.router": [Source(f"{_MLP}.shared_expert_gate")]}
    )
    stacked = qwen3_5_text.add_multimodal_names(
        mixtral.get_stacked_expert_sources(
            f"{_MLP}.experts", config.num_experts, config.moe_intermediate_size
        )
    )
    return separate | {
        path: [
            dataclasses.replace(source, alternative=other)
            for source, other in zip(separate[path], others, strict=True)
        ]
        for path, others in stacked.items()
    }
