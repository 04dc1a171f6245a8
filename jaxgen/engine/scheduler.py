"""Decides which rows run, on which group, and in which pages. It never touches a device."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import count_pages
from jaxgen.engine.block_allocator import BlockAllocator
from jaxgen.engine.bounded_pool import BoundedPool
from jaxgen.engine.encoder import EncoderQueue
from jaxgen.engine.prefill_queue import PrefillQueue
from jaxgen.engine.prefix_cache import PrefixMatch
from jaxgen.engine.row import Row
from jaxgen.planning.memory import MemoryPlan

type Allocators = Mapping[Retention | None, BlockAllocator]  # One for each of a group's pools.


class Dependent(Protocol):
    """Pages that a group's rows need in other block tables. See `engine.auxiliary`."""

    def admit(self, row: Row) -> bool: ...

    def can_continue(self, row: Row) -> bool:
        """Takes in the row's new tokens. Returns False if the row must be recomputed."""
        ...

    def extend(self, row: Row) -> bool: ...

    def retain_only(self, rows: Sequence[Row]) -> None:
        """Frees the pages of all other rows."""


class AttentionGroup:
    """The rows and pages of devices that share a pool. It is a whole replica, unless `tensor` is large."""

    def __init__(self, allocators: Allocators, plan: MemoryPlan) -> None:
        allocator, page_size = allocators[None], plan.page_size
        self.running: list[Row] = []  # Oldest first.
        self.pools = [BoundedPool(allocators[pool.retention], pool, page_size) for pool in plan.bounded_pools]
        self.prefill_queue = PrefillQueue(allocator, page_size, self.pools)
        self.encoder_queue = EncoderQueue(allocator, page_size)
        self._allocator, self._page_size, self._max_rows = allocator, page_size, plan.max_batch_size
        self.dependents: list[Dependent] = []
        self.sequence_count = 1  # The sequences of each row that this model runs.

    def admit(self, row: Row) -> bool:
        if len(self.running) >= max(self._max_rows // (row.beams * self.sequence_count), 1):
            return False
        # If only some succeed, those are prefilled, and freed by the next `release_dependents`.
        if not all(dependent.admit(row) for dependent in self.dependents):
            return False
        keys = row.compute_prefix_keys()
        match = self.prefill_queue.prefix_cache.find_longest_prefix(keys[: row.max_cached_length])
        if self._admit_after(row, keys, self.prefill_queue.limit_match(match), len(match.full_pages)):
            return True
        # The snapshots of a shared prefix must not keep a row from running that fits without them.
        return not self.running and self._admit_after(row, keys, PrefixMatch([], None, 0), 0)

    def _admit_after(self, row: Row, keys: list[int], match: PrefixMatch, common_count: int) -> bool:
        """`common_count` full pages are in the prefix cache, of which the row can skip those of `match`."""
        shared_count = len(keys) // self._page_size  # Among the row's beams.
        # A search that starts over needs room to get further than before, or it might never end.
        own_count = (
            count_pages(max(row.max_stored_length, row.discarded_length), self._page_size) - shared_count
        )
        encoder_count = self.encoder_queue.count_new_pages(row, self.running)
        reused_count = sum(page.reference_count > 0 for page in match.full_pages)
        needed_count = (
            shared_count + own_count * row.beams + encoder_count - reused_count + bool(match.partial_page)
        )
        # A spare page for each running beam keeps the new row from being preempted at once.
        if needed_count + len(self.running) * row.beams > self._allocator.free_count:
            return False
        copies = bool(match.partial_page)
        for pool in self.pools:
            if not pool.has_room(row, match.full_pages, common_count, copies):
                return False

        pages, copy = self.prefill_queue.add(row, keys, match)
        row.block_tables = [pages, *(pages[:shared_count] for _ in range(row.beams - 1))]
        for shared in row.block_tables[1:]:
            self._allocator.retain(shared)
        row.encoder_pages = self.encoder_queue.add(row, self.running)
        row.admitted_length = len(row.tokens)
        self.running.append(row)
        self._extend_tables(row)
        for pool in self.pools:
            pool.add(row, len(match.full_pages), common_count, copy)
        return True

    def can_continue(self, row: Row) -> bool:
        return row.max_step_count > 0 and all(dependent.can_continue(row) for dependent in self.dependents)

    def release_dependents(self) -> None:
        for dependent in self.dependents:
            dependent.retain_only(self.running)

    def extend(self, row: Row) -> bool:
        """Gives `row` the pages for its next decode chunk, if there are enough."""
        if not all(dependent.extend(row) for dependent in self.dependents):
            return False
        for pool in self.pools:
            if not pool.make_room(row):
                return False
        if not self._extend_tables(row):
            return False
        for pool in self.pools:
            pool.extend(row)
        return True

    def _extend_tables(self, row: Row) -> bool:
        width = count_pages(row.max_stored_length, self._page_size)
        if width == len(row.block_tables[-1]):
            return True
        if sum(width - len(pages) for pages in row.block_tables) > self._allocator.free_count:
            return False
        for pages in row.block_tables:
            pages += self._allocator.allocate(width - len(pages))
        return True

    def remove(self, row: Row) -> None:
        self.running.remove(row)
        for pool in self.pools:
            pool.remove(row)
        for pages in (*row.block_tables, row.encoder_pages):
            self._allocator.release(pages)
        row.block_tables, row.encoder_pages = [], []


class Scheduler:
    """The rows of one call. Its prefix caches end with it, since the weights may then change."""

    def __init__(self, allocators: Sequence[Allocators], plan: MemoryPlan) -> None:
        self.waiting: deque[Row] = deque()
        self.groups = [AttentionGroup(group_allocators, plan) for group_allocators in allocators]

    @property
    def running(self) -> list[Row]:
        return [row for group in self.groups for row in group.running]

    def schedule(self) -> None:
        """Reserves pages for the running rows' next decode chunk, then admits waiting rows while they fit."""
        for group in self.groups:
            group.release_dependents()
            for row in list(group.running):
                if row.block_tables and not group.can_continue(row):
                    self._preempt(group, row)
                    group.release_dependents()
                while row.block_tables and not group.extend(row):
                    self._preempt(group, group.running[-1])
                    group.release_dependents()
        while self.waiting:
            emptiest_first = sorted(self.groups, key=lambda group: len(group.running))
            if not any(group.admit(self.waiting[0]) for group in emptiest_first):
                break
            self.waiting.popleft()

    def preempt_all(self) -> None:
        """Frees every page. The rows wait, and are recomputed when they are admitted again."""
        for group in self.groups:
            group.prefill_queue.cancel()
            while group.running:
                self._preempt(group, group.running[-1])

    def _preempt(self, group: AttentionGroup, row: Row) -> None:
        group.remove(row)
        row.discard_device_state()
        self.waiting.appendleft(row)
