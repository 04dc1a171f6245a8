"""Gemma 4: wider heads in global layers, layers that share a cache, per-layer embeddings, and experts."""

import dataclasses
from typing import Any

from jaxgen.cache.kinds import SharedPages
from jaxgen.errors import JaxgenError
from jaxgen.models.architecture import Architecture, ExpertRouting, Layer, LayerEmbeddingSizes
from jaxgen.models.families import gemma2, llama, mixtral
from jaxgen.models.sources import SKIPPED, Source, Sources

HANDLED_FIELDS = ("use_bidirectional_attention", "per_layer_config")
_BLOCK_NAMES = {
    "layer_embedding.gate": "per_layer_input_gate",
    "layer_embedding.out": "per_layer_projection",
    "layer_embedding.norm": "post_per_layer_input_norm",
    "experts.router": "router.proj",
    "experts.input_norm": "pre_feedforward_layernorm_2",
    "experts.out_norm": "post_feedforward_layernorm_2",
    "shared_mlp.out_norm": "post_feedforward_layernorm_1",
}
_BARE_NAMES = {
    "output_scale": "layer_scalar",
    "experts.router_norm": "router.scale",
    "experts.router_scales": "router.per_expert_scale",
}


def architecture(config: Any) -> Architecture:
    _check_config(config)
    width = getattr(config, "hidden_size_per_layer_input", 0)
    arch = llama.like_llama(
        config.per_layer_config[0],
        activation=config.hidden_activation,
        norm_position="around",
        head_norm=True,
        value_norm=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        layer_embeddings=LayerEmbeddingSizes(width, config.pad_token_id or 0) if width else None,
        token_scale=config.hidden_size**0.5,
        learned_block_scale=True,
        logit_softcap=config.final_logit_softcapping,
    )
    return dataclasses.replace(
        arch, layers=tuple(_create_layer(config, index) for index in range(len(arch.layers)))
    )


def _check_config(config: Any) -> None:
    if config.use_bidirectional_attention == "all":  # "vision" affects only the tokens of images.
        raise JaxgenError("The config sets `use_bidirectional_attention` to 'all', which is not supported.")
    if others := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise JaxgenError(f"The config's `per_layer_config` sets `{min(others)}`, which is not supported.")
    if (
        getattr(config, "hidden_size_per_layer_input", 0)
        and config.vocab_size_per_layer_input != config.vocab_size
    ):
        raise JaxgenError(
            f"The config's `vocab_size_per_layer_input` is {config.vocab_size_per_layer_input}, but it must "
            f"equal `vocab_size`, {config.vocab_size}."
        )
    if missing := set(config.layer_types) - set(config.layer_types[: _count_key_layers(config)]):
        raise JaxgenError(
            f"The config's `num_kv_shared_layers` is {config.num_kv_shared_layers}, so no layer of type "
            f"{min(missing)!r} computes keys."
        )


def _count_key_layers(config: Any) -> int:
    """Each later layer reads the keys and values of the last of these that has its type."""
    return config.num_hidden_layers - config.num_kv_shared_layers


def _create_layer(config: Any, index: int) -> Layer:
    sizes, layer_type = config.per_layer_config[index], config.layer_types[index]
    owner_types = config.layer_types[: _count_key_layers(config)]
    is_shared = index >= len(owner_types)
    last_owner = len(owner_types) - 1 - owner_types[::-1].index(layer_type)
    mlp = config.intermediate_size * (2 if is_shared and config.use_double_wide_mlp else 1)
    return dataclasses.replace(
        llama.create_layer(sizes, layer_type, window=config.sliding_window, scale=1.0),
        routing=_create_routing(config, mlp) if _has_experts(config) else None,
        cache=SharedPages(last_owner) if is_shared else None,
        values_from_keys=config.attention_k_eq_v and layer_type == "full_attention",
        kv_heads=sizes.num_key_value_heads,
        head_dim=sizes.head_dim,
        mlp=mlp,
    )


def _has_experts(config: Any) -> bool:
    return getattr(config, "enable_moe_block", False)


def _create_routing(config: Any, shared_mlp: int) -> ExpertRouting:
    return ExpertRouting(
        experts=config.num_experts,
        chosen=config.top_k_experts,
        mlp=config.moe_intermediate_size,
        renormalise=True,
        shared_mlp=shared_mlp,
        separate_norms=True,
    )


def sources(config: Any) -> Sources:
    base, layer = gemma2.sources(config), "model.layers.{}"
    shared_layers = range(_count_key_layers(config), config.num_hidden_layers)
    expert_sizes = (config.num_experts, config.moe_intermediate_size) if _has_experts(config) else (0, 0)
    return {
        **base,
        **mixtral.get_mlp_sources("blocks.{}.shared_mlp", f"{layer}.mlp"),
        **mixtral.get_stacked_expert_sources(f"{layer}.experts", *expert_sizes),
        **{f"blocks.{{}}.{path}": [Source(f"{layer}.{name}")] for path, name in _BLOCK_NAMES.items()},
        **{
            f"blocks.{{}}.{path}": [Source(f"{layer}.{name}", bare=True)]
            for path, name in _BARE_NAMES.items()
        },
        "blocks.{}.attention.qk": base["blocks.{}.attention.qkv"][:2],
        "blocks.{}.attention.q": base["blocks.{}.attention.qkv"][:1],
        "layer_embeddings.table": [Source("model.embed_tokens_per_layer")],
        "layer_embeddings.context": [Source("model.per_layer_model_projection")],
        "layer_embeddings.norm": [Source("model.per_layer_projection_norm")],
        # Google's checkpoints store these even for a layer that reads another layer's keys.
        SKIPPED: [
            Source(f"model.layers.{index}.self_attn.{name}")
            for index in shared_layers
            for name in ("k_proj", "v_proj", "k_norm")
        ],
    }
