"""Pages for the layers that read only a row's recent past, as their `Retention` says.

Each such page is the companion of a page in the row's block table, and has the same column. A row holds
the companions that it still reads, and those at the end of a shared prefix, from which other rows can resume.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from jaxgen.cache.paged import NO_PAGE, count_pages
from jaxgen.engine.block_allocator import BlockAllocator, Page
from jaxgen.engine.row import Row
from jaxgen.planning.pools import PoolPlan


@dataclass
class _Holding:
    """What one row holds."""

    columns: range  # Of each beam's block table.
    snapshot: list[Page] = field(default_factory=list)


class BoundedPool:
    """One attention group's pool for one retention.

    A long prompt's other columns matter only during prefill. They reuse a ring of scratch pages.
    """

    def __init__(self, allocator: BlockAllocator, plan: PoolPlan, page_size: int) -> None:
        self.retention, self._allocator, self._page_size = plan.retention, allocator, page_size
        self._scratch_ids = itertools.cycle(range(plan.page_count, plan.page_count + plan.scratch_pages))
        self._holdings: dict[Row, _Holding] = {}
        self._scratch: dict[Page, int] = {}
        self._held_for_prefill: list[Page] = []

    def can_resume(self, pages: Sequence[Page], count: int, unfilled: Collection[Page]) -> bool:
        """Whether a row can start after the first `count` of `pages`. Prefill has yet to fill `unfilled`."""
        return all(
            pages[column] in unfilled or self._find(pages[column]) for column in self._list_read(count)
        )

    def can_copy(self, page: Page, token_count: int, unfilled: Collection[Page]) -> bool:
        """Whether a copy of the page's companion is valid for its first `token_count` tokens."""
        if self.retention.is_cumulative:  # Decoding overwrites the state.
            return page in unfilled and token_count == len(page.tokens)
        return page in unfilled or bool(self._find(page))

    def has_room(self, row: Row, shared: Sequence[Page], common_count: int, copies: bool) -> bool:
        """Whether `add` can succeed, for a row that starts after the `shared` pages."""
        live = self._list_live(row)
        columns = {*live, *self._list_read(len(shared)), *self._list_read(common_count)}
        companions = (self._find(shared[column]) for column in columns if column < len(shared))
        held_count = sum(bool(page and page.reference_count) for page in companions)
        own_count = live.stop - max((len(row.tokens) - 1) // self._page_size, live.start)
        needed_count = len(columns) - held_count + own_count * (row.beams - 1) + 2 * copies
        # Spare pages let the running rows cross into their next column.
        return needed_count + len(self._holdings) * row.beams // 2 <= self._allocator.free_count

    def add(self, row: Row, shared_count: int, common_count: int, copy: Sequence[Page]) -> None:
        """Takes a row that has its block tables, and starts after `shared_count` pages and any `copy`.

        An earlier row had the same first `common_count` pages, so later ones are likely to start there.
        """
        live, pages = self._list_live(row), row.block_tables[0]
        snapshot = [
            pages[column] for column in (*self._list_read(shared_count), *self._list_read(common_count))
        ]
        self._holdings[row] = _Holding(live, snapshot)
        self._held_for_prefill += copy
        self._hold([*snapshot, *copy, *_list_pages(row, live)])

    def make_room(self, row: Row) -> bool:
        """Frees what the row no longer reads. Returns whether `extend` can then succeed."""
        holding, live = self._holdings[row], self._list_live(row)
        self._release(_list_pages(row, range(holding.columns.start, live.start)))
        holding.columns = range(live.start, holding.columns.stop)
        needed_count = (live.stop - holding.columns.stop) * row.beams
        if needed_count > self._allocator.free_count:  # Losing a snapshot costs less than a preemption.
            self._release(holding.snapshot)
            holding.snapshot = []
        return needed_count <= self._allocator.free_count

    def extend(self, row: Row) -> None:
        """Holds companions for the columns that the row's block tables have gained."""
        holding, width = self._holdings[row], len(row.block_tables[0])
        self._hold(_list_pages(row, range(holding.columns.stop, width)))
        holding.columns = range(holding.columns.start, width)

    def remove(self, row: Row) -> None:
        holding = self._holdings.pop(row)
        self._release([*holding.snapshot, *_list_pages(row, holding.columns)])

    def finish_prefill(self) -> None:
        self._release(self._held_for_prefill)
        self._held_for_prefill, self._scratch = [], {}

    def get_page_id(self, page: Page) -> int:
        return page.companions[self.retention].id

    def list_page_ids(self, pages: Sequence[Page], positions: range) -> tuple[int, list[int]]:
        """Returns the first column that the tokens at `positions` use, and the page ids from there on.

        Call it in the order in which those tokens run, because it assigns the scratch pages.
        """
        first = self.retention.get_first_column(positions.start, self._page_size)
        used = pages[first : count_pages(positions.stop, self._page_size)]
        for page in used:
            if page not in self._scratch and not self._find(page):
                self._scratch[page] = next(self._scratch_ids)
        return first, [
            self._scratch[page] if page in self._scratch else self.get_page_id(page) for page in used
        ]

    def _list_read(self, column: int) -> range:
        """Returns the earlier columns that the first token of `column` reads."""
        return range(self.retention.get_first_column(column * self._page_size, self._page_size), column)

    def _list_live(self, row: Row) -> range:
        """Returns the columns that the row uses in its next decode chunk."""
        positions = row.decode_positions
        first = self.retention.get_first_column(positions.start, self._page_size)
        width = count_pages(positions.stop, self._page_size)
        return range(min(first, width), width)

    def _find(self, page: Page) -> Page | None:
        companion = page.companions.get(self.retention)
        return companion if companion and companion.id != NO_PAGE else None

    def _hold(self, pages: Sequence[Page]) -> None:
        # Retaining comes first, so that no free companion is reused for another of `pages`.
        found = list(map(self._find, pages))
        self._allocator.retain(filter(None, found))
        for page, companion in zip(pages, found, strict=True):
            if companion:
                continue
            if just_allocated := self._find(page):
                self._allocator.retain([just_allocated])
            else:
                (page.companions[self.retention],) = self._allocator.allocate(1)

    def _release(self, pages: Iterable[Page]) -> None:
        self._allocator.release([page.companions[self.retention] for page in pages])


def _list_pages(row: Row, columns: range) -> list[Page]:
    return [page for pages in row.block_tables for page in pages[columns.start : columns.stop]]
