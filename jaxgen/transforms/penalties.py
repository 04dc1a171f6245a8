"""Penalties on tokens that a row already holds. None applies during token healing."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen.settings.options import MAX_COUNT
from jaxgen.transforms.base import (
    History,
    Logits,
    Request,
    Transform,
    pad_ids,
    round_capacity,
    scatter_mask,
    static,
)


def _apply_penalty(
    logits: Logits, where: Bool[Array, "rows vocab"], penalty: Float[Array, "rows"], history: History
) -> Logits:
    penalty = jnp.where(history.is_in_prompt, 1, penalty)[:, None]
    return jnp.where(where, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


class _RepetitionState(NamedTuple):
    penalty: Float[Array, "rows"]
    ignores_all: Bool[Array, "rows"]
    seen: Bool[Array, "rows vocab"]


class RepetitionPenalty(Transform):
    """Shrinks the logit of each distinct id in the history, which can leave out the prompt or its start."""

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return cls() if request.config.repetition_penalty != 1 else None

    def options(self, request: Request) -> dict[str, float]:
        ignored = request.config.prompt_ignore_length
        return {
            "repetition_penalty": request.config.repetition_penalty,
            "prompt_ignore_length": MAX_COUNT if ignored == "all" else ignored,
        }

    def start(self, options: dict[str, Array], history: History) -> _RepetitionState:
        ignored = options["prompt_ignore_length"]
        rank = (history.tokens >= 0).cumsum(axis=1)  # Embeddings are not tokens.
        ignores_all = ignored > rank[jnp.arange(len(rank)), history.length - 1]
        return _RepetitionState(
            options["repetition_penalty"], ignores_all, history.holds(rank > ignored[:, None])
        )

    def apply(self, state: _RepetitionState, logits: Logits, history: History) -> Logits:
        return _apply_penalty(logits, state.seen, state.penalty, history)

    def update(
        self, state: _RepetitionState, token: Int[Array, "rows"], history: History
    ) -> _RepetitionState:
        # A token of only healed bytes is prompt, and counts when the token that it replaces would have.
        counts = history.is_new(token) | ~state.ignores_all
        return state._replace(seen=state.seen.at[jnp.arange(len(token)), token].max(counts))


class InputPenalty(Transform):
    """`encoder_repetition_penalty`: favours the encoder's input, or the prompt if there is no encoder."""

    count: int = static(256)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        if request.config.encoder_repetition_penalty == 1:
            return None
        return cls(round_capacity(len(_get_input_ids(request)), cls.count))

    def options(self, request: Request) -> dict[str, Any]:
        penalty = request.config.encoder_repetition_penalty
        return {
            "encoder_repetition_penalty": penalty,
            "ids": pad_ids(_get_input_ids(request) if penalty != 1 else [], self.count),
        }

    def start(self, options: dict[str, Array], history: History) -> tuple[Array, Array]:
        return scatter_mask(options["ids"], len(history.table.sizes)), 1 / options[
            "encoder_repetition_penalty"
        ]

    def apply(self, state: tuple[Array, Array], logits: Logits, history: History) -> Logits:
        return _apply_penalty(logits, *state, history)


def _get_input_ids(request: Request) -> set[int]:
    return set((request.prompt.source or request.prompt).token_ids)


class _CountState(NamedTuple):
    presence: Float[Array, "rows"]
    frequency: Float[Array, "rows"]
    counts: Int[Array, "rows vocab"]


class CountPenalty(Transform):
    """The presence and frequency penalties. They count generated tokens only, so none during healing."""

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return cls() if request.config.presence_penalty or request.config.frequency_penalty else None

    def options(self, request: Request) -> dict[str, float]:
        return {name: getattr(request.config, name) for name in ("presence_penalty", "frequency_penalty")}

    def start(self, options: dict[str, Array], history: History) -> _CountState:
        counts = jnp.zeros((len(history.length), len(history.table.sizes)), jnp.int32)
        return _CountState(options["presence_penalty"], options["frequency_penalty"], counts)

    def apply(self, state: _CountState, logits: Logits, history: History) -> Logits:
        return logits - state.presence[:, None] * (state.counts > 0) - state.frequency[:, None] * state.counts

    def update(self, state: _CountState, token: Int[Array, "rows"], history: History) -> _CountState:
        return state._replace(
            counts=state.counts.at[jnp.arange(len(token)), token].add(history.is_new(token))
        )
