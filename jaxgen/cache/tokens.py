"""The packed tokens of one forward pass."""

from flax import struct
from jaxtyping import Array, Float, Int


class Tokens(struct.PyTreeNode):
    """Tokens of many rows along one axis. Each group holds an equal share of the axis."""

    ids: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]  # -1 marks padding.
    # Indices into the group's block table. None in a decode step, where all rows have equally many tokens.
    rows: Int[Array, "tokens"] | None = None
    lengths: Int[Array, "tokens"] | None = None  # Of each token's row.
    embeddings: Float[Array, "tokens embed"] | None = None  # Used where the id is negative.
