"""Sizes the pools of the layers that keep only a row's recent past: sliding windows and recurrent states."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import count_pages
from jaxgen.cache.spec import ModelSpec
from jaxgen.decode.step import CHUNK_STEPS, MAX_DRAFT_COUNT
from jaxgen.kernels.interface import PagedAttention

_SNAPSHOT_FACTOR, _MIN_SNAPSHOT_PAGES = 1.25, 3  # Beyond the rows' own pages, for shared prefixes.
_MIN_WINDOW_ROWS = 16  # A beam search runs even if it has more beams than the batch has rows.


@dataclass(frozen=True, kw_only=True)
class PoolPlan:
    """One attention group's pool for the layers of one retention. Bytes are summed over its devices."""

    retention: Retention
    page_bytes: int
    page_size: int
    scratch_pages: int  # For prefill. They follow the others.
    page_count: int = 0

    @property
    def row_pages(self) -> int:
        """The most that a row uses in one decode chunk, whatever its length."""
        return count_pages(self.retention.history + CHUNK_STEPS + MAX_DRAFT_COUNT - 1, self.page_size) + 1

    @property
    def total_pages(self) -> int:
        """Kernels read the last page in place of NO_PAGE, and mask it. It is never written."""
        return self.page_count + self.scratch_pages + (not self.retention.is_cumulative)

    @property
    def total_bytes(self) -> int:
        return self.total_pages * self.page_bytes

    def count_row_bytes(self) -> int:
        return math.ceil(self.row_pages * self.page_bytes * _SNAPSHOT_FACTOR)

    def resize(self, row_count: int, window_pages: int, table_pages: int) -> "PoolPlan":
        """Returns the pool for a batch. A sliding window gets `window_pages`, or as many as are useful."""
        if self.retention.is_cumulative:
            pages = _add_snapshot_pages(row_count * self.row_pages)
        else:
            useful_pages = _add_snapshot_pages(max(row_count, _MIN_WINDOW_ROWS) * self.row_pages)
            pages = min(window_pages, useful_pages)
        return self._limit(pages, table_pages)

    def scale(self, factor: float, table_pages: int) -> "PoolPlan":
        return self._limit(int(self.page_count * factor), table_pages)

    def _limit(self, pages: int, table_pages: int) -> "PoolPlan":
        """A pool holds at least one row, and no more pages than the `table_pages` that they accompany."""
        # A row needs scratch pages only for what it has beyond its window.
        scratch_pages = min(
            self.scratch_pages, max(table_pages - self.retention.history // self.page_size, 1)
        )
        return dataclasses.replace(
            self, page_count=min(max(pages, self.row_pages), table_pages), scratch_pages=scratch_pages
        )


def _add_snapshot_pages(page_count: int) -> int:
    return int(page_count * _SNAPSHOT_FACTOR) + _MIN_SNAPSHOT_PAGES


def count_page_bytes(spec: ModelSpec, attention: PagedAttention) -> Counter[Retention | None]:
    """Returns the size of one page of each pool, over all its layers and heads."""
    sizes: Counter[Retention | None] = Counter()
    for layer, retention in zip(spec.layer_specs, spec.retentions, strict=True):
        shapes = attention.get_layer_shapes(layer, 1)
        sizes[retention] += sum(shape.size * shape.dtype.itemsize for shape in shapes)
    return sizes


def list_bounded_pools(spec: ModelSpec, attention: PagedAttention, chunk_size: int) -> tuple[PoolPlan, ...]:
    """Returns pools that have no pages yet, for prefill chunks of up to `chunk_size` tokens."""
    return tuple(
        PoolPlan(
            retention=retention,
            page_bytes=page_bytes,
            page_size=attention.page_size,
            scratch_pages=retention.count_scratch_pages(chunk_size, attention.page_size),
        )
        for retention, page_bytes in count_page_bytes(spec, attention).items()
        if retention
    )
