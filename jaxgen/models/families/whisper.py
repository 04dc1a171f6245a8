"""Whisper: BART's layers with pre-norm, and an encoder that takes a spectrogram."""

from typing import Any

from jaxgen.models.architecture import Architecture
from jaxgen.models.families import bart
from jaxgen.models.sources import Source, Sources


def architecture(config: Any) -> Architecture:
    encoder = bart.create_stack(
        config, "encoder", context_length=config.max_source_positions, mel_bins=config.num_mel_bins
    )
    return bart.create_stack(config, "decoder", context_length=config.max_target_positions, encoder=encoder)


def sources(config: Any) -> Sources:
    return bart.get_stack_sources(norm="layer_norm") | {
        "audio.first": [Source("model.encoder.conv1")],
        "audio.second": [Source("model.encoder.conv2")],
        "head": [Source("proj_out")],
    }
