"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import llama

sources = llama.sources


def architecture(config: Any) -> Architecture:
    return llama.like_llama(config, window=config.sliding_window)
