"""The text model of Gemma 4 12B: Gemma 4 without experts or per-layer embeddings."""

from typing import Any

from jaxgen.models.families import gemma4
from jaxgen.models.sources import SKIPPED, Source, Sources

HANDLED_FIELDS = gemma4.HANDLED_FIELDS
architecture = gemma4.architecture


def sources(config: Any) -> Sources:
    base = gemma4.sources(config)
    return base | {SKIPPED: [*base[SKIPPED], Source("model.vision_embedder")]}
