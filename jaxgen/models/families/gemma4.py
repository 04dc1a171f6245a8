"""The text model within a Gemma 4 checkpoint that also takes images and audio."""

import dataclasses
from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import gemma4_text
from jaxgen.models.sources import Sources, nest_language_model

HANDLED_FIELDS = gemma4_text.HANDLED_FIELDS


def architecture(config: Any) -> Architecture:
    return dataclasses.replace(
        gemma4_text.architecture(config.text_config), tied_head=config.tie_word_embeddings
    )


def sources(config: Any) -> Sources:
    return nest_language_model(gemma4_text.sources(config.text_config))
