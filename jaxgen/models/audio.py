"""Whisper's front end: two convolutions over a spectrogram, on packed tokens of two frames each."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.kernels.operands import Projection
from jaxgen.models.architecture import Architecture
from jaxgen.models.layers import BoundMatmul, create_parameter


class Convolution(nnx.Module):
    def __init__(self, input_width: int, arch: Architecture) -> None:
        self.weight = create_parameter(arch.dtype, (None, arch.embed), (None, input_width), (None, 3))
        self.bias = create_parameter(arch.dtype, (None, arch.embed))

    def __call__(
        self, matmul: BoundMatmul, *neighbours: Float[Array, "tokens inputs"]
    ) -> Float[Array, "tokens embed"]:
        taps = jnp.stack(neighbours, axis=-1).reshape(len(neighbours[0]), -1)
        return matmul(
            taps, Projection(self.weight[...].reshape(-1, taps.shape[1]), self.bias[...]), activation="gelu"
        )


class AudioEmbedding(nnx.Module):
    def __init__(self, arch: Architecture, mel_bins: int) -> None:
        self.first, self.second = Convolution(mel_bins, arch), Convolution(arch.embed, arch)

    def __call__(
        self, frames: Float[Array, "tokens two_frames"], positions: Int[Array, "tokens"], matmul: BoundMatmul
    ) -> Array:
        def shift(values: Array, offset: int) -> Array:  # Zero beyond the ends of a row.
            is_in_row = (jnp.roll(positions, offset) == positions - offset) & (positions >= offset)
            return jnp.where(is_in_row[:, None], jnp.roll(values, offset, axis=0), 0)

        even, odd = jnp.split(frames, 2, axis=-1)
        even, odd = (
            self.first(matmul, shift(odd, 1), even, odd),
            self.first(matmul, even, odd, shift(even, -1)),
        )
        return self.second(matmul, shift(odd, 1), even, odd)
