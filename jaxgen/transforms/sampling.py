"""Picks a token from final logits: exactly, and without sorting the vocabulary.

The vocabulary is read in blocks. Picking a block, then a token in it, makes one cheap pass over the
logits where a flat argmax or a random number for each token would cost as much as a small model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxgen.transforms.base import History, Logits, PerRow, Request, Transform, static
from jaxgen.transforms.thresholds import (
    ENTROPY_FILTERS,
    Blocks,
    apply_entropy_filters,
    find_highest_threshold,
    sum_blocks,
    zero_below,
)

_BLOCK = 128
_SMALL_K = 64  # Up to here `lax.top_k` beats bisection.
_SMALLEST_WEIGHT = float(np.finfo(np.float32).tiny)


class Pick(NamedTuple):
    token: Int[Array, "rows"]
    valid: Bool[Array, "rows"]  # False where a logit is NaN or infinite, or all are masked.


class Greedy(Transform):
    """The likeliest token, and the lowest id on a tie."""

    def pick(self, state: PerRow, logits: Logits, history: History) -> Pick:
        return _find_argmax(_split_into_blocks(logits))[0]

    def logprob(self, state: PerRow, logits: Logits, token: Int[Array, "rows"]) -> Float[Array, "rows"]:
        """The log-probability that `pick` gives `token`, which it has just done."""
        return jnp.zeros(len(token))


class _Options(NamedTuple):
    temperature: Float[Array, "rows"]  # 0 for a greedy row.
    top_k: Int[Array, "rows"]
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    key: UInt32[Array, "rows 2"]  # Its data, because a typed key cannot be donated across devices.
    entropy_filters: dict[str, Float[Array, "rows"]]


class Sampler(Greedy):
    """Temperature, top-k, top-p, min-p and the entropy filters, in that order. Ties are all kept."""

    has_entropy_filters: bool = static(False)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        config = request.config
        is_filtered = any(getattr(config, name) != off for name, off in ENTROPY_FILTERS.items())
        return cls(is_filtered) if config.do_sample else None

    def options(self, request: Request) -> dict[str, Any]:
        config, (seed, index) = request.config, request.stream
        return {
            "temperature": config.temperature * config.do_sample,
            "top_k": config.top_k,
            "top_p": config.top_p,
            "min_p": config.min_p,
            **{name: getattr(config, name) for name in ENTROPY_FILTERS if self.has_entropy_filters},
            "seed": np.array(divmod(seed, 2**32), np.uint32),
            "stream": np.array([*divmod(index, 2**32), request.sample], np.uint32),
        }

    def start(self, options: dict[str, Array], history: History) -> _Options:
        key = functools.reduce(_fold_in, options["stream"].T, _as_key(options["seed"]))
        filters = {name: options[name] for name in ENTROPY_FILTERS if self.has_entropy_filters}
        scalars = {name: options[name] for name in ("temperature", "top_k", "top_p", "min_p")}
        return _Options(**scalars, key=jax.random.key_data(key), entropy_filters=filters)

    def pick(self, state: _Options, logits: Logits, history: History) -> Pick:
        best, weights, threshold, samples = _compute_weights(state, logits)
        weights, state = _filter_by_entropy(weights, threshold, state, samples)
        token = _draw(weights, threshold, state, _fold_in(_as_key(state.key), history.length), samples)
        return best._replace(token=jnp.where(samples, token, best.token))

    def logprob(self, state: _Options, logits: Logits, token: Int[Array, "rows"]) -> Float[Array, "rows"]:
        _, weights, threshold, samples = _compute_weights(state, logits)
        weights, state = _filter_by_entropy(weights, threshold, state, samples)
        weight = weights.reshape(logits.shape)[jnp.arange(len(token)), token]
        threshold = jnp.minimum(_find_lightest_kept(weights, threshold, state, samples), weight)
        return jnp.where(samples, jnp.log(weight / sum_blocks(weights, threshold).sum(axis=-1)), 0)


def compute_top_k(
    values: Float[Array, "rows vocab"], k: int
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """`lax.top_k`, but quicker: the k largest values lie in the k blocks with the largest maxima."""
    blocks = _split_into_blocks(values)
    rows, count, size = blocks.shape
    best = jax.lax.top_k(blocks.max(axis=-1), min(k, count))[1].sort(axis=1)  # So that ties keep their order.
    found, indices = jax.lax.top_k(blocks[jnp.arange(rows)[:, None], best].reshape(rows, -1), k)
    return found, jnp.take_along_axis(best, indices // size, axis=1) * size + indices % size


def _compute_weights(
    options: _Options, logits: Logits
) -> tuple[Pick, Blocks, Float[Array, "rows"], Bool[Array, "rows"]]:
    """The greedy pick, each token's weight beside it, the least that top-k keeps, and who samples."""
    blocks = _split_into_blocks(logits)
    best, peak = _find_argmax(blocks)
    weights = jnp.exp((blocks - peak[:, None, None]) / options.temperature[:, None, None])
    samples = best.valid & (options.temperature >= _SMALLEST_WEIGHT)
    return best, weights, _find_kth_largest(weights, jnp.where(samples, options.top_k, 0)), samples


