"""Contrastive decoding (Li et al., 2023), with the weight of O'Brien and Lewis (2023)."""

import jax
import jax.numpy as jnp

from jaxgen.errors import JaxgenError
from jaxgen.transforms.base import History, Logits, ModelTransform, PerRow

# It is finite, so that healing or a grammar can still choose a token when no plausible one is allowed.
_IMPLAUSIBLE_PENALTY = 1e4


class ContrastiveDecoding(ModelTransform):
    """Favours the tokens that the row's model, the expert, finds likelier than `model`, the amateur, does."""

    accepts_row_blocks = True
    alpha: float = 0.1  # Tokens below this fraction of the expert's highest probability are implausible.
    beta: float = 0.5  # The weight of the difference.

    def validate(self) -> None:
        if self.model is None or not 0 <= self.alpha <= 1:
            raise JaxgenError("ContrastiveDecoding needs a second `model`, and an `alpha` from 0 to 1.")

    def combine_logits(self, state: PerRow, logits: Logits, other_logits: Logits, history: History) -> Logits:
        expert, amateur = jax.nn.log_softmax(logits), jax.nn.log_softmax(other_logits)
        is_implausible = expert < expert.max(axis=1, keepdims=True) + jnp.log(self.alpha)
        difference = jnp.where(jnp.isneginf(other_logits), 0, expert - amateur)  # It may lack added tokens.
        contrast = jnp.where(is_implausible, -_IMPLAUSIBLE_PENALTY, self.beta * difference)
        return jnp.where(jnp.isneginf(logits), logits, expert + contrast)
