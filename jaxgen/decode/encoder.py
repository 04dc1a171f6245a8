"""Runs an encoder on the devices. Its keys and values take pages of the decoder's pool."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen.cache.paged import Cache, EncoderCache
from jaxgen.cache.tokens import Tokens
from jaxgen.decode.rows import Embeddings, find_leaders, take_rows
from jaxgen.models.protocol import Model, ModelWithEncoder
from jaxgen.sharding import constrain, count_shards


class Sources(NamedTuple):
    """The encoder's inputs, in the pure function."""

    tokens: Int[Array, "prompts length"]
    lengths: Int[Array, "prompts"]
    embeddings: Embeddings


def encode(model: ModelWithEncoder, cache: Cache, tokens: Tokens) -> Cache:
    return model.encode(constrain(tokens, cache.mesh, "tokens"), cache).constrain_layers()


def encode_sources(model: Model, cache: Cache, sources: Sources, first_page: int, width: int) -> Cache:
    """Runs the encoder on one source of each group at a time."""
    (source_count, length), group_count = sources.tokens.shape, count_shards(cache.mesh, "pages")
    local_count, index = source_count // group_count, jnp.arange(length)
    table = first_page + jnp.arange(source_count)[:, None] % local_count * width + jnp.arange(width)
    leaders = find_leaders(sources, group_count)
    is_leader = (leaders == jnp.arange(source_count)).reshape(group_count, -1)
    order = jnp.argsort(~is_leader, axis=1, stable=True) + local_count * jnp.arange(group_count)[:, None]

    def encode_source(number: Int[Array, ""], layers: tuple) -> tuple:
        ids, lengths, vectors = take_rows(sources, order[:, number])
        positions = jnp.where(index < lengths[:, None], index, -1).ravel()
        vectors = None if vectors is None else vectors.reshape(len(positions), -1)
        tokens = Tokens(ids.ravel(), positions, jnp.zeros_like(positions), lengths.repeat(length), vectors)
        return encode(model, cache.replace(layers=layers, table=table[order[:, number]]), tokens).layers  # type: ignore[arg-type]

    layers = jax.lax.fori_loop(0, is_leader.sum(axis=1).max(), encode_source, cache.layers)
    beams = len(cache.table) // source_count
    return cache.replace(
        layers=layers,
        encoder=EncoderCache(table[leaders].repeat(beams, axis=0), sources.lengths.repeat(beams)),
    )
