"""The pure function's pools for layers that keep only a row's recent past. A row reuses a ring of pages."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import BlockTable, count_pages


class PageRings(NamedTuple):
    """One attention group's pool: its rows' rings, and then a ring of scratch pages for prefill."""

    retention: Retention
    local_count: int  # The group's rows.
    page_size: int
    scratch_count: int

    @property
    def size(self) -> int:
        return count_pages(self.retention.history, self.page_size) + 1

    @property
    def page_count(self) -> int:
        return self.local_count * self.size + self.scratch_count

    def build_table(self, row_count: int, width: int) -> BlockTable:
        return jnp.arange(row_count)[:, None] % self.local_count * self.size + jnp.arange(width) % self.size

    def build_prefill_table(self, token_counts: Int[Array, "rows"], width: int) -> BlockTable:
        """Columns that no decode step will read take the scratch pages, in the order in which they run."""
        columns = jnp.arange(width)
        counts = jnp.maximum(token_counts - self.retention.history, 0)[:, None] // self.page_size
        scratch = (counts.cumsum(axis=0) - counts + columns) % self.scratch_count
        own = self.build_table(len(token_counts), width)
        return jnp.where(columns < counts, self.local_count * self.size + scratch, own)


def choose_rings(
    retentions: Iterable[Retention | None], local_count: int, width: int, chunk_size: int, page_size: int
) -> list[PageRings]:
    """A sliding window keeps whole rows of `width` pages if those take less memory."""
    rings = (
        PageRings(retention, local_count, page_size, retention.count_scratch_pages(chunk_size, page_size))
        for retention in dict.fromkeys(filter(None, retentions))
    )
    return [ring for ring in rings if ring.retention.is_cumulative or ring.page_count < local_count * width]
