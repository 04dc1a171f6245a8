"""T5 1.0, T5 1.1 and Flan-T5."""

import dataclasses
from typing import Any

import numpy as np

from jaxgen.cache.spec import UNLIMITED
from jaxgen.kernels.operands import Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    encoder = Architecture(
        vocab_size=config.vocab_size,
        context_length=UNLIMITED,
        embed=config.d_model,
        mlp=config.d_ff,
        heads=config.num_heads,
        kv_heads=config.num_heads,
        head_dim=config.d_kv,
        layers=(Layer(Scoring(1.0, causal=False)),) * config.num_layers,
        norm="rms",
        norm_epsilon=config.layer_norm_epsilon,
        activation=config.dense_act_fn,
        gated=config.is_gated_act,
        tied_head=config.scale_decoder_outputs,  # T5 1.0 both ties and scales; 1.1 does neither.
        relative_buckets=_compute_buckets(config, is_bidirectional=True),
    )
    return dataclasses.replace(
        encoder,
        encoder=encoder,
        layers=(Layer(Scoring(1.0)),) * config.num_decoder_layers,
        relative_buckets=_compute_buckets(config, is_bidirectional=False),
        logit_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )


def _compute_buckets(config: Any, *, is_bidirectional: bool) -> tuple[int, ...]:
    """Returns each relative position's bucket. Half of the buckets are exact, and half logarithmic."""
    max_distance, bucket_count = (
        config.relative_attention_max_distance,
        config.relative_attention_num_buckets // (1 + is_bidirectional),
    )
    distance, exact_count = np.arange(-max_distance, max_distance + 1), bucket_count // 2
    magnitude = np.abs(distance)
    # In float32, as trained: some distances lie on a bucket boundary.
    log_ratio = np.log(np.maximum(magnitude, exact_count).astype(np.float32) / exact_count) / np.float32(
        np.log(max_distance / exact_count)
    )
    bucket = np.where(
        magnitude < exact_count,
        magnitude,
        np.minimum(exact_count + (log_ratio * (bucket_count - exact_count)).astype(int), bucket_count - 1),
    )
    return tuple((bucket + bucket_count * (is_bidirectional & (distance < 0))).tolist())


def sources(config: Any) -> Sources:
    def get_stack_sources(prefix: str, stored: str, mlp_index: int) -> Sources:
        block, layer = f"{prefix}blocks.{{}}", f"{stored}.block.{{}}.layer"
        return {
            f"{prefix}relative": [
                Source(f"{layer.format(0)}.0.SelfAttention.relative_attention_bias", transposed=True)
            ],
            f"{block}.attention_norm": [Source(f"{layer}.0.layer_norm")],
            f"{block}.attention.qkv": [Source(f"{layer}.0.SelfAttention.{part}") for part in "qkv"],
            f"{block}.attention.out": [Source(f"{layer}.0.SelfAttention.o")],
            f"{block}.cross_norm": [Source(f"{layer}.1.layer_norm")],
            f"{block}.cross.query": [Source(f"{layer}.1.EncDecAttention.q")],
            f"{block}.cross.key_value": [Source(f"{layer}.1.EncDecAttention.{part}") for part in "kv"],
            f"{block}.cross.out": [Source(f"{layer}.1.EncDecAttention.o")],
            f"{block}.mlp_norm": [Source(f"{layer}.{mlp_index}.layer_norm")],
            f"{block}.mlp.gate": [Source(f"{layer}.{mlp_index}.DenseReluDense.wi_0")],
            f"{block}.mlp.up": [
                Source(f"{layer}.{mlp_index}.DenseReluDense.{'wi_1' if config.is_gated_act else 'wi'}")
            ],
            f"{block}.mlp.down": [Source(f"{layer}.{mlp_index}.DenseReluDense.wo")],
            f"{prefix}norm": [Source(f"{stored}.final_layer_norm")],
        }

    return {
        "embedding": [Source("shared", aliases=("encoder.embed_tokens", "decoder.embed_tokens"))],
        "head": [Source("lm_head", optional=True)],
        **get_stack_sources("encoder.", "encoder", mlp_index=1),
        **get_stack_sources("", "decoder", mlp_index=2),
    }
