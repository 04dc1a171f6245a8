"""GPT-2."""

from typing import Any

from jaxgen.kernels.operands import Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return Architecture(
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        embed=config.n_embd,
        mlp=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        layers=tuple(
            Layer(Scoring(scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale))
            for layer in range(config.n_layer)
        ),
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        activation=config.activation_function,
        gated=False,
        learned_positions=True,
        tied_head=config.tie_word_embeddings,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def sources(config: Any) -> Sources:
    width = config.hidden_size
    return {
        "embedding": [Source("transformer.wte")],
        "positions": [Source("transformer.wpe")],
        "blocks.{}.attention_norm": [Source("transformer.h.{}.ln_1")],
        "blocks.{}.attention.qkv": [
            Source("transformer.h.{}.attn.c_attn", transposed=True, outputs=range(start, start + width))
            for start in (0, width, 2 * width)
        ],
        "blocks.{}.attention.out": [Source("transformer.h.{}.attn.c_proj", transposed=True)],
        "blocks.{}.mlp_norm": [Source("transformer.h.{}.ln_2")],
        "blocks.{}.mlp.up": [Source("transformer.h.{}.mlp.c_fc", transposed=True)],
        "blocks.{}.mlp.down": [Source("transformer.h.{}.mlp.c_proj", transposed=True)],
        "norm": [Source("transformer.ln_f")],
        "head": [Source("lm_head")],
    }
