"""`thinking_token_budget`: forces the closing marker once a thought has used its tokens."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxgen.text.responses.formats import REASONING_FORMATS, ReasoningFormat
from jaxgen.text.responses.reasoning import Phase
from jaxgen.text.vocabulary import Vocabulary
from jaxgen.transforms.base import History, Logits, Request, Stage, Transform, match_ids, pad_ids


def _join_markup(reasoning: ReasoningFormat) -> bytes:
    return (reasoning.opening + reasoning.closing + reasoning.separator + reasoning.answer_header).encode()


_DONE = max(len(_join_markup(reasoning)) for reasoning in REASONING_FORMATS.values())


class _State(NamedTuple):
    markup: Int[Array, "rows positions"]  # The bytes of all the markers, in their order.
    forced_ids: Int[Array, "rows positions"]  # The token that continues `markup` at each position, or -1.
    thought_start: Int[Array, "rows"]  # The positions of the closing marker.
    thought_end: Int[Array, "rows"]
    position: Int[Array, "rows"]  # In `markup`. It rests at `thought_start` during the thought.
    remaining_tokens: Int[Array, "rows"]


class ThinkingBudget(Transform):
    """Matches the markers on bytes, so they may be one token each or several."""

    stage = Stage.FORCE

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        parser = request.prompt.response_parser
        can_think = parser and parser.phase in (Phase.START, Phase.THOUGHT)
        return cls() if can_think and request.config.thinking_token_budget is not None else None

    def options(self, request: Request) -> dict[str, Any]:
        parser, budget = request.prompt.response_parser, request.config.thinking_token_budget
        markers = pad_ids((), _DONE + 1), pad_ids((), _DONE + 1), 0, 0, _DONE
        if parser and (reasoning := parser.format.reasoning) and self.create_for(request):
            start = len(reasoning.opening.encode())
            markers = (
                pad_ids(_join_markup(reasoning), _DONE + 1),
                _list_forced_ids(reasoning, request.vocabulary, parser.expects_calls),
                start,
                start + len(reasoning.closing.encode()),
                start if parser.phase is Phase.THOUGHT else 0,
            )
        return {"_markers": markers, "thinking_token_budget": budget or 0}

    def start(self, options: dict[str, Any], history: History) -> _State:
        return _State._make((*options["_markers"], options["thinking_token_budget"]))

    def apply(self, state: _State, logits: Logits, history: History) -> Logits:
        forced_id = jnp.take_along_axis(state.forced_ids, state.position[:, None], axis=1)
        is_forced = (forced_id >= 0) & ((state.remaining_tokens <= 0) & ~history.is_in_prompt)[:, None]
        return jnp.where(is_forced, jnp.where(match_ids(forced_id, logits), 0, -jnp.inf), logits)

    def update(self, state: _State, token: Int[Array, "rows"], history: History) -> _State:
        rows, piece = jnp.arange(len(token)), history.table.pieces[token]
        size = jnp.where(state.position < _DONE, history.table.sizes[token], 0)

        def is_thinking(position: Int[Array, "rows"]) -> Array:
            return (state.thought_start <= position) & (position < state.thought_end)

        def read_byte(index: Int[Array, ""], position: Int[Array, "rows"]) -> Int[Array, "rows"]:
            byte = piece[:, index]
            restart = state.thought_start + (byte == state.markup[rows, state.thought_start])
            is_leading_space = (position == 0) & (byte <= ord(" "))
            mismatch = jnp.where(is_thinking(position), restart, jnp.where(is_leading_space, 0, _DONE))
            advanced = jnp.where(byte == state.markup[rows, position], position + 1, mismatch)
            return jnp.where((history.healing_byte_count <= index) & (index < size), advanced, position)

        return state._replace(
            position=jax.lax.fori_loop(0, size.max(), read_byte, state.position),
            remaining_tokens=state.remaining_tokens - (is_thinking(state.position) & history.is_new(token)),
        )


@functools.lru_cache(16)
def _list_forced_ids(reasoning: ReasoningFormat, vocabulary: Vocabulary, expects_calls: bool) -> np.ndarray:
    """Returns the token to force at each position of the markup: the longest one that continues it."""
    separator = "" if reasoning.is_separator_optional else reasoning.separator
    text = (reasoning.closing + separator + ("" if expects_calls else reasoning.answer_header)).encode()
    candidates = {piece: token for token, piece in enumerate(vocabulary.pieces) if piece and piece in text}
    ids = [
        candidates.get(max(filter(text[index:].startswith, candidates), key=len, default=b""), -1)
        for index in range(len(text))
    ]
    if (closing := reasoning.closing.encode()) in candidates:  # The model knows only this spelling.
        ids[: len(closing)] = [candidates[closing]] * len(closing)
    return pad_ids([-1] * len(reasoning.opening.encode()) + ids, _DONE + 1)
