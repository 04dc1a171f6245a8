"""The text model within a Qwen3.5 checkpoint with experts that also takes images."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import qwen3_5_moe_text
from jaxgen.models.sources import Sources


def architecture(config: Any) -> Architecture:
    return qwen3_5_moe_text.architecture(config.text_config, tied_head=config.tie_word_embeddings)


def sources(config: Any) -> Sources:
    return qwen3_5_moe_text.sources(config.text_config)
