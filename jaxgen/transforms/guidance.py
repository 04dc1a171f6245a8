"""Classifier-free guidance (Sanchez et al., 2023)."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgen.text.prompts import PromptInput
from jaxgen.transforms.base import History, Logits, ModelTransform, Request


class Guidance(ModelTransform):
    """Extrapolates from the log-probabilities after a negative prompt, past those after the row's own."""

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return None if request.config.guidance_scale == 1 else cls()

    def get_prompt(self, request: Request) -> PromptInput:
        negative_prompt = request.config.negative_prompt
        return request.prompt.token_ids[-1:] if negative_prompt is None else negative_prompt

    def options(self, request: Request) -> dict[str, float]:
        return {"guidance_scale": request.config.guidance_scale}

    def combine_logits(
        self, state: dict[str, Array], logits: Logits, other_logits: Logits, history: History
    ) -> Logits:
        scale = state["guidance_scale"][:, None]
        conditional, unconditional = jax.nn.log_softmax(logits), jax.nn.log_softmax(other_logits)
        guided = unconditional + scale * (conditional - unconditional)
        return jnp.where((scale == 1) | jnp.isneginf(logits), logits, guided)
