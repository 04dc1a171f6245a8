"""One group's queue of prompt tokens that the KV cache does not hold yet."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxgen.cache.paged import count_pages
from jaxgen.engine.block_allocator import BlockAllocator, Page
from jaxgen.engine.bounded_pool import BoundedPool
from jaxgen.engine.prefix_cache import PrefixCache, PrefixMatch
from jaxgen.engine.row import Row

_ROUND_COUNT = 3  # The last one only copies.
_MIN_DEFERRED_OVERLAP = 8  # Fewer tokens are not worth another round's forward pass.


class Segment(NamedTuple):
    row: Row
    positions: range


@dataclass
class Round:
    """Pages to copy, and then tokens to run."""

    copies: list[tuple[Page, Page]] = field(default_factory=list)
    segments: deque[Segment] = field(default_factory=deque)
    token_count: int = 0

    def take_chunk(self, max_tokens: int, max_rows: int) -> list[Segment]:
        """Chunked prefill: a row that does not fit continues in the next chunk."""
        chunk: list[Segment] = []
        while self.segments and max_tokens and len(chunk) < max_rows:
            row, positions = self.segments.popleft()
            if len(positions) > max_tokens:
                self.segments.appendleft(Segment(row, positions[max_tokens:]))
            chunk.append(Segment(row, positions[:max_tokens]))
            self.token_count -= len(chunk[-1].positions)
            max_tokens -= len(chunk[-1].positions)
        return chunk


class PrefillQueue:
    """A full page can be shared at once, even within a chunk, because each layer writes before it reads.

    Part of a page must be copied, so a row that needs one waits for the round after the one that fills it.
    """

    def __init__(self, allocator: BlockAllocator, page_size: int, pools: Sequence[BoundedPool]) -> None:
        self._allocator, self._page_size, self._pools = allocator, page_size, pools
        self.prefix_cache = PrefixCache(page_size)
        self.rounds: list[Round] = []
        self._filling_round: dict[Page, int] = {}
        self._copied_from: dict[Page, tuple[Page, int]] = {}
        self.reset()

    def limit_match(self, match: PrefixMatch) -> PrefixMatch:
        """Returns the longest part of `match` after which every pool lets a row resume."""
        pages, count = match.full_pages, len(match.full_pages)
        while self._pools and not all(
            pool.can_resume(pages, count, self._filling_round) for pool in self._pools
        ):
            count -= 1
        return match if count == len(pages) else PrefixMatch(pages[:count], None, 0)

    def add(self, row: Row, keys: list[int], match: PrefixMatch) -> tuple[list[Page], Sequence[Page]]:
        """Queues the row's tokens, given as its prefix keys, after `match`.

        Returns their pages, and the source and the target of any copy.
        """
        page_size, full_count = self._page_size, len(match.full_pages)
        start = full_count * page_size
        source, overlap = self._choose_source(match, is_complete=start + match.overlap == len(keys))
        if source and not all(pool.can_copy(source, overlap, self._filling_round) for pool in self._pools):
            source = None
        self._allocator.retain([*match.full_pages, source] if source else match.full_pages)
        pages = match.full_pages + self._allocator.allocate(count_pages(len(keys) - start, page_size))

        number = max((self._filling_round.get(page, 0) for page in match.full_pages), default=0)
        if source:
            number = max(number, self._filling_round.get(source, -1) + 1)
            self.rounds[number].copies.append((source, pages[full_count]))
            self._copied_from[pages[full_count]] = source, overlap
            start += overlap
        if start < len(keys):
            self.rounds[number].segments.append(Segment(row, range(start, len(keys))))
            self.rounds[number].token_count += len(keys) - start
            for index in range(full_count, len(pages)):
                parent = pages[index - 1] if index else None
                self.prefix_cache.insert(
                    pages[index], parent, keys[index * page_size : (index + 1) * page_size]
                )
                self._filling_round[pages[index]] = number
        return pages, (source, pages[full_count]) if source else ()

    def cancel(self) -> None:
        """Drops the rounds. Any pages that they would have filled must not be found as a prefix."""
        if self._filling_round:
            self.prefix_cache = PrefixCache(self._page_size)
        self.reset()

    def reset(self) -> None:
        """Call this once the rounds have run."""
        self._allocator.release(
            [source for prefill_round in self.rounds for source, _ in prefill_round.copies]
        )
        for pool in self._pools:
            pool.finish_prefill()
        self.rounds = [Round() for _ in range(_ROUND_COUNT)]
        self._filling_round.clear()
        self._copied_from.clear()

    def _choose_source(self, match: PrefixMatch, *, is_complete: bool) -> tuple[Page | None, int]:
        source, overlap = match.partial_page, match.overlap
        if source is None or is_complete:
            return source, overlap
        while self._filling_round.get(source, 0) > 0:  # Too late for this row, but its own source may not be.
            if source not in self._copied_from:
                return None, 0
            source, copied_count = self._copied_from[source]
            overlap = min(overlap, copied_count)
        is_worthwhile = source not in self._filling_round or overlap >= _MIN_DEFERRED_OVERLAP
        return (source, overlap) if is_worthwhile else (None, 0)
