"""Records log-probabilities for each chosen token."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxgen.transforms.base import Request, round_capacity, static
from jaxgen.transforms.sampling import compute_top_k


class LogprobRecorder(struct.PyTreeNode):
    model: bool = static(False)
    sampler: bool = static(False)
    top: int = static(0)

    @classmethod
    def create_for(cls, request: Request) -> Self:
        config = request.config
        return cls(
            config.logprobs,
            config.sampler_logprobs,
            config.top_logprobs and round_capacity(config.top_logprobs, 4),
        )

    def create_buffers(self, shape: tuple[int, ...]) -> dict[str, Array]:
        notes = {
            name: jnp.zeros(shape)
            for name, is_enabled in (("logprobs", self.model), ("sampler_logprobs", self.sampler))
            if is_enabled
        }
        if self.top:
            notes |= {
                "top_logprobs": jnp.zeros((*shape, self.top)),
                "top_ids": jnp.zeros((*shape, self.top), int),
            }
        return notes

    def record_logprobs(
        self, logprobs: Float[Array, "rows vocab"], rows: Int[Array, "picks"], tokens: Int[Array, "picks"]
    ) -> dict[str, Array]:
        notes = {"logprobs": logprobs[rows, tokens]} if self.model else {}
        if self.top:
            values, ids = compute_top_k(logprobs, self.top)
            notes |= {"top_logprobs": values[rows], "top_ids": ids[rows]}
        return notes
