"""BART."""

import dataclasses
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.kernels.operands import Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.sources import Source, Sources

_POSITION_OFFSET = 2  # The first rows of the stored position embedding are unused.


def architecture(config: Any) -> Architecture:
    if not config.tie_word_embeddings:
        raise JaxgenError("The config sets `tie_word_embeddings` to false, which is not supported for BART.")
    shared = {"context_length": config.max_position_embeddings, "norm_position": "after_sum"}
    scale = config.d_model**0.5 if config.scale_embedding else 1.0
    return create_stack(
        config,
        "decoder",
        encoder=create_stack(config, "encoder", **shared),
        token_scale=scale,
        head_bias=True,
        **shared,
    )


def create_stack(config: Any, name: str, *, context_length: int, **changes: Any) -> Architecture:
    """`name` is `encoder` or `decoder`."""
    heads = getattr(config, f"{name}_attention_heads")
    scoring = Scoring((config.d_model // heads) ** -0.5, causal=name == "decoder")
    arch = Architecture(
        vocab_size=config.vocab_size,
        context_length=context_length,
        embed=config.d_model,
        mlp=getattr(config, f"{name}_ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_dim=config.d_model // heads,
        layers=(Layer(scoring),) * getattr(config, f"{name}_layers"),
        norm="layer",
        norm_epsilon=1e-5,
        activation=config.activation_function,
        gated=False,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return dataclasses.replace(arch, **changes)


def sources(config: Any) -> Sources:
    positions = range(_POSITION_OFFSET, _POSITION_OFFSET + config.max_position_embeddings)
    head_bias = Source("final_logits_bias", transposed=True, optional=True, bare=True)
    return get_stack_sources(norm="layernorm_embedding", positions=positions) | {
        "head": [Source("lm_head")],
        "head_bias": [head_bias],
    }


def get_stack_sources(*, norm: str, positions: range | None = None) -> Sources:
    def get_projections(module: str, parts: str) -> list[Source]:
        # A key's bias changes no softmax, and Whisper has none.
        return [Source(f"{module}.{part}_proj", optional=part == "k") for part in parts]

    sources = {
        "embedding": [
            Source("model.shared", aliases=("model.decoder.embed_tokens", "model.encoder.embed_tokens"))
        ]
    }
    for prefix, stored in (("encoder.", "model.encoder"), ("", "model.decoder")):
        block, layer = f"{prefix}blocks.{{}}", f"{stored}.layers.{{}}"
        sources |= {
            f"{prefix}positions": [Source(f"{stored}.embed_positions", outputs=positions)],
            f"{block}.attention_norm": [Source(f"{layer}.self_attn_layer_norm")],
            f"{block}.attention.qkv": get_projections(f"{layer}.self_attn", "qkv"),
            f"{block}.attention.out": [Source(f"{layer}.self_attn.out_proj")],
            f"{block}.cross_norm": [Source(f"{layer}.encoder_attn_layer_norm")],
            f"{block}.cross.query": get_projections(f"{layer}.encoder_attn", "q"),
            f"{block}.cross.key_value": get_projections(f"{layer}.encoder_attn", "kv"),
            f"{block}.cross.out": [Source(f"{layer}.encoder_attn.out_proj")],
            f"{block}.mlp_norm": [Source(f"{layer}.final_layer_norm")],
            f"{block}.mlp.up": [Source(f"{layer}.fc1")],
            f"{block}.mlp.down": [Source(f"{layer}.fc2")],
            f"{prefix}norm": [Source(f"{stored}.{norm}")],
        }
    return sources
