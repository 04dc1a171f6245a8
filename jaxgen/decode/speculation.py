"""Speculative decoding: drafts each row's next tokens, and verifies them against the ordinary choice."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.kinds import RecurrentState
from jaxgen.cache.paged import Cache
from jaxgen.cache.spec import ModelSpec
from jaxgen.cache.tokens import Tokens
from jaxgen.decode.rows import Progress, Rows, advance_rows, select_rows
from jaxgen.errors import JaxgenError
from jaxgen.models.protocol import Model
from jaxgen.transforms.base import Logits, TokenTable
from jaxgen.transforms.rules import Rules

type DraftTokens = Int[Array, "rows draft_tokens"]  # -1 after a row's last one.

_MAX_MATCH_LENGTH = 8


class Drafted(struct.PyTreeNode):
    """A model with a smaller one that drafts for it. Their layers share pages, and a prefill fills both."""

    target: Model
    draft: Model

    @property
    def spec(self) -> ModelSpec:
        if any(isinstance(kind, RecurrentState) for kind in self.draft.spec.layer_caches):
            raise JaxgenError(
                "`draft_model` has recurrent layers, whose state cannot be rolled back to a rejected token. "
                "Use a draft model with only attention layers, or `speculation=True` without one."
            )
        return dataclasses.replace(self.target.spec, draft=self.draft.spec)

    def __call__(self, tokens: Tokens, cache: Cache) -> tuple[Any, Cache]:
        count = self.target.spec.layers
        hidden, own = self.target(tokens, cache.replace(layers=cache.layers[:count]))
        cache = cache.replace(layers=own.layers + cache.layers[count:])
        return hidden, cache if tokens.rows is None else self.run_draft(tokens, cache)[1]

    def logits(self, hidden: Any) -> Float[Array, "tokens vocab"]:
        return self.target.logits(hidden)

    def run_draft(self, tokens: Tokens, cache: Cache) -> tuple[Any, Cache]:
        count = self.target.spec.layers
        hidden, own = self.draft(tokens.replace(embeddings=None), cache.replace(layers=cache.layers[count:]))
        return hidden, cache.replace(layers=cache.layers[:count] + own.layers)


def look_up_ngrams(progress: Progress, count: int, *, is_selective: bool) -> DraftTokens:
    """Prompt lookup decoding: drafts what followed the latest of the longest earlier matches of a row's end.

    If `is_selective`, a shorter match drafts fewer tokens. That suits kernels for which padding is free.
    """
    tokens, last = progress.tokens, progress.length[:, None] - 1
    index = jnp.arange(tokens.shape[1])
    matches, score = index < last, index
    for back in range(_MAX_MATCH_LENGTH):
        suffix_token = jnp.take_along_axis(tokens, last - back, axis=1)
        matches &= (jnp.roll(tokens, back, axis=1) == suffix_token) & (index >= back)
        score += matches * len(index)
    match_length, found = divmod(jnp.where(index < last, score, 0).max(axis=1, keepdims=True), len(index))
    # A match near the end runs into its own draft tokens, so a loop continues.
    sources = found + 1 + jnp.arange(count) % jnp.maximum(last - found, 1)
    draft = jnp.maximum(jnp.take_along_axis(tokens, sources, axis=1), 0)
    if not is_selective:
        return draft
    # Each further running row makes a step less bound by memory, and so a draft token dearer.
    limit = match_length - (progress.running.sum() + 1) // 2
    return jnp.where(jnp.arange(count) < limit, draft, -1)


def verify_draft_tokens(
    rules: Rules,
    table: TokenTable,
    rows: Rows,
    get_logits: Callable[[Array], list[Logits]],
    draft: DraftTokens,
) -> Rows:
    """Takes ordinary steps on logits that were computed ahead, while each row's draft tokens are right."""
    draft = jnp.pad(draft, ((0, 0), (0, 1)), constant_values=-1)

    def take_step(carry: tuple[Int[Array, ""], Bool[Array, "rows"], Rows]) -> tuple:
        index, is_matching, rows = carry
        rows = select_rows(is_matching, advance_rows(rules, table, rows, *get_logits(index)), rows)
        is_matching &= rows.progress.running & (rows.progress.get_history(table).last == draft[:, index])
        return index + 1, is_matching, rows

    return jax.lax.while_loop(
        lambda carry: carry[1].any(), take_step, (jnp.array(0), rows.progress.running, rows)
    )[2]
