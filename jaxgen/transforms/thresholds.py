"""The sampler's thresholds on token weights, found without sorting. The likeliest token's weight is 1."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

type Blocks = Float[Array, "rows blocks block"]

# Each option with the value that turns it off.
ENTROPY_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


def zero_below(weights: Blocks, threshold: Float[Array, "rows"]) -> Blocks:
    return jnp.where(weights >= threshold[:, None, None], weights, 0)


def sum_blocks(weights: Blocks, threshold: Float[Array, "rows"]) -> Float[Array, "rows blocks"]:
    return zero_below(weights, threshold).sum(axis=-1)


def find_highest_threshold(predicate: Callable[[Array], Array], row_count: int) -> Float[Array, "rows"]:
    """Returns the highest value from 0 to 1 for which `predicate` is true, by bisection."""

    def try_bit(step: Int[Array, ""], bits: Int[Array, "rows"]) -> Int[Array, "rows"]:
        candidate = bits | 1 << (29 - step)  # Floats from 0 to 1 are ordered like their low 30 bits.
        return jnp.where(predicate(candidate.view(jnp.float32)), candidate, bits)

    return jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(row_count, jnp.int32)).view(jnp.float32)


def apply_entropy_filters(
    weights: Blocks,
    typical_p: Float[Array, "rows"],
    epsilon_cutoff: Float[Array, "rows"],
    eta_cutoff: Float[Array, "rows"],
) -> Blocks:
    """Typical sampling (Meister et al., 2022), then epsilon and eta sampling (Hewitt et al., 2022)."""
    weights = jax.lax.cond(
        (typical_p < 1).any(), _keep_typical, lambda weights, _: weights, weights, typical_p
    )
    weights = _keep_from(weights, epsilon_cutoff * _sum_rows(weights))
    typical_threshold = jnp.sqrt(eta_cutoff) * _compute_typical_weight(weights)
    return _keep_from(weights, jnp.minimum(eta_cutoff * _sum_rows(weights), typical_threshold))


def _keep_typical(weights: Blocks, mass: Float[Array, "rows"]) -> Blocks:
    ratios = weights / _compute_typical_weight(weights)[:, None, None]
    typicality = jnp.minimum(ratios, 1 / ratios)  # exp(-|surprisal - entropy|)
    needed_weight = mass * _sum_rows(weights)

    def keep_typical(threshold: Float[Array, "rows"]) -> Blocks:
        return jnp.where(typicality >= threshold[:, None, None], weights, 0)

    threshold = find_highest_threshold(lambda edge: _sum_rows(keep_typical(edge)) >= needed_weight, len(mass))
    return keep_typical(jnp.where(mass < 1, threshold, 0))


def _compute_typical_weight(weights: Blocks) -> Float[Array, "rows"]:
    """Returns the weight of a token whose probability is exp(-entropy)."""
    return jnp.exp(_sum_rows(jax.scipy.special.xlogy(weights, weights)) / _sum_rows(weights))


def _keep_from(weights: Blocks, threshold: Float[Array, "rows"]) -> Blocks:
    """The likeliest token always stays."""
    return zero_below(weights, jnp.minimum(threshold, weights.max(axis=(1, 2))))


def _sum_rows(weights: Blocks) -> Float[Array, "rows"]:
    return weights.sum(axis=-1).sum(axis=-1)
