"""gpt-oss: attention sinks, sliding-window layers, and experts with biases and a clamped SwiGLU."""

from typing import Any

from jaxgen.models.architecture import Architecture, ClampedSwiglu, ExpertRouting
from jaxgen.models.families import llama, mixtral
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    arch = llama.like_llama(
        config, window=config.sliding_window, attention_sinks=True, qkv_bias=bias, out_bias=bias
    )
    routing = ExpertRouting(
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        mlp=config.intermediate_size,
        renormalise=True,
        clamp=ClampedSwiglu(config.swiglu_limit, getattr(config, "swiglu_alpha", 1.702)),
    )
    return mixtral.add_experts(arch, routing)


def sources(config: Any) -> Sources:
    def list_experts(name: str, outputs: range | None = None) -> list[Source]:
        return [
            Source(f"model.layers.{{}}.mlp.experts.{name}", transposed=True, outputs=outputs, expert=expert)
            for expert in range(config.num_local_experts)
        ]

    interleaved = range(2 * config.intermediate_size)
    return llama.sources(config) | {
        "blocks.{}.attention.sinks": [Source("model.layers.{}.self_attn.sinks", bare=True)],
        "blocks.{}.experts.router": [Source("model.layers.{}.mlp.router")],
        "blocks.{}.experts.gate": list_experts("gate_up_proj", interleaved[::2]),
        "blocks.{}.experts.up": list_experts("gate_up_proj", interleaved[1::2]),
        "blocks.{}.experts.down": list_experts("down_proj"),
    }
