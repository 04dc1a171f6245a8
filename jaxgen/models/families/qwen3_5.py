"""The text model within a Qwen3.5 checkpoint that also takes images."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import qwen3_5_text
from jaxgen.models.sources import Sources


def architecture(config: Any) -> Architecture:
    return qwen3_5_text.architecture(config.text_config, tied_head=config.tie_word_embeddings)


def sources(config: Any) -> Sources:
    return qwen3_5_text.sources(config.text_config)
