"""Mixtral: Mistral with a mixture of experts in each layer."""

import dataclasses
from collections.abc import Container
from typing import Any

from jaxgen.models.architecture import Architecture, ExpertRouting
from jaxgen.models.families import llama, mistral
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    routing = ExpertRouting(
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        mlp=config.intermediate_size,
        renormalise=True,
    )
    return add_experts(mistral.architecture(config), routing)


def add_experts(
    arch: Architecture, routing: ExpertRouting, dense_layers: Container[int] = ()
) -> Architecture:
    layers = (
        layer if index in dense_layers else dataclasses.replace(layer, routing=routing)
        for index, layer in enumerate(arch.layers)
    )
    return dataclasses.replace(arch, layers=tuple(layers))


def sources(config: Any) -> Sources:
    return get_expert_sources(
        config, "block_sparse_moe", config.num_local_experts, gate="w1", up="w3", down="w2"
    )


def get_expert_sources(config: Any, module: str, expert_count: int, **names: str) -> Sources:
    stored = f"model.layers.{{}}.{module}"
    return llama.sources(config) | {
        "blocks.{}.experts.router": [Source(f"{stored}.gate")],
        **{
            f"blocks.{{}}.experts.{projection}": [
                Source(f"{stored}.experts.{expert}.{stored_name}") for expert in range(expert_count)
            ]
            for projection, stored_name in names.items()
        },
    }


def get_stacked_expert_sources(module: str, expert_count: int, width: int) -> Sources:
    """For `gate_up_proj` [experts, 2 * width, embed] and `down_proj` [experts, embed, width]."""
    tensors = {
        "gate": ("gate_up_proj", range(width)),
        "up": ("gate_up_proj", range(width, 2 * width)),
        "down": ("down_proj", None),
    }
    return {
        f"blocks.{{}}.experts.{projection}": [
            Source(f"{module}.{name}", outputs=outputs, expert=expert) for expert in range(expert_count)
        ]
        for projection, (name, outputs) in tensors.items()
    }


def get_mlp_sources(path: str, module: str) -> Sources:
    return {f"{path}.{part}": [Source(f"{module}.{part}_proj")] for part in ("gate", "up", "down")}
