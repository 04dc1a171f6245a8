"""Schedules the auxiliary sequences of `ModelTransform`s. Each is a row of a scheduler of its own.

That scheduler uses the KV cache of the transform's model, so prefix caching, sliding windows and beams work
as they do for any row. A row runs only while all its sequences have pages.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxgen.cache.paged import Cache
from jaxgen.decode.auxiliary import group_by_model
from jaxgen.engine.kv_cache import divide_free_memory
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.row import Row
from jaxgen.engine.scheduler import AttentionGroup, Scheduler
from jaxgen.transforms.rules import Rules


class AuxiliaryGroup:
    """One transform's sequences, for the rows of one attention group."""

    def __init__(self, group: AttentionGroup, key: int, short_context: int | None) -> None:
        self._group, self._key, self._short_context = group, key, short_context
        self.sequences: dict[Row, Row] = {}

    def admit(self, row: Row) -> bool:
        request = row.request
        if not (prompt := request.auxiliary_prompts.get(self._key)):
            return True
        offset = len(prompt.token_ids) - len(request.prompt.token_ids)
        sequence = Row(
            dataclasses.replace(request, prompt=prompt, max_length=request.max_length + offset),
            _replace_prompt(row, prompt.token_ids),
            self._short_context,
            row.max_draft_count,
            discarded_length=row.discarded_length and row.discarded_length + offset,
        )
        if is_admitted := self._group.admit(sequence):
            self.sequences[row] = sequence
        return is_admitted

    def can_continue(self, row: Row) -> bool:
        if not (sequence := self.sequences.get(row)):
            return True
        sequence.tokens = _replace_prompt(row, sequence.request.prompt.token_ids)
        return bool(sequence.block_tables) and sequence.max_step_count > 0

    def extend(self, row: Row) -> bool:
        return row not in self.sequences or self._group.extend(self.sequences[row])

    def retain_only(self, rows: Sequence[Row]) -> None:
        kept = set(rows)
        for row in [row for row in self.sequences if row not in kept]:  # Hosts must free pages in one order.
            if (sequence := self.sequences.pop(row)).block_tables:
                self._group.remove(sequence)


def _replace_prompt(row: Row, token_ids: list[int]) -> list[int]:
    return token_ids + row.tokens[len(row.request.prompt.token_ids) :]


class _Sequences(NamedTuple):
    """The rows' own sequences, or one transform's."""

    model_index: int
    scheduler: Scheduler
    groups: Sequence[AuxiliaryGroup] = ()


class SequenceRunner:
    """Schedules and prefills all sequences of one call's rows, and builds each model's cache for decoding."""

    def __init__(self, runners: Sequence[ModelRunner], exit_stack: contextlib.ExitStack) -> None:
        """`runners` has one for each model, of which the first is the rows' own."""
        self._runners, self._exit_stack = runners, exit_stack
        self._kv_caches = [runner.kv_cache for runner in runners]
        self._max_bytes = divide_free_memory(self._kv_caches)
        self.scheduler = self._open_scheduler(0)
        self._own = _Sequences(0, self.scheduler)
        self._auxiliaries: dict[int, _Sequences] = {}

    @property
    def has_bounded_pools(self) -> bool:
        return any(kv_cache.plan.bounded_pools for kv_cache in self._kv_caches)

    @property
    def max_step_count(self) -> int:
        return min(row.max_step_count for row in self._list_running())

    @contextlib.contextmanager
    def lock_caches(self) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            for kv_cache in sorted(self._kv_caches, key=id):  # One order for all threads.
                locks.enter_context(kv_cache.lock)
            yield

    def prepare_rows(self, rules: Rules) -> None:
        for key, model_index in zip(rules.model_transforms, rules.sequence_models[1:], strict=True):
            if key not in self._auxiliaries:
                self._add_auxiliary(key, model_index)
        self._kv_caches[0].schedule(self.scheduler, self._kv_caches[1:])
        if self._auxiliaries:  # A prefill grows the buffer only for its own sequences.
            running = self._list_running()
            for runner in self._runners:
                runner.grow_buffer(running)
        for model_index, scheduler, groups in self._list_sequences():
            self._runners[model_index].prefill(scheduler)
            if groups:  # A sequence that another call preempted is admitted anew, with its row.
                scheduler.waiting.clear()

    def build_caches(self, rows: Sequence[Row | None], beams: int) -> list[Cache]:
        """Returns each model's cache, in the layout of `decode.auxiliary`. `rows` are by slot."""
        all_sequences, size = self._list_sequences(), len(rows) // len(self.scheduler.groups)
        by_model = group_by_model(all_sequences, [sequences.model_index for sequences in all_sequences])
        caches = []
        for runner, model_sequences in zip(self._runners, by_model, strict=True):
            table_rows = [
                groups[number].sequences.get(row) if row and groups else row
                for number in range(len(self.scheduler.groups))
                for _, _, groups in model_sequences
                for row in rows[number * size : (number + 1) * size]
            ]
            caches.append(runner.build_cache(model_sequences[0].scheduler.groups, table_rows, beams))
        return caches

    def update_caches(self, caches: Sequence[Cache]) -> None:
        for runner, cache in zip(self._runners, caches, strict=True):
            runner.update_cache(cache)

    def _add_auxiliary(self, key: int, model_index: int) -> None:
        scheduler, spec = self._open_scheduler(model_index), self._runners[model_index].spec
        groups = [AuxiliaryGroup(group, key, spec.short_context) for group in scheduler.groups]
        self._auxiliaries[key] = _Sequences(model_index, scheduler, groups)
        for group, auxiliary in zip(self.scheduler.groups, groups, strict=True):
            group.dependents.append(auxiliary)
            group.sequence_count += model_index == 0

    def _open_scheduler(self, model_index: int) -> Scheduler:
        opened = self._kv_caches[model_index].open_scheduler(self._max_bytes[model_index])
        return self._exit_stack.enter_context(opened)

    def _list_sequences(self) -> list[_Sequences]:
        return [self._own, *(self._auxiliaries[key] for key in sorted(self._auxiliaries))]

    def _list_running(self) -> list[Row]:
        return [row for sequences in self._list_sequences() for row in sequences.scheduler.running]
