"""A loaded model's KV cache on the devices. It has one size, and exists only while a call is open."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence

import jax
from jax.sharding import Mesh

from jaxgen.cache.kinds import Retention
from jaxgen.cache.paged import Pages, get_pool_axes
from jaxgen.cache.spec import ModelSpec
from jaxgen.engine.block_allocator import BlockAllocator
from jaxgen.engine.scheduler import Allocators, Scheduler
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Kernels, PagedAttention
from jaxgen.planning.hardware import get_free_memory
from jaxgen.planning.memory import MemoryPlan
from jaxgen.sharding import count_shards, partition, sharding


class KVCache:
    """Calls that are open at the same time, such as one inside another's stream, share its pages."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, plan: MemoryPlan, kernels: Kernels) -> None:
        self.spec, self.mesh, self.plan, self.kernels = spec, mesh, plan, kernels
        self.lock = threading.RLock()  # Held while a call schedules rows or launches programs.
        self.layers: list[Pages] = []
        self._allocators: list[Allocators] = []
        self._allocated = plan  # Smaller, if other arrays hold some of the planned memory.
        self._schedulers: list[Scheduler] = []

    @contextlib.contextmanager
    def open_scheduler(self, max_bytes: float = math.inf) -> Iterator[Scheduler]:
        """The first one allocates the cache, within `max_bytes` on each group."""
        with self.lock:
            if not self._schedulers:
                self._allocate(max_bytes)
            self._schedulers.append(scheduler := Scheduler(self._allocators, self._allocated))
        try:
            yield scheduler
        finally:
            with self.lock:
                scheduler.preempt_all()
                self._schedulers.remove(scheduler)
                if not self._schedulers:
                    self.layers = []

    def schedule(self, scheduler: Scheduler, other_caches: Sequence["KVCache"] = ()) -> None:
        """Schedules at least one row, if necessary by preempting other calls, also in `other_caches`."""
        scheduler.schedule()
        if scheduler.running:
            return
        for kv_cache in (self, *other_caches):
            for other in kv_cache._schedulers:
                other.preempt_all()
        scheduler.schedule()
        if not scheduler.running:
            length = len(scheduler.waiting[0].tokens)
            capacity = min(kv_cache._allocated.token_capacity for kv_cache in (self, *other_caches))
            raise JaxgenError(
                f"A row of {length:,} tokens does not fit in the KV cache, because other arrays leave "
                f"device memory for only {capacity:,} tokens."
            )

    def _allocate(self, max_bytes: float) -> None:
        self._allocated = plan = self.plan.shrink(self._count_pages(max_bytes))
        attention, group_count = self.kernels.attention, count_shards(self.mesh, "pages")
        capacities: dict[Retention | None, int] = {None: plan.page_count}
        capacities |= {pool.retention: pool.page_count for pool in plan.bounded_pools}
        self._allocators = [
            {retention: BlockAllocator(count) for retention, count in capacities.items()}
            for _ in range(group_count)
        ]
        page_counts = capacities | {pool.retention: pool.total_pages for pool in plan.bounded_pools}
        self.layers = [
            tuple(
                self._create_pool(shape, get_pool_axes(attention, retention))
                for shape in attention.get_layer_shapes(layer, page_counts[retention] * group_count)
            )
            for layer, retention in zip(self.spec.layer_specs, self.spec.retentions, strict=True)
        ]

    def _count_pages(self, max_bytes: float) -> int:
        return self.plan.count_allocatable_pages(min(_get_free_bytes(self.mesh), max_bytes))

    def _create_pool(self, shape: jax.ShapeDtypeStruct, axes: tuple[str | None, ...]) -> jax.Array:
        return _allocate_pool(shape, axes, self.mesh, self.kernels.attention)


def divide_free_memory(kv_caches: Sequence[KVCache]) -> list[float]:
    """Returns limits at which the caches of models on one mesh hold about equally many tokens."""
    if len(kv_caches) == 1:
        return [math.inf]
    plans = [kv_cache.plan for kv_cache in kv_caches]
    cache_bytes = max(_get_free_bytes(kv_caches[0].mesh) - sum(plan.working_bytes for plan in plans), 0)
    sizes = [plan.cache_bytes / (plan.page_count * plan.page_size) for plan in plans]
    return [
        plan.working_bytes + cache_bytes * size / sum(sizes) for plan, size in zip(plans, sizes, strict=True)
    ]


def _get_free_bytes(mesh: Mesh) -> float:
    return get_free_memory(mesh) * mesh.shape["tensor"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _allocate_pool(
    shape: jax.ShapeDtypeStruct, axes: tuple[str | None, ...], mesh: Mesh, attention: PagedAttention
) -> jax.Array:
    shard = jax.ShapeDtypeStruct(sharding(mesh, *axes).shard_shape(shape.shape), shape.dtype)
    return jax.shard_map(
        lambda: attention.allocate(shard), mesh=mesh, in_specs=(), out_specs=partition(*axes), check_vma=False
    )()
