"""Groups packed tokens into query tiles of a fixed size, for kernels whose tile reads one list of pages."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from jaxgen.kernels.interface import AttentionMetadata


class Tiles(struct.PyTreeNode):
    """Used tiles come first. Both arrays are None if the tiles are a reshape of the tokens."""

    token_indices: Int[Array, "tiles size"] | None  # Past the tokens for an empty entry.
    entry_indices: Int[Array, "tokens"] | None  # Into the flattened tiles. Past them for a token in none.
    size: int = struct.field(pytree_node=False)

    @classmethod
    def from_rows(cls, metadata: AttentionMetadata, max_size: int) -> Self:
        """Returns tiles that each hold tokens of one row."""
        token_count, row_count = len(metadata.rows), len(metadata.table)
        if metadata.is_decode and token_count // row_count <= max_size:
            return cls(None, None, token_count // row_count)
        starts_row = metadata.rows != jnp.roll(metadata.rows, 1)
        tile_count = token_count // max_size + row_count
        return cls.from_segments(starts_row, metadata.positions >= 0, max_size, tile_count)

    @classmethod
    def from_segments(
        cls, starts_segment: Bool[Array, "tokens"], is_live: Bool[Array, "tokens"], size: int, tile_count: int
    ) -> Self:
        """Splits each segment into tiles. A segment's live tokens must come first."""
        index = jnp.arange(len(is_live))
        offset = (index - jax.lax.cummax(jnp.where(starts_segment, index, 0))) % size
        tile = jnp.cumsum(is_live & (offset == 0)) - 1
        entries = jnp.where(is_live, tile * size + offset, tile_count * size)
        tokens = jnp.full(tile_count * size, len(index)).at[entries].set(index, mode="drop")
        return cls(tokens.reshape(tile_count, size), entries, size)

    def gather(self, by_token: Shaped[Array, "tokens *rest"], fill: float = 0) -> Array:
        """Returns [tiles, size, *rest]."""
        if self.token_indices is None:
            return by_token.reshape(-1, self.size, *by_token.shape[1:])
        return by_token.at[self.token_indices].get(mode="fill", fill_value=fill)

    def scatter(self, by_tile: Shaped[Array, "tiles size *rest"], fill: float = 0) -> Array:
        """Inverts `gather`."""
        entries = jax.lax.collapse(by_tile, 0, 2)
        if self.entry_indices is None:
            return entries
        return entries.at[self.entry_indices].get(mode="fill", fill_value=fill)
