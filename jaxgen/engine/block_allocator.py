"""Allocates the pages of one group's KV cache, with a reference count for each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import NO_PAGE


@dataclass(eq=False, slots=True)
class Page:
    """A page, and a node of a `PrefixCache`."""

    id: int  # NO_PAGE once it has been reused.
    reference_count: int = 1
    tokens: tuple[int, ...] = ()
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)  # Sorted by `tokens`.
    companions: dict[Retention, "Page"] = field(default_factory=dict)  # See `BoundedPool`.


class BlockAllocator:
    """Reuses free pages, least recently freed first, before it touches a new one.

    A CPU commits memory only for touched pages. A free page keeps its prefix until it is reused.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._touched_count = 0
        self._free: dict[Page, None] = {}

    @property
    def free_count(self) -> int:
        return self.capacity - self._touched_count + len(self._free)

    def allocate(self, count: int) -> list[Page]:
        return [Page(self._take_id()) for _ in range(count)]

    def retain(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.reference_count += 1
            self._free.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):  # A prefix outlives what follows it.
            page.reference_count -= 1
            if not page.reference_count:
                self._free[page] = None

    def _take_id(self) -> int:
        if not self._free:
            self._touched_count += 1
            return self._touched_count - 1
        page = next(iter(self._free))
        del self._free[page]
        if page.parent:
            page.parent.children.remove(page)
        page_id, page.id = page.id, NO_PAGE
        return page_id
