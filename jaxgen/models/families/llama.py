"""Llama 1 to 3, and models saved in their format, such as SmolLM. Most other decoders start from this."""

import dataclasses
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.kernels.operands import Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.rope import Rope, compute_context_length
from jaxgen.models.sources import Source, Sources

_RECURRENT_MODEL_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_PARTIAL_ROPE_MODEL_TYPES = ("phi3", "glm4_moe", *_RECURRENT_MODEL_TYPES)


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    return like_llama(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def like_llama(
    config: Any,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    **changes: Any,
) -> Architecture:
    """`window` is the sliding window of the `sliding_attention` layers, or of all with no `layer_types`."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    layers = {
        name: create_layer(config, name, window=window, scale=scale, softcap=softcap)
        for name in dict.fromkeys(layer_types)
    }
    arch = Architecture(
        vocab_size=config.vocab_size,
        context_length=max(
            compute_context_length(_get_rope_parameters(config, name), config.max_position_embeddings)
            for name in layers
        ),
        embed=config.hidden_size,
        mlp=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=_get_head_dim(config),
        layers=tuple(layers[name] for name in layer_types),
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        activation=getattr(config, "hidden_act", "silu"),
        gated=True,
        tied_head=config.tie_word_embeddings,
    )
    return dataclasses.replace(arch, **changes)


def create_layer(
    config: Any, layer_type: str, *, window: int | None, scale: float | None, softcap: float | None = None
) -> Layer:
    head_dim, sliding_window = _get_head_dim(config), window if layer_type == "sliding_attention" else None
    rope = Rope.from_parameters(
        _get_rope_parameters(config, layer_type), head_dim, config.max_position_embeddings
    )
    return Layer(Scoring(scale or head_dim**-0.5, sliding_window, softcap), rope)


def _get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _get_rope_parameters(config: Any, layer_type: str) -> dict[str, Any]:
    is_recurrent = layer_type == "linear_attention" and config.model_type in _RECURRENT_MODEL_TYPES
    if layer_type not in ("full_attention", "sliding_attention") and not is_recurrent:
        raise JaxgenError(f"The config's `layer_types` holds {layer_type!r}, which is not supported.")
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    factor, is_proportional = (
        parameters.get("partial_rotary_factor", 1),
        parameters["rope_type"] == "proportional",
    )
    if factor != 1 and not is_proportional and config.model_type not in _PARTIAL_ROPE_MODEL_TYPES:
        raise JaxgenError(
            f"The config's `partial_rotary_factor` is {factor}, but {config.model_type} supports only 1."
        )
    return parameters


def sources(config: Any) -> Sources:
    return {
        "embedding": [Source("model.embed_tokens")],
        "blocks.{}.attention_norm": [Source("model.layers.{}.input_layernorm")],
        "blocks.{}.attention.qkv": [Source(f"model.layers.{{}}.self_attn.{part}_proj") for part in "qkv"],
        "blocks.{}.attention.query_norm": [Source("model.layers.{}.self_attn.q_norm")],
        "blocks.{}.attention.key_norm": [Source("model.layers.{}.self_attn.k_norm")],
        "blocks.{}.attention.out": [Source("model.layers.{}.self_attn.o_proj")],
        "blocks.{}.mlp_norm": [Source("model.layers.{}.post_attention_layernorm")],
        "blocks.{}.mlp.gate": [Source("model.layers.{}.mlp.gate_proj")],
        "blocks.{}.mlp.up": [Source("model.layers.{}.mlp.up_proj")],
        "blocks.{}.mlp.down": [Source("model.layers.{}.mlp.down_proj")],
        "norm": [Source("model.norm")],
        "head": [Source("lm_head")],
    }
