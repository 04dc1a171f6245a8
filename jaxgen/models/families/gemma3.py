"""The text model within a Gemma 3 checkpoint that also takes images."""

import dataclasses
from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import gemma3_text
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    return gemma3_text.architecture(config.text_config)


def sources(config: Any) -> Sources:
    return {
        path: [_add_prefixes(source) for source in module_sources]
        for path, module_sources in gemma3_text.sources(config.text_config).items()
    }


def _add_prefixes(source: Source) -> Source:
    """Published checkpoints have the first name. transformers' modules, and so adapters, have the second."""
    aliases = source.name.replace("model.", "model.language_model.", 1), f"model.language_model.{source.name}"
    return dataclasses.replace(source, name=f"language_model.{source.name}", aliases=aliases)