def _find_lightest_kept(
    weights: Blocks, threshold: Float[Array, "rows"], options: _Options, samples: Bool[Array, "rows"]
) -> Float[Array, "rows"]:
    """Raises top-k's `threshold` to that of top-p and min-p. Drawing alone never learns where that is."""
    nucleus, cuts = options.top_p * sum_blocks(weights, threshold).sum(axis=-1), samples & (options.top_p < 1)

    def find_edge() -> Float[Array, "rows"]:
        return find_highest_threshold(
            lambda edge: sum_blocks(weights, edge).sum(axis=-1) >= nucleus, len(cuts)
        )

    edge = jax.lax.cond(cuts.any(), find_edge, lambda: threshold)
    return jnp.maximum(jnp.maximum(threshold, options.min_p), jnp.where(cuts, edge, 0))


def _filter_by_entropy(
    weights: Blocks, threshold: Float[Array, "rows"], options: _Options, samples: Bool[Array, "rows"]
) -> tuple[Blocks, _Options]:
    """In a row with an entropy filter, zeroes the weights that any filter drops. Other rows do not change."""
    if not (filters := options.entropy_filters):
        return weights, options
    is_on = samples & jnp.stack([filters[name] != off for name, off in ENTROPY_FILTERS.items()]).any(axis=0)
    lightest = _find_lightest_kept(weights, threshold, options, is_on)
    filtered = apply_entropy_filters(zero_below(weights, lightest), **filters)
    remaining = options._replace(top_p=jnp.where(is_on, 1, options.top_p))
    return jnp.where(is_on[:, None, None], filtered, weights), remaining


def _find_argmax(blocks: Blocks) -> tuple[Pick, Float[Array, "rows"]]:
    token, peak = _pick(blocks, blocks.max(axis=-1), lambda level, values: values.argmax(axis=-1))
    return Pick(token, jnp.isfinite(peak)), peak


def _draw(
    weights: Blocks,
    threshold: Float[Array, "rows"],
    options: _Options,
    key: PRNGKeyArray,
    pending: Bool[Array, "rows"],
) -> Int[Array, "rows"]:
    """Draws among the weights from `threshold` up, until a draw passes top-p and min-p.

    A token fails only if all lighter ones do, so each failure raises the threshold, and the few passes that
    this takes leave the distribution exact. Weights are relative to the likeliest token's.
    """
    rows = jnp.arange(len(weights))

    def draw_once(carry: tuple) -> tuple:
        token, pending, threshold, masses, number = carry

        def sample_gumbel_max(level: int, values: Float[Array, "rows choices"]) -> Int[Array, "rows"]:
            # Its result changes only at a near-tie. With an inverse CDF, rounding anywhere would
            # move the draw, and a sample would depend on its batch.
            keys = _fold_in(key, jnp.full_like(rows, 2 * number + level))
            noise = jax.vmap(lambda key: jax.random.gumbel(key, values.shape[1:]))(keys)
            return jnp.where(values >= threshold[:, None], jnp.log(values) + noise, -jnp.inf).argmax(axis=-1)

        drawn, weight = _pick(weights, masses, sample_gumbel_max)
        threshold = jnp.maximum(jnp.nextafter(weight, jnp.inf), options.min_p)
        masses = sum_blocks(weights, threshold)
        heavier = masses.sum(axis=-1)
        passes = (weight >= options.min_p) & ((heavier < nucleus) | (heavier == 0))
        return jnp.where(pending, drawn, token), pending & ~passes, threshold, masses, number + 1

    masses = sum_blocks(weights, threshold)
    nucleus = jnp.where(options.top_p < 1, options.top_p * masses.sum(axis=-1), jnp.inf)
    start = (jnp.zeros_like(rows), pending, threshold, masses, 0)
    return jax.lax.while_loop(lambda carry: carry[1].any(), draw_once, start)[0]


def _find_kth_largest(weights: Blocks, k: Int[Array, "rows"]) -> Float[Array, "rows"]:
    """The weight that top-k keeps last. Where k is 0, one that keeps all."""
    rows = len(weights)

    def search_best_blocks() -> Float[Array, "rows"]:
        found, _ = compute_top_k(weights.reshape(rows, -1), min(_SMALL_K, weights[0].size))
        return jnp.take_along_axis(found, k[:, None] - 1, axis=1, mode="clip")[:, 0]

    def search_by_bisection() -> Float[Array, "rows"]:
        return find_highest_threshold(
            lambda candidate: (weights >= candidate[:, None, None]).sum(axis=(1, 2)) >= k, rows
        )

    method = (k.max() > 0).astype(int) + (k.max() > _SMALL_K)
    kth = jax.lax.switch(method, [lambda: jnp.zeros(rows), search_best_blocks, search_by_bisection])
    return jnp.maximum(jnp.where(k > 0, kth, 0), _SMALLEST_WEIGHT)


def _split_into_blocks(logits: Logits) -> Blocks:
    # The barrier keeps XLA from running the transforms again for each reader.
    return jax.lax.optimization_barrier(logits.reshape(len(logits), -1, math.gcd(logits.shape[1], _BLOCK)))


def _pick(
    blocks: Blocks, summaries: Float[Array, "rows blocks"], choose: Callable[[int, Array], Array]
) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    """Chooses a block by its summary, then a token in it. Returns the token and its value."""
    rows = jnp.arange(len(blocks))
    block = choose(0, summaries)
    values = blocks[rows, block]
    index = choose(1, values)
    return block * blocks.shape[-1] + index, values[rows, index]


_fold_in = jax.vmap(jax.random.fold_in)
_as_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
