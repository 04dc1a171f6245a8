"""Prompts for Whisper: audio for the encoder, and the language and task for the decoder."""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import fsspec
import numpy as np
import soundfile
import soxr
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from jaxgen.errors import JaxgenError, get_first_line, suggest
from jaxgen.settings.options import GenerationConfig, unwrap_scalar
from jaxgen.text.prompts import EMBEDDED, Prompt, PromptEncoder, PromptInput
from jaxgen.text.sources import get_decoder_start_token

_MULTILINGUAL_VOCAB_SIZE = 51865


@dataclass(frozen=True)
class SpeechEncoder(PromptEncoder):
    """Takes a path, samples at the model's rate, or a mapping with `array` and `sampling_rate`."""

    features: Any = field(kw_only=True)  # transformers' feature extractor.

    def check_options(self, config: GenerationConfig) -> None:
        get_decoder_start_token(config)
        self._get_decoder_prompt(config)

    def encode(self, prompt: PromptInput, config: GenerationConfig, suffix: str = "") -> Prompt:
        samples, rate = self._read_audio(prompt)
        if not len(samples) or not np.isfinite(samples).all():
            raise JaxgenError("The audio is empty, or has samples that are not finite.")
        self._check_duration(len(samples) / rate)
        model_rate = self.features.sampling_rate
        samples = samples if rate == model_rate else soxr.resample(samples, rate, model_rate)
        frames = self.features(samples, sampling_rate=model_rate)["input_features"][0].T
        paired = np.ascontiguousarray(frames, np.float32).reshape(len(frames) // 2, -1)
        source = Prompt([EMBEDDED] * len(paired), embeddings=paired)
        return Prompt(
            [get_decoder_start_token(config)],
            drops_leading_space=True,
            source=source,
            pending_choices=self._get_decoder_prompt(config),
        )

    def _read_audio(self, audio: PromptInput) -> tuple[np.ndarray, float]:
        if isinstance(audio, str | os.PathLike):
            try:
                with fsspec.open(os.fspath(audio), expand=False) as raw, soundfile.SoundFile(raw) as file:
                    self._check_duration(file.frames / file.samplerate)
                    return file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
            except (OSError, soundfile.LibsndfileError) as error:
                reason = getattr(error, "error_string", None) or get_first_line(error)
                raise JaxgenError(
                    f"Cannot read {reprlib.repr(audio)} as WAV, FLAC, Ogg or MP3 audio: {reason}"
                ) from None
        rate = self.features.sampling_rate
        if isinstance(audio, Mapping):
            rate = audio.get("sampling_rate")
            audio = audio.get("array")
        samples = np.asarray(audio)
        rate = unwrap_scalar(rate)
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 1 <= rate < math.inf:
            raise JaxgenError(f"`sampling_rate` must be a positive number, got {reprlib.repr(rate)}.")
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise JaxgenError(
                f"Audio must be a path, one channel of floats at {self.features.sampling_rate:,} Hz, or a "
                "mapping with such an `array` and its `sampling_rate`, "
                f"got {samples.dtype}{list(samples.shape)}."
            )
        return samples.astype(np.float32), rate

    def _check_duration(self, seconds: float) -> None:
        if seconds > self.features.chunk_length:
            raise JaxgenError(
                f"The audio lasts {seconds:.2f} s, "
                f"but the model's limit is {self.features.chunk_length} s. "
                "Split it, at pauses if you can."
            )

    def _get_decoder_prompt(self, config: GenerationConfig) -> tuple[tuple[int, ...], ...]:
        name = (config.language or "").lower().strip("<|>")
        code, ids = TO_LANGUAGE_CODE.get(name, name), self._marker_ids
        if self.vocab_size < _MULTILINGUAL_VOCAB_SIZE:
            if code not in ("", "en") or config.task == "translate":
                raise JaxgenError(
                    "This model is English-only, "
                    f"got `language` {config.language!r} and `task` {config.task!r}."
                )
            return ((ids["notimestamps"],),)
        languages = {code: ids[code] for code in LANGUAGES if code in ids}
        if code and code not in languages:
            raise JaxgenError(
                f"This model has no `language` {config.language!r}.{suggest(name, TO_LANGUAGE_CODE)}"
            )
        language_ids = (languages[code],) if code else tuple(languages.values())
        return language_ids, (ids[config.task or "transcribe"],), (ids["notimestamps"],)

    @cached_property
    def _marker_ids(self) -> dict[str, int]:
        return {self.vocabulary.pieces[token].decode().strip("<|>"): token for token in self.vocabulary.added}
