"""Log-probabilities of given tokens. Logits are computed a block at a time, never for a whole sequence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.tokens import Tokens
from jaxgen.decode.rows import take_rows
from jaxgen.decode.step import compute_logits
from jaxgen.kernels.attend import create_dense_cache
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.models.protocol import Model
from jaxgen.sharding import constrain

BLOCK = 128  # Tokens whose logits are computed together.


def read_targets(
    model: Model,
    hidden: Any,
    indices: Int[Array, "block"],
    targets: Int[Array, "block"],
) -> tuple[Float[Array, "block"], Bool[Array, "block"]]:
    """The log-probability of each target after the token at its index, and whether it is the likeliest."""
    logits = compute_logits(model, take_rows(hidden, indices))
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    return chosen - jax.nn.logsumexp(logits, axis=1), chosen >= logits.max(axis=1)


def token_logprobs(
    model: Model, mesh: Mesh, tokens: Int[Array, "rows length"], lengths: Int[Array, "rows"]
) -> Float[Array, "rows length"]:
    """The differentiable form. It is 0 at each row's first token, and past its length."""
    (rows, length), spec = tokens.shape, model.spec
    # Whole rows for each device, in a length that attention can cut into blocks.
    padding = ((0, -rows % mesh.size), (0, -length % BLOCK if length > 4 * BLOCK else 0))
    padded, sizes = jnp.pad(tokens, padding), jnp.pad(lengths, padding[0])[:, None]
    positions = jnp.arange(padded.shape[1])
    flat = Tokens(
        padded.ravel(),
        jnp.where(positions < sizes, positions, -1).ravel(),
        None,
        sizes.repeat(len(positions)),
    )
    hidden, _ = model(
        constrain(flat, mesh, "tokens"),
        create_dense_cache(spec.layers, spec.cache_dtype, mesh, XlaMatmul(), len(padded)),
    )

    @jax.checkpoint
    def read_block(part: tuple[Any, Array]) -> Array:
        return read_targets(model, part[0], jnp.arange(len(part[1])), part[1])[0]

    block = min(BLOCK * mesh.shape["data"], padded.size)

    def split_into_blocks(array: Array) -> Array:
        padding = [(0, -padded.size % block)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, block, *array.shape[1:])

    blocks = jax.tree.map(split_into_blocks, (hidden, jnp.roll(flat.ids, -1)))
    logprobs = jnp.roll(jax.lax.map(read_block, blocks).ravel(), 1)[: padded.size].reshape(padded.shape)
    return jnp.where((positions > 0) & (positions < sizes), logprobs, 0)[:rows, :length]
