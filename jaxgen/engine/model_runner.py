"""Runs what a scheduler has queued on the devices: encoder inputs, page copies and prefill chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import NO_PAGE, BlockTable, Cache, EncoderCache, get_table_width
from jaxgen.cache.tokens import Tokens
from jaxgen.decode import step
from jaxgen.decode.encoder import encode
from jaxgen.engine.block_allocator import Page
from jaxgen.engine.encoder import pack_encoder_chunks
from jaxgen.engine.kv_cache import KVCache
from jaxgen.engine.packing import Span, pack_tokens, pad_each
from jaxgen.engine.prefill_queue import Round, Segment
from jaxgen.engine.programs import get_programs
from jaxgen.engine.row import Row
from jaxgen.engine.scheduler import AttentionGroup, Scheduler
from jaxgen.kernels.attend import copy_pages
from jaxgen.models.protocol import Model
from jaxgen.planning.buckets import Buckets, count_prefill_rows, get_buffer_length
from jaxgen.sharding import put

_COPIES_PER_CALL = 64


class ModelRunner:
    """Serves one call. Its sizes only grow, so that the call needs few programs."""

    def __init__(self, model: Model, kv_cache: KVCache, buckets: Buckets, max_length: int = 0) -> None:
        """`max_length` replaces the context length as the limit of the buffer."""
        self.spec, self.kv_cache, self.buckets, self.mesh = model.spec, kv_cache, buckets, kv_cache.mesh
        self._weights, structure = jax.tree.flatten(model)
        self._programs = get_programs(structure, buckets)
        self.buffer_length = self._source_length = self._embed = 0
        self._max_length = max_length or kv_cache.plan.context_length

    def run_program(self, function: Callable, *arguments: Any, donate: bool = True) -> Any:
        return self._programs.run(function, self._weights, *arguments, donate=donate)

    def build_cache(
        self,
        groups: Sequence[AttentionGroup],
        rows: Sequence[Row | None],
        beams: int = 1,
        positions: Sequence[range] = (),
    ) -> Cache:
        """Returns the cache with a table row for each beam of `rows`. See `update_cache`.

        `positions` are those that each row runs, by default in its next decode chunk.
        """
        tables = [pages for row in rows for pages in (row.block_tables[:beams] if row else [[]] * beams)]
        cache = self._build_cache(tables, self.buffer_length)
        if groups[0].pools:
            positions = positions or [row.decode_positions if row else range(0) for row in rows]
            by_beam = [row_positions for row_positions in positions for _ in range(beams)]
            cache = cache.replace(bounded_tables=self._build_bounded_tables(groups, tables, by_beam))
        if not self.spec.source_length:
            return cache
        table = self._build_table(
            [row.encoder_pages if row else [] for row in rows for _ in range(beams)], self._source_length
        )
        lengths = np.repeat(
            np.array([row.source.length if row and row.source else 0 for row in rows], np.int32), beams
        )
        return cache.replace(encoder=EncoderCache(table, put(lengths, self.mesh, "pages")))  # type: ignore[arg-type]

    def update_cache(self, cache: Cache) -> None:
        """Keeps the pools that a program returned. It consumed those that it was given."""
        self.kv_cache.layers[: len(cache.layers)] = cache.layers

    def prefill(self, scheduler: Scheduler) -> None:
        for _, tokens, cache in self.iterate_prefill_chunks(scheduler):
            self.update_cache(self.run_program(step.prefill, cache, tokens))

    def iterate_prefill_chunks(
        self, scheduler: Scheduler
    ) -> Iterator[tuple[list[list[Segment]], Tokens, Cache]]:
        """Yields each chunk for the caller to run, with each group's segments in it."""
        self._grow_sizes(scheduler.running)
        self._run_encoder(scheduler.groups)
        for rounds in zip(*(group.prefill_queue.rounds for group in scheduler.groups), strict=True):
            self._copy_pages(scheduler.groups, rounds)
            while token_count := max(prefill_round.token_count for prefill_round in rounds):
                size = self.buckets.get_prefill_size(token_count)
                row_count = count_prefill_rows(size)
                chunks = [prefill_round.take_chunk(size, row_count) for prefill_round in rounds]
                spans = [
                    [Span(row.tokens, row.request.prompt.embeddings, positions) for row, positions in chunk]
                    for chunk in chunks
                ]
                rows = pad_each([[segment.row for segment in chunk] for chunk in chunks], row_count, None)
                ranges = pad_each(
                    [[segment.positions for segment in chunk] for chunk in chunks], row_count, range(0)
                )
                cache = self.build_cache(scheduler.groups, rows, positions=ranges)
                yield chunks, pack_tokens(spans, size, self._embed), cache
        for group in scheduler.groups:
            group.prefill_queue.reset()

    def grow_buffer(self, rows: Sequence[Row]) -> None:
        longest = max([self.buffer_length, *(row.min_buffer_length for row in rows)])
        self.buffer_length = get_buffer_length(longest, self._max_length)

    def _grow_sizes(self, rows: Sequence[Row]) -> None:
        self.grow_buffer(rows)
        if self.spec.source_length:
            longest = max(self._source_length, *(row.source.length for row in rows if row.source))
            self._source_length = get_buffer_length(longest, self.spec.source_length)
        embeddings = (row.request.prompt.embeddings for row in rows)
        self._embed = self._embed or next(
            (vectors.shape[1] for vectors in embeddings if vectors is not None), 0
        )

    def _copy_pages(self, groups: Sequence[AttentionGroup], rounds: Sequence[Round]) -> None:
        def list_ids(group: AttentionGroup, page: Page) -> list[int]:
            return [page.id, *(pool.get_page_id(page) for pool in group.pools)]

        pairs = [
            [(list_ids(group, source), list_ids(group, target)) for source, target in prefill_round.copies]
            for group, prefill_round in zip(groups, rounds, strict=True)
        ]
        retentions = [pool.retention for pool in groups[0].pools]
        no_pair = [0] * (1 + len(retentions)), [NO_PAGE] * (1 + len(retentions))
        for start in range(0, max(map(len, pairs)), _COPIES_PER_CALL):
            batch = pad_each(
                [copies[start : start + _COPIES_PER_CALL] for copies in pairs], _COPIES_PER_CALL, no_pair
            )
            cache = self._build_cache([[]] * len(rounds), 0)
            ids, *bounded_ids = np.moveaxis(np.array(batch, np.int32), 2, 0)
            by_retention = dict(zip(retentions, bounded_ids, strict=True))
            self.update_cache(self.run_program(_copy_page_pairs, cache, ids, by_retention))

    def _run_encoder(self, groups: Sequence[AttentionGroup]) -> None:
        for tokens, tables in pack_encoder_chunks([group.encoder_queue for group in groups], self.buckets):
            self.update_cache(
                self.run_program(encode, self._build_cache(tables, self._source_length), tokens)
            )

    def _build_cache(self, tables: Sequence[Sequence[Page]], length: int) -> Cache:
        layers = tuple(self.kv_cache.layers[: len(self.spec.layer_specs)])
        table = self._build_table(tables, length)
        return Cache(layers, table, self.mesh, self.kv_cache.kernels, retentions=self.spec.retentions)

    def _build_bounded_tables(
        self, groups: Sequence[AttentionGroup], tables: Sequence[Sequence[Page]], positions: Sequence[range]
    ) -> dict[Retention, BlockTable]:
        shape = len(tables), get_table_width(self.buffer_length, self.kv_cache.plan.page_size)
        bounded = {pool.retention: np.full(shape, NO_PAGE, np.int32) for pool in groups[0].pools}
        for index, (pages, row_positions) in enumerate(zip(tables, positions, strict=True)):
            for pool in groups[index * len(groups) // len(tables)].pools if pages else ():
                first, page_ids = pool.list_page_ids(pages, row_positions)
                bounded[pool.retention][index, first : first + len(page_ids)] = page_ids
        return put(bounded, self.mesh, "pages")  # type: ignore[arg-type]

    def _build_table(self, tables: Sequence[Sequence[Page]], length: int) -> jax.Array:
        table = np.full(
            (len(tables), get_table_width(length, self.kv_cache.plan.page_size)), NO_PAGE, np.int32
        )
        for entries, pages in zip(table, tables, strict=True):
            entries[: len(pages)] = [page.id for page in pages]
        return put(table, self.mesh, "pages")  # type: ignore[return-value]


def _copy_page_pairs(
    _: Model, cache: Cache, pairs: jax.Array, bounded_pairs: dict[Retention, jax.Array]
) -> Cache:
    for retention, ids in ((None, pairs), *bounded_pairs.items()):
        cache = copy_pages(cache, ids[:, 0], ids[:, 1], retention)
    return cache.constrain_layers()
