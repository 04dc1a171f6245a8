"""Rotary position embeddings (RoPE), with linear, proportional, Llama 3, YaRN and LongRoPE scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxgen.cache.tokens import Tokens
from jaxgen.errors import JaxgenError
from jaxgen.kernels.operands import Rotation


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    short_context: int | None = None  # A longer row takes `long_frequencies`, at all its positions.
    long_frequencies: tuple[float, ...] = ()

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_dim: int, max_position_count: int) -> Self:
        """Reads a transformers config's `rope_parameters` and `max_position_embeddings`."""
        rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
        frequencies = parameters["rope_theta"] ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
        original_length, factor = _get_scaling(parameters, max_position_count)
        attention_factor = parameters.get("attention_factor")

        def interpolate(unscaled_share: np.ndarray | float) -> tuple[float, ...]:
            return tuple((frequencies * (unscaled_share + (1 - unscaled_share) / factor)).tolist())

        match parameters["rope_type"]:
            case "default":
                return cls(interpolate(1))
            case "linear":
                return cls(interpolate(0))
            case "proportional":  # A whole head's frequencies, of which only the highest are kept.
                indices = np.arange(0, head_dim, 2)
                frequencies = parameters["rope_theta"] ** -(indices / head_dim) / parameters.get("factor", 1)
                return cls(tuple(np.where(indices + 1 < rotary_dim, frequencies, 0).tolist()))
            case "llama3":
                band = parameters["low_freq_factor"], parameters["high_freq_factor"]
                return cls(interpolate(np.interp(original_length * frequencies / (2 * np.pi), band, (0, 1))))
            case "yarn":
                return cls(
                    interpolate(_compute_yarn_ramp(parameters, rotary_dim, original_length)),
                    attention_factor or _compute_yarn_attention_factor(parameters, factor),
                )
            case "longrope":
                short, long = (
                    tuple((frequencies / parameters[f"{kind}_factor"]).tolist()) for kind in ("short", "long")
                )
                default_factor = math.sqrt(1 + math.log(max(factor, 1), original_length))
                return cls(short, attention_factor or default_factor, original_length, long)
        raise JaxgenError(f"The config's `rope_type` {parameters['rope_type']!r} is not supported.")

    def compute_rotation(self, tokens: Tokens) -> Rotation:
        frequencies = jnp.float32(np.array(self.frequencies))
        if self.short_context and tokens.lengths is not None:
            is_long = tokens.lengths[:, None] > self.short_context
            frequencies = jnp.where(is_long, np.array(self.long_frequencies, np.float32), frequencies)
        angles = tokens.positions[:, None] * frequencies
        return Rotation(self.attention_factor * jnp.cos(angles), self.attention_factor * jnp.sin(angles))


def compute_context_length(parameters: Mapping[str, Any], max_position_count: int) -> int:
    """Users turn YaRN on by adding it to a config, whose `max_position_embeddings` stays as it was."""
    if parameters["rope_type"] != "yarn":
        return max_position_count
    return max(max_position_count, round(math.prod(_get_scaling(parameters, max_position_count))))


def _get_scaling(parameters: Mapping[str, Any], max_position_count: int) -> tuple[int, float]:
    """Returns the context length in pretraining, and the factor that extends it."""
    original_length = parameters.get("original_max_position_embeddings", max_position_count)
    return original_length, parameters.get("factor") or max_position_count / original_length


def _compute_yarn_ramp(parameters: Mapping[str, Any], rotary_dim: int, original_length: int) -> np.ndarray:
    """Returns 1 for a frequency with many periods in `original_length`, and 0 for one with few."""
    first, last = (
        rotary_dim / 2 * math.log(original_length / (2 * math.pi * period_count), parameters["rope_theta"])
        for period_count in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
    )
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return np.interp(np.arange(rotary_dim // 2), (first, max(last, first + 1e-3)), (1, 0))


def _compute_yarn_attention_factor(parameters: Mapping[str, Any], factor: float) -> float:
    mscale, mscale_all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        return compute_yarn_magnitude(factor, mscale) / compute_yarn_magnitude(factor, mscale_all_dim)
    return compute_yarn_magnitude(factor)


def compute_yarn_magnitude(factor: float, mscale: float = 1) -> float:
    """Returns the factor by which YaRN scales queries and keys."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))
