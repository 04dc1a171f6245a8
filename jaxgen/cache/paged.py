"""The paged KV cache, as a program sees it (Kwon et al., 2023).

Each attention group has its own pool, and page ids are local to it.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import jax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxgen.cache.kinds import Retention
from jaxgen.sharding import constrain

NO_PAGE = 2**30  # Past every pool, so that writes to it are dropped.

# One layer's pool. Its arrays start with the page axis, and the attention back end defines the rest.
type Pages = tuple[Array, ...]
type BlockTable = Int[Array, "rows width"]  # Each row's page ids in order, then NO_PAGE.


class EncoderCache(NamedTuple):
    """The pages that hold the keys and values of each row's encoder output."""

    table: BlockTable
    lengths: Int[Array, "rows"]


class Cache(struct.PyTreeNode):
    layers: tuple[Pages, ...]
    table: BlockTable
    mesh: Mesh = struct.field(pytree_node=False)
    kernels: Any = struct.field(pytree_node=False)  # A `kernels.interface.Kernels`, which is a layer above.
    encoder: EncoderCache | None = None
    # Layers that keep only a row's recent past have pools of another size, and so block tables of their own.
    bounded_tables: dict[Retention, BlockTable] = struct.field(default_factory=dict)
    retentions: tuple[Retention | None, ...] = struct.field(pytree_node=False, default=())  # By layer.
    # Whether adjacent rows share enough pages for cascade attention to pay.
    use_cascade: bool = struct.field(pytree_node=False, default=False)

    @property
    def is_paged(self) -> bool:
        """False for a cache with a table of width 0, whose tokens attend only to each other."""
        return self.table.shape[1] > 0

    def constrain_layers(self) -> Self:
        """Pins the pools' sharding, so that a program's output can be its next input."""
        layers = (
            constrain(pages, self.mesh, *get_pool_axes(self.kernels.attention, retention))
            for pages, retention in zip_longest(self.layers, self.retentions)
        )
        return self.replace(layers=tuple(layers))

    def map_tables(self, function: Callable[[BlockTable], BlockTable]) -> Self:
        return self.replace(
            table=function(self.table), bounded_tables=jax.tree.map(function, self.bounded_tables)
        )

    @property
    def tables(self) -> dict[Retention | None, BlockTable]:
        return dict([(None, self.table), *self.bounded_tables.items()])


def get_pool_axes(backend: Any, retention: Retention | None) -> tuple[str | None, ...]:
    """Returns the logical axes of a pool's arrays. The back end lays out all but recurrent states."""
    return ("pages", "heads") if retention and retention.is_cumulative else backend.axes


def count_pages(token_count: int, page_size: int) -> int:
    return -(-token_count // page_size)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def get_table_width(buffer_length: int, page_size: int) -> int:
    """The extra column covers the draft tokens of a full buffer."""
    return count_pages(buffer_length, page_size) + 1
