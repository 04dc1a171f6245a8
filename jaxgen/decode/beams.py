"""Beam search, with the rules of transformers. A prompt's beams are adjacent rows."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxgen.decode.beam_pages import BeamPages
from jaxgen.decode.rows import Progress, Rows, append_tokens, apply_transforms, select_rows, take_rows
from jaxgen.transforms.base import Finish, Logits, TokenTable
from jaxgen.transforms.rules import Rules
from jaxgen.transforms.sampling import Pick, compute_top_k


class Search(struct.PyTreeNode):
    """A search ends all its rows at once, and they then hold its results, best first."""

    score: Float[Array, "rows"]  # Of the running beams: the sum of their log-probabilities.
    log_mass: Float[Array, "rows"]  # The log-sum-exp of the latest logits. `log_softmax` would copy them.
    pages: tuple[BeamPages, ...]  # For each of a row's sequences.
    results: Progress  # The best that have ended.
    result_score: Float[Array, "rows"]  # With the length penalty. -inf for an entry that is still empty.

    @property
    def is_alive(self) -> Bool[Array, "rows"]:
        """False for a beam that no candidate can come from, which needs no forward pass."""
        return self.score != -jnp.inf


def start_search(rules: Rules, rows: Rows, page_sizes: Iterable[int]) -> Search:
    progress = rows.progress
    row_count, buffer_length = progress.tokens.shape
    no_scores = jnp.full(row_count, -jnp.inf, jnp.float32)
    return Search(
        score=no_scores.at[:: rules.beams].set(0),  # Beams start alike, so only one may be continued.
        log_mass=no_scores,
        pages=tuple(BeamPages.create(row_count, buffer_length, rules.beams, size) for size in page_sizes),
        results=progress.replace(finish=jnp.full_like(progress.finish, Finish.ERROR)),
        result_score=no_scores,
    )


def advance_search(
    rules: Rules, table: TokenTable, rows: Rows, search: Search, logits: Logits, *other_logits: Logits
) -> tuple[Rows, Search]:
    """`search.log_mass` must be that of `logits`."""
    beams, candidates = rules.beams, rules.selector.candidates  # type: ignore[attr-defined]
    (row_count, vocab), options = (
        logits.shape,
        jax.tree.map(lambda leaf: leaf[::beams, None], rows.states[-1]),
    )
    logprobs = logits - search.log_mass[:, None]
    totals = apply_transforms(rules, table, rows, logprobs, *other_logits) + search.score[:, None]
    # The barrier lets the totals reuse the logits' memory, which a fused reshape would prevent.
    totals, indices = compute_top_k(
        jax.lax.optimization_barrier(totals).reshape(-1, beams * vocab), candidates
    )
    parents, tokens = indices // vocab + jnp.arange(0, row_count, beams)[:, None], indices % vocab
    has_failed = (~jnp.isfinite(search.log_mass) | jnp.isnan(search.score)).reshape(-1, beams).any(axis=1)

    def extend_beams(parents: Array, tokens: Array) -> Rows:
        parents, tokens = parents.ravel(), tokens.ravel()
        picked, notes = (
            Pick(tokens, jnp.ones_like(tokens, bool)),
            rules.notes.record_logprobs(logprobs, parents, tokens),
        )
        return append_tokens(rules, table, take_rows(rows, parents), picked, notes)

    def apply_length_penalty(score: Array, length: Array) -> Array:
        return score / jnp.maximum(length, 1) ** options["length_penalty"]

    # Only its progress is used, so no transform's large state is ever copied for a candidate.
    candidate_progress = extend_beams(parents, tokens).progress
    is_finished = ~candidate_progress.running.reshape(-1, candidates)
    lengths = (candidate_progress.length - candidate_progress.prompt_length).reshape(is_finished.shape)
    new_scores = jnp.where(is_finished, apply_length_penalty(totals, lengths), -jnp.inf)[:, :beams]
    result_score, best = jax.lax.top_k(
        jnp.hstack([search.result_score.reshape(-1, beams), new_scores]), beams
    )
    groups = jnp.arange(len(best))[:, None]
    results = select_rows(
        (best < beams).ravel(),
        take_rows(search.results, (groups * beams + best % beams).ravel()),
        take_rows(candidate_progress, (groups * candidates + best % beams).ravel()),
    )

    score, kept = jax.lax.top_k(jnp.where(is_finished, -jnp.inf, totals), beams)
    parents, tokens, lengths = (
        jnp.take_along_axis(part, kept, axis=1) for part in (parents, tokens, lengths)
    )
    next_rows = extend_beams(parents, tokens)
    length = rows.progress.length
    stored_lengths = [length, *(length + auxiliary.offset for auxiliary in rows.auxiliaries)]
    pages = tuple(
        sequence_pages.reorder(parents.ravel(), stored_length)
        for sequence_pages, stored_length in zip(search.pages, stored_lengths, strict=True)
    )

    worst = result_score[:, -1:]
    best_possible = apply_length_penalty(score[:, :1], jnp.maximum(lengths[:, :1], options["bound_length"]))
    is_done = jnp.repeat(
        (~(best_possible > worst) | (options["early_stopping"] & (worst > -jnp.inf)))[:, 0] | has_failed,
        beams,
    )
    # A beam that has nothing to continue stays in its slot, with a score that no candidate can come from.
    running = next_rows.progress.replace(finish=jnp.full(row_count, Finish.RUNNING, jnp.int32))
    final = results.replace(finish=jnp.where(jnp.repeat(has_failed, beams), Finish.ERROR, results.finish))
    progress = select_rows(rows.progress.running, select_rows(is_done, final, running), rows.progress)
    updated = Search(score.ravel(), search.log_mass, pages, results, result_score.ravel())
    return next_rows.replace(progress=progress), select_rows(rows.progress.running, updated, search)
