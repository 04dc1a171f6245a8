"""How a beam search reorders its block table, so that beams use the same attention as other rows.

The host reserves a page for each beam in each column after the shared prompt. A beam inherits its parent's
full pages by reference. Only the open page is copied, and only for a parent's second and later children.
"""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxgen.cache.paged import NO_PAGE, BlockTable, Cache, get_table_width
from jaxgen.kernels.attend import copy_pages


class BeamPages(struct.PyTreeNode):
    """A search's beams are adjacent rows. A page is identified by the beam that it was reserved for."""

    owners: Int[Array, "rows width"]
    open_column: Int[Array, "rows"]
    copy_source: Int[Array, "rows"]  # The owner of the page that the open one must be a copy of, or -1.
    beams: int = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, row_count: int, buffer_length: int, beams: int, page_size: int) -> Self:
        own = jnp.arange(row_count) % beams
        return cls(
            own[:, None].repeat(get_table_width(buffer_length, page_size), 1),
            own * 0,
            own * 0 - 1,
            beams,
            page_size,
        )

    def reorder(self, parents: Int[Array, "rows"], stored_length: Int[Array, "rows"]) -> Self:
        """Each beam continues the first `stored_length` tokens of its parent."""
        (column, slot), beam = divmod(stored_length, self.page_size), jnp.arange(self.beams)
        open_owners = jnp.take_along_axis(self.owners, column[:, None], axis=1, mode="clip")[:, 0]

        is_child = parents.reshape(-1, self.beams, 1) % self.beams == beam  # [searches, child, parent]
        needs_copy = (is_child & (is_child.cumsum(axis=1) > 1)).any(axis=2)
        childless_first = jnp.argsort(is_child.any(axis=1), axis=1, stable=True)
        donors = jnp.take_along_axis(childless_first, jnp.maximum(needs_copy.cumsum(axis=1) - 1, 0), axis=1)
        donated = jnp.take_along_axis(open_owners.reshape(-1, self.beams), donors, axis=1).ravel()
        needs_copy = needs_copy.ravel()

        offset = jnp.arange(self.owners.shape[1]) - column[:, None]
        owners = jnp.where(offset <= 0, self.owners[parents], self.owners)
        return self.replace(
            owners=jnp.where((offset == 0) & needs_copy[:, None], donated[:, None], owners),
            open_column=column,
            copy_source=jnp.where(needs_copy & (slot > 0), open_owners[parents], -1),
        )

    def resolve_table(self, reserved: BlockTable) -> BlockTable:
        by_search = -1, self.beams, reserved.shape[1]
        table = jnp.take_along_axis(reserved.reshape(by_search), self.owners.reshape(by_search), axis=1)
        return table.reshape(reserved.shape)

    def copy_open_pages(self, cache: Cache, is_running: Bool[Array, "rows"]) -> Cache:
        """Makes the copies that the last `reorder` needs."""
        for retention, table in cache.tables.items():
            cache = copy_pages(cache, *self._list_copies(table, is_running), retention)
        return cache

    def _list_copies(self, reserved: BlockTable, is_running: Bool[Array, "rows"]) -> tuple[Array, Array]:
        """Returns the source and the target page id for each row. The target is NO_PAGE if none is due."""
        rows = jnp.arange(len(reserved))
        column, first_beam = jnp.minimum(self.open_column, reserved.shape[1] - 1), rows - rows % self.beams
        sources, targets = (
            reserved[first_beam + owner, column]
            for owner in (jnp.maximum(self.copy_source, 0), self.owners[rows, column])
        )
        return sources, jnp.where(is_running & (self.copy_source >= 0), targets, NO_PAGE)
