"""Schedules an encoder's inputs. Rows with the same input share its pages and its forward pass."""

import itertools
from collections.abc import Iterator, Sequence

from jaxgen.cache.paged import count_pages
from jaxgen.cache.tokens import Tokens
from jaxgen.engine.block_allocator import BlockAllocator, Page
from jaxgen.engine.packing import Span, pack_tokens, pad_each
from jaxgen.engine.row import Row
from jaxgen.planning.buckets import MIN_PREFILL_ROWS, Buckets, count_prefill_rows
from jaxgen.text.prompts import Prompt

type Chunk = list[tuple[Prompt, list[Page]]]


class EncoderQueue:
    """One attention group's inputs that have pages, but have not been encoded yet."""

    def __init__(self, allocator: BlockAllocator, page_size: int) -> None:
        self._allocator, self._page_size = allocator, page_size
        self._inputs: Chunk = []

    def count_new_pages(self, row: Row, running: Sequence[Row]) -> int:
        is_new = row.source and not _find_shared_pages(row.source, running)
        return count_pages(row.source.length, self._page_size) if row.source and is_new else 0

    def add(self, row: Row, running: Sequence[Row]) -> list[Page]:
        """Returns the pages of the row's encoder output. A decoder-only model has none."""
        if not row.source:
            return []
        if pages := _find_shared_pages(row.source, running):
            self._allocator.retain(pages)
            return pages
        pages = self._allocator.allocate(count_pages(row.source.length, self._page_size))
        self._inputs.append((row.source, pages))
        return pages

    def take_chunks(self, buckets: Buckets) -> list[Chunk]:
        """Packs whole inputs into chunks, first-fit decreasing, since an encoder is bidirectional."""
        chunks: list[Chunk] = []
        free_sizes: list[int] = []
        for source, pages in sorted(self._inputs, key=lambda entry: -entry[0].length):
            length = source.length
            index = next((index for index, size in enumerate(free_sizes) if length <= size), len(chunks))
            if index == len(chunks):
                chunks.append([])
                free_sizes.append(buckets.get_encoder_size(max(length, buckets.prefill_sizes[-1])))
            chunks[index].append((source, pages))
            is_full = len(chunks[index]) == MIN_PREFILL_ROWS
            free_sizes[index] = 0 if is_full else free_sizes[index] - length
        self._inputs.clear()
        return chunks


def pack_encoder_chunks(
    queues: Sequence[EncoderQueue], buckets: Buckets
) -> Iterator[tuple[Tokens, list[list[Page]]]]:
    """Empties the queues. Yields the tokens and the block tables of each forward pass."""
    for chunks in itertools.zip_longest(*(queue.take_chunks(buckets) for queue in queues), fillvalue=()):
        size = buckets.get_encoder_size(max(sum(source.length for source, _ in chunk) for chunk in chunks))
        spans = [
            [Span(source.token_ids, source.embeddings, range(source.length)) for source, _ in chunk]
            for chunk in chunks
        ]
        embeddings = next(filter(None, spans))[0].embeddings
        tables = pad_each([[pages for _, pages in chunk] for chunk in chunks], count_prefill_rows(size), [])
        yield pack_tokens(spans, size, 0 if embeddings is None else embeddings.shape[1]), tables


def _find_shared_pages(source: Prompt, running: Sequence[Row]) -> list[Page] | None:
    matches = (row for row in running if row.source and row.source.fingerprint == source.fingerprint)
    return next((row.encoder_pages for row in matches), None)
