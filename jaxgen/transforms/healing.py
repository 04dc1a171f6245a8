"""Token healing: the model generates the bytes that were removed from the end of its prompt."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen.transforms.base import History, Logits, Request, Stage, Transform, pad_ids, round_capacity, static


class _HealingState(NamedTuple):
    removed_bytes: Int[Array, "rows width"]
    size: Int[Array, "rows"]


class Healing(Transform):
    """While healed bytes remain, allows only the tokens that start with them or are a prefix of them."""

    stage = Stage.MASK
    width: int = static(32)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return (
            cls(round_capacity(len(request.prompt.healed_bytes), cls.width))
            if request.prompt.healed_bytes
            else None
        )

    def options(self, request: Request) -> tuple:
        return pad_ids(request.prompt.healed_bytes, self.width), len(request.prompt.healed_bytes)

    def start(self, options: tuple[Array, Array], history: History) -> _HealingState:
        return _HealingState(*options)

    def apply(self, state: _HealingState, logits: Logits, history: History) -> Logits:
        table, remaining = history.table, history.healing_byte_count

        def compare_byte(
            index: Int[Array, ""], allowed: Bool[Array, "rows vocab"]
        ) -> Bool[Array, "rows vocab"]:
            expected = jnp.take_along_axis(
                state.removed_bytes, (state.size - remaining + index)[:, None], axis=1, mode="clip"
            )
            return allowed & (
                (index >= remaining[:, None]) | (index >= table.sizes) | (table.pieces[:, index] == expected)
            )

        # Healing lasts a step or two, so this loop nearly always has no iteration.
        allowed = jax.lax.fori_loop(
            0, remaining.max(), compare_byte, (remaining == 0)[:, None] | ~table.special
        )
        return jnp.where(allowed, logits, -jnp.inf)
