"""The host's block tables, against a simulated device whose pages record which prefix they hold."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen.cache.kinds import FullPages, RecurrentState, SlidingWindow
from jaxgen.cache.paged import NO_PAGE
from jaxgen.cache.spec import ModelSpec
from jaxgen.decode.step import CHUNK_STEPS
from jaxgen.engine.kv_cache import KVCache
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.row import Row
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.planning.buckets import Buckets
from jaxgen.planning.memory import MemoryPlan
from jaxgen.planning.pools import list_bounded_pools
from jaxgen.sharding import ShardingRules
from tests.support import Scripted

PAGE_SIZE, CHUNK_SIZE = XlaPagedAttention.page_size, 200
STATE = RecurrentState(heads=1, shapes=((1, 1),))
FULL, SHORT_WINDOW, LONG_WINDOW = (
    FullPages(kv_heads=1, head_dim=1),
    *(SlidingWindow(kv_heads=1, head_dim=1, window=window) for window in (20, 130)),
)


class HostCache(KVCache):
    def _create_pool(self, shape, axes):
        return None


class SimulatedRunner(ModelRunner):
    """A slot, or a state, holds the tokens up to its own. Every read checks them."""

    def __init__(self, kinds, rows=8, pages=400, window_pages=400):
        sizes = {"kv_heads": 1, "head_dim": 1, "cache_dtype": jnp.float32}
        spec = ModelSpec(vocab_size=4, context_length=4096, layers=len(kinds), layer_caches=kinds, **sizes)
        kernels = Kernels(XlaMatmul(), XlaPagedAttention())
        pools = list_bounded_pools(spec, kernels.attention, CHUNK_SIZE)
        plan = MemoryPlan(
            max_batch_size=rows,
            page_count=pages,
            row_pages=pages - 1,
            page_size=PAGE_SIZE,
            page_bytes=1,
            context_length=4096,
            bounded_pools=tuple(pool.resize(rows, window_pages, pages) for pool in pools),
        )
        kv_cache = HostCache(spec, ShardingRules().create_mesh(), plan, kernels)
        super().__init__(
            Scripted(0, 0, spec), kv_cache, Buckets(batch_sizes=(rows,), prefill_sizes=(CHUNK_SIZE,))
        )
        self.page_counts = {None: pages} | {pool.retention: pool.total_pages for pool in plan.bounded_pools}
        self.pools = {retention: {} for retention in self.page_counts}
        self.prefilled_count = 0

    def run_program(self, function, cache, pairs, bounded_pairs):
        for retention, ids in ((None, pairs), *bounded_pairs.items()):
            for source, target in ids[ids[:, 1] != NO_PAGE].tolist():
                self.pools[retention][target] = dict(self.pools[retention][source])
        return cache

    def forward(self, cache, segments):
        """Attention stores every token of a pass before it reads. A recurrence takes them in order."""
        for retention, table in cache.tables.items():
            pool, table = self.pools[retention], np.asarray(table).tolist()
            is_cumulative = retention and retention.is_cumulative
            for pages, (tokens, positions) in zip(table, segments, strict=False):
                for position in positions:
                    if is_cumulative and position:
                        assert pool[pages[(position - 1) // PAGE_SIZE]][0] == tokens[:position]
                    page = pages[position // PAGE_SIZE]
                    assert page < self.page_counts[retention]
                    slot = 0 if is_cumulative else position % PAGE_SIZE
                    pool.setdefault(page, {})[slot] = tokens[: position + 1]
            for pages, (tokens, positions) in zip(table, () if is_cumulative else segments, strict=False):
                first = max(positions.start - retention.history, 0) if retention else 0
                for key in range(first, positions.stop):
                    assert pool[pages[key // PAGE_SIZE]][key % PAGE_SIZE] == tokens[: key + 1]

    def generate(self, prompts, new_token_counts, generator):
        with self.kv_cache.open_scheduler() as scheduler:
            scheduler.waiting += map(create_row, prompts, new_token_counts)
            while scheduler.waiting or scheduler.running:
                self.kv_cache.schedule(scheduler)
                for (chunk,), _, cache in self.iterate_prefill_chunks(scheduler):
                    self.forward(cache, [(bytes(row.tokens), positions) for row, positions in chunk])
                    self.prefilled_count += sum(len(positions) for _, positions in chunk)
                self._decode(scheduler.groups[0], generator)
            return self.kv_cache._allocators[0]

    def _decode(self, group, generator):
        cache, segments = self.build_cache([group], group.running), []
        for row in list(group.running):
            positions = row.decode_positions[: generator.integers(1, CHUNK_STEPS + 1)]
            row.tokens += generator.integers(0, 4, len(positions)).tolist()
            segments.append((bytes(row.tokens), positions))
            if not row.decode_positions:
                group.remove(row)
        self.forward(cache, segments)


def create_row(tokens, new_token_count):
    prompt = SimpleNamespace(
        token_ids=tokens, healed_bytes=(), pending_choices=(), source=None, embeddings=None
    )
    config = SimpleNamespace(num_beams=1)
    return Row(
        SimpleNamespace(prompt=prompt, config=config, max_new_tokens=new_token_count, max_length=4096),
        list(tokens),
    )


@pytest.mark.parametrize("sizes", [{}, {"pages": 24}, {"window_pages": 0, "rows": 2}], ids=str)
@pytest.mark.parametrize(
    "kinds", [(SHORT_WINDOW,), (FULL, LONG_WINDOW), (FULL, STATE), (SHORT_WINDOW, LONG_WINDOW, STATE)]
)
def test_every_token_reads_its_own_prefix_and_no_page_leaks(kinds, sizes):
    generator, runner = np.random.default_rng(len(kinds)), SimulatedRunner(kinds, **sizes)
    prompts = [generator.integers(0, 4, 700).tolist()]
    for _ in range(40):
        earlier = prompts[-min(generator.geometric(0.4), len(prompts))]
        cut = generator.choice([1, 63, 64, 65, 129, 300, 700, 700])
        prompts.append(earlier[:cut] + generator.integers(0, 4, generator.choice([0, 0, 1, 9, 200])).tolist())
    allocators = runner.generate(prompts, generator.integers(1, 150, len(prompts)).tolist(), generator)
    assert all(allocator.free_count == allocator.capacity for allocator in allocators.values())
    assert runner.prefilled_count < sum(map(len, prompts)) or sizes


@pytest.mark.parametrize("kind", [LONG_WINDOW, STATE])
def test_shared_prefix_is_computed_once_for_rows_that_start_later(kind):
    generator, runner = np.random.default_rng(0), SimulatedRunner((FULL, kind), rows=4)
    shared = generator.integers(0, 4, 10 * PAGE_SIZE).tolist()
    prompts = [[*shared, 4 + index, 0] for index in range(12)]
    runner.generate(prompts, range(200, 320, 10), generator)
    assert runner.prefilled_count == len(shared) + len(prompts)


@pytest.mark.parametrize("kind", [LONG_WINDOW, STATE])
def test_samples_share_all_of_their_prefill(kind):
    generator, runner = np.random.default_rng(0), SimulatedRunner((FULL, kind))
    runner.generate([generator.integers(0, 4, 300).tolist()] * 8, [5] * 8, generator)
    assert runner.prefilled_count == 299


def test_sliding_window_takes_the_same_pages_at_any_row_length():
    def count_touched_pages(length):
        generator, runner = np.random.default_rng(0), SimulatedRunner((FULL, LONG_WINDOW))
        runner.generate([generator.integers(0, 4, length).tolist()], [length // 2], generator)
        return [len(pool) for pool in runner.pools.values()]

    (short_full, short_window), (long_full, long_window) = map(count_touched_pages, (1024, 2048))
    assert (short_full, long_full) == (24, 48)
    assert short_window == long_window <= (2 * LONG_WINDOW.window + CHUNK_SIZE) // PAGE_SIZE + 5
