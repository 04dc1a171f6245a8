"""Prefix caching: a tree of pages, in which a path holds the keys and values of its tokens."""

import bisect
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jaxgen.engine.block_allocator import Page
from jaxgen.text.continuations import count_common_tokens

_get_tokens = operator.attrgetter("tokens")


class PrefixMatch(NamedTuple):
    full_pages: list[Page]  # Shared as they are.
    partial_page: Page | None  # Starts like the page after those, so copying it saves work.
    overlap: int  # The tokens that `partial_page` has in common.


class PrefixCache:
    def __init__(self, page_size: int) -> None:
        self._page_size, self._root = page_size, Page(-1)

    def find_longest_prefix(self, tokens: Sequence[int]) -> PrefixMatch:
        full_pages: list[Page] = []
        parent = self._root
        while True:
            start = len(full_pages) * self._page_size
            page_tokens = tuple(tokens[start : start + self._page_size])
            index = bisect.bisect_left(parent.children, page_tokens, key=_get_tokens)
            neighbours = parent.children[max(index - 1, 0) : index + 1]
            overlaps = {page: count_common_tokens(page.tokens, page_tokens) for page in neighbours}
            best = max(overlaps, key=overlaps.__getitem__, default=None)
            if best is None or not overlaps[best]:
                return PrefixMatch(full_pages, None, 0)
            if overlaps[best] < self._page_size:
                return PrefixMatch(full_pages, best, overlaps[best])
            full_pages.append(parent := best)

    def insert(self, page: Page, parent: Page | None, tokens: Sequence[int]) -> None:
        page.parent, page.tokens = parent or self._root, tuple(tokens)
        # Of pages with equal tokens, the newest is found: an older one may have lost its companions.
        bisect.insort_left(page.parent.children, page, key=_get_tokens)
