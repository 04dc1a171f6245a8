"""GLM-4.5 to 4.7: Llama's attention with partial RoPE, and DeepSeek-V3's mixture of experts."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import deepseek_v3, llama

sources = deepseek_v3.get_expert_sources


def architecture(config: Any) -> Architecture:
    arch = llama.like_llama(config, head_norm=config.use_qk_norm, qkv_bias=config.attention_bias)
    return deepseek_v3.add_experts(arch, config)
