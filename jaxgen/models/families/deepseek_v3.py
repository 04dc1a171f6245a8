"""DeepSeek-V3 and R1: multi-head latent attention, group-limited routing and a shared expert."""

from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.models.architecture import Architecture, ExpertRouting, GroupLimit, LatentSizes
from jaxgen.models.families import llama, mixtral
from jaxgen.models.rope import compute_yarn_magnitude
from jaxgen.models.sources import SKIPPED, Source, Sources

# transformers ignores these fields, but the code that is published with such checkpoints does not.
_REQUIRED_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_ATTENTION_NAMES = {
    "query_down": "q_a_proj",
    "query_norm": "q_a_layernorm",
    "latent_down": "kv_a_proj_with_mqa",
    "latent_norm": "kv_a_layernorm",
    "latent_up": "kv_b_proj",
}


def architecture(config: Any) -> Architecture:
    sizes = LatentSizes(
        query_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        key_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        is_rope_interleaved=config.rope_interleave,
    )
    scale, rope = (sizes.key_dim + sizes.rope_dim) ** -0.5, config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= compute_yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    bias, width = config.attention_bias, sizes.rank + sizes.rope_dim
    arch = llama.like_llama(
        config, scale=scale, latent=sizes, kv_heads=1, head_dim=width, qkv_bias=bias, out_bias=bias
    )
    return add_experts(arch, config)


def add_experts(arch: Architecture, config: Any) -> Architecture:
    for name, required in _REQUIRED_VALUES.items():
        if (value := getattr(config, name, required)) != required:
            raise JaxgenError(f"The config's `{name}` is {value!r}, but only {required!r} is supported.")
    routing = ExpertRouting(
        experts=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        mlp=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        group_limit=GroupLimit(config.n_group, config.topk_group),
        shared_mlp=config.moe_intermediate_size * config.n_shared_experts,
    )
    return mixtral.add_experts(arch, routing, dense_layers=range(config.first_k_dense_replace))


def sources(config: Any) -> Sources:
    names = _ATTENTION_NAMES | {"query_up": "q_b_proj" if config.q_lora_rank else "q_proj"}
    return get_expert_sources(config) | {
        f"blocks.{{}}.attention.{module}": [Source(f"model.layers.{{}}.self_attn.{name}")]
        for module, name in names.items()
    }


def get_expert_sources(config: Any) -> Sources:
    """Layers for multi-token prediction follow the model's own, and are skipped."""
    extra_layers = range(getattr(config, "num_nextn_predict_layers", 1))
    return {
        **mixtral.get_expert_sources(
            config, "mlp", config.n_routed_experts, gate="gate_proj", up="up_proj", down="down_proj"
        ),
        **mixtral.get_mlp_sources("blocks.{}.shared_mlp", "model.layers.{}.mlp.shared_experts"),
        "blocks.{}.experts.selection_bias": [
            Source("model.layers.{}.mlp.gate.e_score_correction_bias", bare=True)
        ],
        SKIPPED: [Source(f"model.layers.{config.num_hidden_layers + index}") for index in extra_layers],
    }
