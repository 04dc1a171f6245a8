"""Divides a device's memory among weights, the KV cache and working space."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import jax
from flax import nnx

from jaxgen.cache.paged import count_pages
from jaxgen.cache.spec import ModelSpec
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.quantised import list_quantised_weights
from jaxgen.models.parameters import count_weight_bytes
from jaxgen.models.protocol import Model
from jaxgen.planning.activations import count_activations, count_dequantised_bytes
from jaxgen.planning.buckets import choose_buckets
from jaxgen.planning.mesh import Layout
from jaxgen.planning.pools import PoolPlan, count_page_bytes, list_bounded_pools
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import count_shards

_USABLE_FRACTION = 0.98  # The rest is for fragmentation, library workspaces and the transforms' tables.
# Logits, their transformed copy and the sampler's weights in float32, and two copies of the penalties' state.
_BYTES_PER_LOGIT = 3 * 4 + 2 * 6
_BYTES_PER_DRAFT_LOGIT = 3 * 4  # A large batch that speculates also has the logits of three draft tokens.
_MAX_BUFFER_TOKENS = 2**16  # A batch of longer rows is far from full.
_SHORT_ROW_TOKENS = 256  # No more rows run than the cache could hold at this length.
_EMULATED_CACHE_TOKENS = 16_384  # XLA's CPU back end converts a whole fp8 pool to index it.
_MIN_CACHE_TOKENS = 64
_INT8_BYTES_PER_WEIGHT = 1.02  # With the scales, and the weights that are not quantised.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The limits of one attention group. Bytes are summed over its devices."""

    max_batch_size: int
    page_count: int  # The size of the KV cache.
    row_pages: int  # The most that one row's tokens may take. Its encoder output may take as many.
    page_size: int
    page_bytes: int  # Of the layers that keep all of a row's pages. There may be none.
    context_length: int  # The model's, or less if one such row would not fit.
    working_bytes: int = 0  # Activations, logits and the transforms' state, at `max_batch_size` rows.
    speculation: bool | Literal["auto"] = "auto"
    bounded_pools: tuple[PoolPlan, ...] = ()  # Of the other layers.

    @classmethod
    def choose(cls, model: Model, layout: Layout, kernels: Kernels, options: ModelOptions) -> Self:
        if options.cache_tokens and options.cache_tokens < _MIN_CACHE_TOKENS:
            raise JaxgenError(
                f"`cache_tokens` must be at least {_MIN_CACHE_TOKENS}, got {options.cache_tokens}."
            )
        spec, budget = model.spec, _Budget.compute(model, layout, kernels, options)
        page_size, group_count = kernels.attention.page_size, layout.rules.group_count
        rows = math.ceil(options.batch_size / group_count) if options.batch_size else budget.choose_rows()
        if rows > budget.count_max_rows():
            raise JaxgenError(_describe_shortage(model, layout, kernels, options, budget))

        longest, tables_per_row = max(spec.context_length, spec.source_length or 0), _count_tables(spec)
        is_emulated = spec.fp8_cache and layout.hardware.platform == "cpu"
        cache_tokens = options.cache_tokens or is_emulated * _EMULATED_CACHE_TOKENS
        useful_pages = (
            count_pages(cache_tokens, page_size)
            if cache_tokens
            else max(rows, 64) * (count_pages(longest, page_size) + 1)
        )
        # Kernels index a pool's vectors, and those of one page past its end, with int32.
        indexable_pages = (
            2**31 // (page_size * max((layer.kv_heads for layer in spec.attention_specs), default=1)) - 2
        )
        # One page beyond the longest row lets it copy a shared prefix's last page.
        limit = min(indexable_pages, tables_per_row * useful_pages + 1)
        pages, window_pages = budget.divide_pages(rows, count_pages(longest, page_size) + 1, limit)
        row_pages = (pages - 1) // tables_per_row
        return cls(
            max_batch_size=rows,
            page_count=tables_per_row * row_pages + 1,
            row_pages=row_pages,
            page_size=page_size,
            page_bytes=budget.page_bytes,
            context_length=min(spec.context_length, row_pages * page_size),
            working_bytes=budget.activation_bytes + rows * budget.row_bytes,
            speculation=options.speculation,
            bounded_pools=budget.resize_pools(rows, window_pages, pages),
        )

    @property
    def cache_bytes(self) -> int:
        return self.page_count * self.page_bytes + sum(pool.total_bytes for pool in self.bounded_pools)

    @property
    def token_capacity(self) -> int:
        """The tokens that the KV cache holds of rows that are shorter than any sliding window."""
        windows = (pool.page_count for pool in self.bounded_pools if not pool.retention.is_cumulative)
        return min((self.page_count, *windows)) * self.page_size

    def shrink(self, page_count: int) -> Self:
        """Returns the plan with `page_count` pages, and all pools in proportion."""
        pools = (pool.scale(page_count / self.page_count, page_count) for pool in self.bounded_pools)
        return dataclasses.replace(self, page_count=page_count, bounded_pools=tuple(pools))

    def divide(self, sequence_count: int) -> Self:
        """Returns the limits of each of `sequence_count` sequences that must be in the cache together."""
        row_pages = self.row_pages // sequence_count
        return dataclasses.replace(
            self.shrink(self.page_count // sequence_count),
            row_pages=row_pages,
            context_length=min(self.context_length, row_pages * self.page_size),
        )

    def count_allocatable_pages(self, free_bytes: float) -> int:
        """Halves the cache until it fits, since another model or an optimiser may hold planned memory."""
        # A much smaller cache runs fewer rows, which need less working space.
        cache_bytes, page_count = max(free_bytes - self.working_bytes, free_bytes / 2), self.page_count
        while page_count > 1 and self.shrink(page_count).cache_bytes > cache_bytes:
            page_count //= 2
        return page_count


@dataclass(frozen=True, kw_only=True)
class _Budget:
    """What an attention group has and needs. Bytes are summed over its devices."""

    total_bytes: int
    weight_bytes: int
    activation_bytes: int
    row_bytes: int
    page_bytes: int
    pools: tuple[PoolPlan, ...]
    short_row_pages: int
    max_batch_size: int

    @classmethod
    def compute(cls, model: Model, layout: Layout, kernels: Kernels, options: ModelOptions) -> Self:
        spec, rules, attention = model.spec, layout.rules, kernels.attention
        buckets = choose_buckets(model, layout.hardware.platform, kernels)
        always_speculates = options.speculation is True or spec.draft is not None
        logit_bytes = _BYTES_PER_LOGIT + _BYTES_PER_DRAFT_LOGIT * always_speculates
        activation_bytes = buckets.prefill_sizes[-1] * count_activations(model, layout) * 4
        if options.int8_weights:
            activation_bytes += count_dequantised_bytes(model, layout)
        return cls(
            total_bytes=int(_USABLE_FRACTION * layout.hardware.device_bytes) * rules.tensor,
            weight_bytes=count_device_weight_bytes(model, layout) * rules.tensor,
            activation_bytes=activation_bytes * rules.tensor,
            row_bytes=logit_bytes * spec.logit_count + 2 * 4 * min(spec.context_length, _MAX_BUFFER_TOKENS),
            page_bytes=count_page_bytes(spec, attention)[None],
            pools=list_bounded_pools(spec, attention, buckets.divide(rules.group_count).prefill_sizes[-1]),
            short_row_pages=_count_tables(spec) * count_pages(_SHORT_ROW_TOKENS, attention.page_size),
            max_batch_size=buckets.divide(rules.group_count).batch_sizes[-1],
        )

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.weight_bytes - self.activation_bytes

    def choose_rows(self) -> int:
        """Recurrent states get at most half of the memory, so that rows can be long too."""
        windows = [pool for pool in self.pools if not pool.retention.is_cumulative]
        short_row_bytes = self.row_bytes + self.short_row_pages * self.page_bytes + 2 * self._state_bytes
        short_row_bytes += sum(
            min(self.short_row_pages, pool.row_pages) * pool.page_bytes for pool in windows
        )
        return max(min(self.max_batch_size, self.free_bytes // short_row_bytes), 1)

    def count_max_rows(self) -> int:
        """Returns the largest batch that leaves a cache for one short row. Below 1, nothing fits."""
        cache_bytes = self._count_cache_bytes(0, self.short_row_pages, self.short_row_pages)
        return (self.free_bytes - cache_bytes) // (self.row_bytes + self._state_bytes)

    def divide_pages(self, rows: int, longest_row_pages: int, limit: int) -> tuple[int, int]:
        """Returns the pages of the full layers and of the sliding windows, each at most `limit`.

        Short rows need equally many. The windows give up up to an eighth of theirs to let the longest row
        fit, and whatever `rows` rows cannot use.
        """

        def find_largest(get_page_counts: Callable[[int], tuple[int, int]]) -> int:
            return bisect.bisect(
                range(1, limit + 1),
                self.free_bytes - rows * self.row_bytes,
                key=lambda count: self._count_cache_bytes(rows, *get_page_counts(count)),
            )

        equal = find_largest(lambda count: (count, count))
        full = max(equal, min(longest_row_pages, find_largest(lambda count: (equal * 7 // 8, count))))
        window = min(find_largest(lambda count: (count, full)), full)
        return find_largest(lambda count: (window, count)), window

    def resize_pools(self, rows: int, window_pages: int, pages: int) -> tuple[PoolPlan, ...]:
        return tuple(pool.resize(rows, window_pages, pages) for pool in self.pools)

    @property
    def _state_bytes(self) -> int:
        """What each further row adds to the pools of recurrent states."""
        return sum(pool.count_row_bytes() for pool in self.pools if pool.retention.is_cumulative)

    def _count_cache_bytes(self, rows: int, window_pages: int, pages: int) -> int:
        pools = self.resize_pools(rows, window_pages, pages)
        return pages * self.page_bytes + sum(pool.total_bytes for pool in pools)


def count_device_weight_bytes(model: Model, layout: Layout) -> int:
    """Returns one device's share. A weight that declares no axes is assumed to be split over a replica."""
    mesh = layout.rules.abstract_mesh

    def count_leaf_shards(leaf: object) -> int:
        axes = getattr(leaf, "axes", None)
        return layout.replica_size if axes is None else math.prod(count_shards(mesh, axis) for axis in axes)

    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return sum(count_weight_bytes(leaf) // count_leaf_shards(leaf) for leaf in leaves)


def _count_tables(spec: ModelSpec) -> int:
    """A row has a second block table for its encoder output."""
    return 2 if spec.source_length else 1


def _describe_shortage(
    model: Model, layout: Layout, kernels: Kernels, options: ModelOptions, budget: _Budget
) -> str:
    """Each remedy that it names has been checked to fit."""
    hardware, rules = layout.hardware, layout.rules
    weight_gib, activation_gib = (
        size / rules.tensor / 2**30 for size in (budget.weight_bytes, budget.activation_bytes)
    )
    sizes = (
        f"each device has {hardware.device_bytes / 2**30:.1f} GiB, "
        f"and with `mesh.tensor` {layout.replica_size} the weights take {weight_gib:.1f} GiB "
        f"and the activations {activation_gib:.1f} GiB"
    )
    if (max_rows := budget.count_max_rows()) >= 1:
        return (
            f"A `batch_size` of {options.batch_size:,} does not fit: {sizes}. Omit it, or set it to at most "
            f"{max_rows * rules.group_count:,}."
        )

    def fits_with_weights_scaled(factor: float, extra_bytes: int = 0) -> bool:
        scaled = dataclasses.replace(budget, weight_bytes=int(budget.weight_bytes * factor) + extra_bytes)
        return scaled.count_max_rows() >= 1

    remedies, default_layout = [], Layout.choose(model, hardware, None)
    if _Budget.compute(model, default_layout, kernels, options).count_max_rows() >= 1:
        remedies.append(f"set `mesh` to {{tensor: {default_layout.replica_size}}}")
    weights = jax.tree.leaves(model)
    # `from_model` cannot convert weights, and neither option shrinks quantised ones.
    if isinstance(weights[0], jax.ShapeDtypeStruct) and not list_quantised_weights(model):
        item_size = max(weights, key=lambda weight: weight.size).dtype.itemsize
        if item_size == 4 and fits_with_weights_scaled(1 / 2):
            remedies.append("set `dtype` to bfloat16")
        extra_bytes = count_dequantised_bytes(model, layout) * rules.tensor
        if not options.quantised_dtype and fits_with_weights_scaled(
            _INT8_BYTES_PER_WEIGHT / item_size, extra_bytes
        ):
            remedies.append("set `int8_weights`")
    remedies.append(
        f"use hardware with more memory (the weights take {count_weight_bytes(model) / 2**30:.1f} GiB in all)"
    )
    return f"The model does not fit: {sizes}. To run it, {', or '.join(remedies)}."
