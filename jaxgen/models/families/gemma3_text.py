"""Gemma 3: Gemma 2 with normalised queries and keys, and RoPE parameters for each layer type."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import gemma2

sources = gemma2.sources


def architecture(config: Any) -> Architecture:
    return gemma2.like_gemma(config, head_norm=True)
