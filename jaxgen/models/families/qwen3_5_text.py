"""Qwen3.5: gated delta-rule layers, between layers of gated attention."""

import dataclasses
from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.delta_rule import DeltaRule
from jaxgen.models.families import llama
from jaxgen.models.sources import Source, Sources

MIXER = "model.layers.{}.linear_attn"


def architecture(config: Any, **changes: Any) -> Architecture:
    """For text, the three axes of multimodal RoPE have equal positions, which makes it ordinary RoPE."""
    bias, mixer = config.attention_bias, _get_delta_rule(config)
    arch = llama.like_llama(
        config,
        norm="rms_plus_one",
        head_norm=True,
        attention_gate=True,
        qkv_bias=bias,
        out_bias=bias,
        **changes,
    )
    layers = (
        dataclasses.replace(layer, rope=None, mixer=mixer, cache=mixer.cache)
        if kind == "linear_attention"
        else layer
        for layer, kind in zip(arch.layers, config.layer_types, strict=True)
    )
    return dataclasses.replace(arch, layers=tuple(layers))


def _get_delta_rule(config: Any) -> DeltaRule:
    return DeltaRule(
        heads=config.linear_num_key_heads,
        group_size=config.linear_num_value_heads // config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
    )


def sources(config: Any) -> Sources:
    return add_multimodal_names(llama.sources(config) | get_mixer_sources(config))


def add_multimodal_names(text_sources: Sources) -> Sources:
    """A text model that was saved from a multimodal one keeps its tensors' names."""

    def add_alias(source: Source) -> Source:
        aliases = (
            name.replace("model.", "model.language_model.", 1) for name in (source.name, *source.aliases)
        )
        return dataclasses.replace(source, aliases=(*source.aliases, *aliases))

    return {path: list(map(add_alias, module_sources)) for path, module_sources in text_sources.items()}


def get_mixer_sources(config: Any) -> Sources:
    sizes = _get_delta_rule(config)
    key_width = sizes.heads * sizes.key_dim
    spans = (
        range(key_width),
        range(key_width, 2 * key_width),
        range(2 * key_width, sizes.heads * sizes.channel_count),
    )
    return {
        "blocks.{}.mixer.qkv": [
            *(Source(f"{MIXER}.in_proj_qkv", outputs=span) for span in spans),
            Source(f"{MIXER}.in_proj_z"),
        ],
        "blocks.{}.mixer.decay_projection": [Source(f"{MIXER}.in_proj_b"), Source(f"{MIXER}.in_proj_a")],
        "blocks.{}.mixer.convolution": [Source(f"{MIXER}.conv1d", outputs=span) for span in spans],
        "blocks.{}.mixer.decay_rate": [Source(f"{MIXER}.A_log", bare=True)],
        "blocks.{}.mixer.decay_bias": [Source(f"{MIXER}.dt_bias", bare=True)],
        "blocks.{}.mixer.norm": [Source(f"{MIXER}.norm")],
        "blocks.{}.mixer.out": [Source(f"{MIXER}.out_proj")],
    }
