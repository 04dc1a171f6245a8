"""Length limits, EOS and forced tokens."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen.transforms.base import (
    Finish,
    History,
    Logits,
    Request,
    Stage,
    Transform,
    match_ids,
    pad_ids,
    round_capacity,
    static,
)


class MaxLength(Transform):
    """Ends a row at its limit on new tokens, or at the end of the context."""

    stage = Stage.FINISH
    reason = Finish.LENGTH

    def options(self, request: Request) -> dict[str, int]:
        return {"max_new_tokens": request.max_new_tokens, "_max_length": request.max_length}

    def finished(self, state: dict[str, Array], history: History) -> Bool[Array, "rows"]:
        max_length = jnp.minimum(state["_max_length"], history.tokens.shape[1])
        return (history.generated >= state["max_new_tokens"]) | (history.length >= max_length)


class EndOfSequence(Transform):
    """Ends a row on any of its EOS ids, unless the limit forced that token."""

    stage = Stage.FINISH
    reason = Finish.EOS
    count: int = static(4)

    @classmethod
    def create_for(cls, request: Request) -> Self:
        return cls(round_capacity(len(request.config.eos_token_id or ()), cls.count))

    def options(self, request: Request) -> dict[str, Any]:
        return {
            "_ids": pad_ids(request.config.eos_token_id or (), self.count),
            "_is_forced": bool(request.config.forced_eos_token_id),
            "max_new_tokens": request.max_new_tokens,
        }

    def finished(self, state: dict[str, Array], history: History) -> Bool[Array, "rows"]:
        is_eos = (state["_ids"] == history.last[:, None]).any(axis=1)
        is_forced = state["_is_forced"] & (history.generated == state["max_new_tokens"])
        return is_eos & (history.generated > 0) & ~is_forced


class MinLength(Transform):
    """Masks EOS until a row has its minimum of new tokens."""

    stage = Stage.MASK
    count: int = static(4)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return cls(EndOfSequence.create_for(request).count) if request.min_new_tokens else None

    def options(self, request: Request) -> tuple:
        return pad_ids(request.config.eos_token_id or (), self.count), request.min_new_tokens

    def apply(self, state: tuple[Array, Array], logits: Logits, history: History) -> Logits:
        ids, minimum = state
        return jnp.where(
            match_ids(jnp.where((history.generated < minimum)[:, None], ids, -1), logits), -jnp.inf, logits
        )


class ForcedTokens(Transform):
    """Forces BOS after a prompt of one token, and EOS at the limit. Either overrides every mask."""

    stage = Stage.FORCE
    count: int = static(4)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        eos = request.config.forced_eos_token_id or ()
        return (
            cls(round_capacity(len(eos), cls.count))
            if eos or request.config.forced_bos_token_id is not None
            else None
        )

    def options(self, request: Request) -> dict[str, Any]:
        bos, eos = request.config.forced_bos_token_id, request.config.forced_eos_token_id or ()
        return {
            "_bos": pad_ids([] if bos is None else [bos], self.count),
            "_eos": pad_ids(eos, self.count),
            "max_new_tokens": request.max_new_tokens,
        }

    def apply(self, state: dict[str, Array], logits: Logits, history: History) -> Logits:
        bos, eos, limit = state["_bos"], state["_eos"], state["max_new_tokens"]
        ids = jnp.where((history.length == 1)[:, None], bos, -1)
        ids = jnp.where((history.generated == limit - 1)[:, None] & (eos[:, :1] >= 0), eos, ids)
        is_forced = (ids[:, 0] >= 0) & ~history.is_in_prompt
        return jnp.where(is_forced[:, None], jnp.where(match_ids(ids, logits), 0, -jnp.inf), logits)


class PromptChoice(Transform):
    """Completes a prompt greedily, from given candidates for each position: Whisper's language detection."""

    stage = Stage.FORCE
    steps: int = static(4)
    count: int = static(128)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        choices = request.prompt.pending_choices
        return (
            cls(round_capacity(len(choices), cls.steps), round_capacity(max(map(len, choices)), cls.count))
            if choices
            else None
        )

    def options(self, request: Request) -> np.ndarray:
        choices = request.prompt.pending_choices
        return np.stack(
            [pad_ids(ids, self.count) for ids in [()] * (self.steps - len(choices)) + list(choices)]
        )

    def apply(self, state: Int[Array, "rows steps count"], logits: Logits, history: History) -> Logits:
        rows = jnp.arange(len(logits))
        ids = state[rows, jnp.minimum(history.generated, -1)]
        best = ids[rows, jnp.where(ids >= 0, logits[rows[:, None], ids], -jnp.inf).argmax(axis=1)]
        forced = jnp.where(match_ids(best[:, None], logits), 0, -jnp.inf)
        return jnp.where((history.generated < 0)[:, None], forced, logits)
