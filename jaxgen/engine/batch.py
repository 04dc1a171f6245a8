"""The decode batch on the devices: which row has which slot, and the size that the batch is compiled for."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxgen.cache.paged import round_up
from jaxgen.decode.rows import Prompts, take_rows
from jaxgen.decode.step import Slots, StepConfig, start_slots
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.packing import pack_prompts, pad_each
from jaxgen.engine.row import Row
from jaxgen.engine.scheduler import AttentionGroup
from jaxgen.models.protocol import Model
from jaxgen.sharding import constrain, put
from jaxgen.transforms.base import Finish

_SLOTS_PER_START = 32  # On each group.
_start_slots = jax.jit(start_slots, static_argnums=2)  # Caches its trace.


class _SlotLayout(struct.PyTreeNode):
    mesh: Mesh = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)


class Batch:
    """A slot holds one request, and takes a device row for each of its beams."""

    def __init__(self, runner: ModelRunner, beams: int) -> None:
        self._runner, self._beams = runner, beams
        self._layout = _SlotLayout(runner.mesh, runner.kv_cache.plan.page_size)
        self._state_type: tuple = ()
        self.size = 0  # Slots on each group.
        self.rows: list[Row | None] = []  # By slot, one group after another.
        self.slots: Slots

    def get_size(self, request_count: int) -> int:
        """Returns the slots for a group with `request_count` requests. Its devices split them."""
        beams, runner = self._beams, self._runner
        row_count = min(
            runner.buckets.get_batch_size(request_count * beams),
            round_up(runner.kv_cache.plan.max_batch_size, 8),
        )
        return round_up(max(row_count // beams, request_count), runner.mesh.shape["tensor"])

    def must_rebuild(self, config: StepConfig) -> bool:
        """Whether the slots' arrays change their shapes, so that every row starts again from its tokens."""
        return self._get_state_type(config) != self._state_type

    def _get_state_type(self, config: StepConfig) -> tuple:
        return self._runner.buffer_length, jax.tree.structure(config.rules)

    def assign_slots(self, groups: Sequence[AttentionGroup], config: StepConfig) -> None:
        """Gives each running row a slot, and starts the new ones."""
        running = [row for group in groups for row in group.running]
        size = self.get_size(max(len(group.running) for group in groups))
        size = size if self._runner.buckets.shrinks_batches else max(size, self.size)
        state_type = self._get_state_type(config)
        if state_type != self._state_type:
            for row in running:
                row.discard_device_state()
            self.rows = [None] * (size * len(groups))
            self.slots = self._create_empty_slots(config, running[0])
        elif size != self.size:
            self._resize(groups, size)
        self.size, self._state_type = size, state_type

        changed_slots = []
        for number, group in enumerate(groups):
            new_rows = (row for row in group.running if not row.has_device_state)
            for slot in range(number * size, (number + 1) * size):
                if (old_row := self.rows[slot]) and old_row.has_device_state:
                    continue
                self.rows[slot] = next(new_rows, None)
                if old_row or self.rows[slot]:  # A preempted row is still running on the device.
                    changed_slots.append(slot)
        self._start_rows(changed_slots, config, running[0], min(size, _SLOTS_PER_START) * len(groups))

    def _resize(self, groups: Sequence[AttentionGroup], size: int) -> None:
        old_slots = {row: slot for slot, row in enumerate(self.rows)}
        self.rows = pad_each(
            [[row for row in group.running if row.has_device_state] for group in groups], size, None
        )
        sources = self._list_device_rows([old_slots[row] if row else -1 for row in self.rows])
        self.slots = self._runner.run_program(_move_slots, self.slots, sources, self._layout, donate=False)

    def _create_empty_slots(self, config: StepConfig, example: Row) -> Slots:
        """They are built on the host, which needs no program."""
        prompts = pack_prompts(
            config.rules, [None] * self._beams, self._runner.buffer_length, example.request
        )
        shapes, row_count = (
            _start_slots.eval_shape(config, prompts, self._layout.page_size),
            len(self.rows) * self._beams,
        )
        rows, search = jax.tree.map(lambda leaf: np.zeros((row_count, *leaf.shape[1:]), leaf.dtype), shapes)
        rows.progress.finish[:] = Finish.LENGTH
        return put(Slots(rows, search), self._layout.mesh, "rows")

    def _start_rows(self, slots: list[int], config: StepConfig, example: Row, call_size: int) -> None:
        for start in range(0, len(slots), call_size):
            call_slots = slots[start : start + call_size]
            rows = [self.rows[slot] for slot in call_slots] + [None] * (call_size - len(call_slots))
            entries = [(row.request, row.tokens) if row else None for row in rows for _ in range(self._beams)]
            prompts = pack_prompts(config.rules, entries, self._runner.buffer_length, example.request)
            targets = self._list_device_rows(call_slots + [len(self.rows)] * (call_size - len(call_slots)))
            self.slots = self._runner.run_program(
                _insert_rows, self.slots, config, prompts, targets, self._layout
            )
            for row in filter(None, rows):
                row.has_device_state = True

    def _list_device_rows(self, slots: Sequence[int]) -> np.ndarray:
        return (np.array(slots)[:, None] * self._beams + np.arange(self._beams)).ravel().astype(np.int32)


def _insert_rows(
    _: Model,
    slots: Slots,
    config: StepConfig,
    prompts: Prompts,
    targets: Int[Array, "rows"],
    layout: _SlotLayout,
) -> Slots:
    started = start_slots(config, prompts, layout.page_size)
    return constrain(
        jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), slots, started),
        layout.mesh,
        "rows",
    )


def _move_slots(_: Model, slots: Slots, sources: Int[Array, "rows"], layout: _SlotLayout) -> Slots:
    """A negative source leaves its slot empty."""
    rows, search = take_rows(slots, sources)
    progress = rows.progress.replace(finish=jnp.where(sources < 0, Finish.LENGTH, rows.progress.finish))
    return constrain(Slots(rows.replace(progress=progress), search), layout.mesh, "rows")
