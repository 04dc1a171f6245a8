"""Continuous batching: between decode chunks, finished rows leave and waiting ones take their slots."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxgen.decode import step
from jaxgen.decode.rows import Progress, take_rows
from jaxgen.decode.step import CHUNK_STEPS, MAX_DRAFT_COUNT, State, StepConfig
from jaxgen.engine.auxiliary import SequenceRunner
from jaxgen.engine.batch import Batch
from jaxgen.engine.completion import Completion, build_completions
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.row import Row
from jaxgen.engine.scheduler import Scheduler
from jaxgen.models.protocol import Model
from jaxgen.planning.buckets import MIN_CASCADE_TOKENS
from jaxgen.sharding import to_host
from jaxgen.transforms.base import Finish, Request

_SMALL_BATCH_DRAFT_COUNT, _LARGE_BATCH_DRAFT_COUNT = MAX_DRAFT_COUNT, 3


class Generation:
    """One run of the engine, over a stream of requests that have the same number of beams."""

    def __init__(self, runners: Sequence[ModelRunner], config: StepConfig, beams: int) -> None:
        """`runners` has the model's, and then one for each of `config.second_models`."""
        self._runners, runner = runners, runners[0]
        self._runner, self._config, self._beams = runner, config, beams
        self._kv_cache, self._batch = runner.kv_cache, Batch(runner, beams)
        speculation, spec = runner.kv_cache.plan.speculation, runner.spec
        self._can_speculate = (
            speculation is not False and beams == 1 and not any(other.spec.short_context for other in runners)
        )
        self._always_speculates = speculation is True or spec.draft is not None
        self._uses_cascade = False
        self._sequences: SequenceRunner

    @property
    def scheduler(self) -> Scheduler:
        return self._sequences.scheduler

    @property
    def running(self) -> list[Row]:
        return self.scheduler.running

    def run(
        self, requests: Iterator[Request], on_tokens: Callable[[int], object], max_step_count: int
    ) -> Iterator[list[tuple[Request, Completion]]]:
        """Yields the rows that ended in each decode chunk. The caller's work overlaps with the next chunk."""
        ended: list[tuple[Row, Progress]] = []
        with contextlib.ExitStack() as exit_stack:
            self._sequences = SequenceRunner(self._runners, exit_stack)
            self._fill_waiting_queue(requests)
            while self.scheduler.waiting or self.running:
                with self._sequences.lock_caches():
                    self._prepare_rows()
                    progress = self._launch_decode_chunk(max_step_count)
                yield self._build_completions(ended)
                self._fill_waiting_queue(requests)
                progress = to_host(progress, self._runner.mesh)
                with self._kv_cache.lock:
                    ended, token_count = self._collect_rows(progress)
                on_tokens(token_count)
            # The caller may score these rows from their cached prompts.
            yield self._build_completions(ended)

    def _fill_waiting_queue(self, requests: Iterator[Request]) -> None:
        """Keeps a whole batch waiting, since any chunk may end every row."""
        waiting, rules = self.scheduler.waiting, self._config.rules
        target_count = (
            max(self._kv_cache.plan.max_batch_size // self._beams, 1) * len(self.scheduler.groups) + 1
        )
        max_draft_count = _SMALL_BATCH_DRAFT_COUNT * self._can_speculate
        for request in itertools.islice(requests, max(target_count - len(waiting), 0)):
            rules = rules.extend_for(request)
            waiting.append(
                Row(request, list(request.prompt.token_ids), self._runner.spec.short_context, max_draft_count)
            )
        self._config = self._config.replace(rules=rules)

    def _prepare_rows(self) -> None:
        self._sequences.prepare_rows(self._config.rules)
        self._config = self._config.replace(
            rules=self._config.rules.load_tables([row.request for row in self.running], self._runner.mesh)
        )
        if self._must_recompute_searches():
            self.scheduler.preempt_all()
            self._prepare_rows()
        else:
            self._batch.assign_slots(self.scheduler.groups, self._config)

    def _must_recompute_searches(self) -> bool:
        """A search that is rebuilt starts over at its prompt, whose pages a bounded pool no longer holds."""
        return (
            self._beams > 1
            and self._sequences.has_bounded_pools
            and self._batch.must_rebuild(self._config)
            and any(row.has_device_state for row in self.running)
        )

    def _launch_decode_chunk(self, max_step_count: int) -> Progress:
        runner, batch = self._runner, self._batch
        config = self._config.replace(draft_count=self._get_draft_count())
        if self._kv_cache.kernels.attention.has_cascade_program and not config.draft_count:
            self._uses_cascade = self._uses_cascade or self._has_long_shared_prefixes()
        caches = tuple(
            cache.replace(use_cascade=self._uses_cascade and not config.draft_count)
            for cache in self._sequences.build_caches(batch.rows, self._beams)
        )
        step_count = min(max_step_count, self._sequences.max_step_count)
        limits = np.int32(self._get_exit_count() * self._beams), np.int32(step_count)
        (batch.slots, caches), progress = runner.run_program(
            decode_chunk, State(batch.slots, caches), config, *limits
        )
        self._sequences.update_caches(caches)
        return progress

    def _get_draft_count(self) -> int:
        if not self._can_speculate:
            return 0
        if self._batch.size == self._batch.get_size(1):
            return _SMALL_BATCH_DRAFT_COUNT
        return _LARGE_BATCH_DRAFT_COUNT * self._always_speculates

    def _has_long_shared_prefixes(self) -> bool:
        column, running = MIN_CASCADE_TOKENS // self._kv_cache.plan.page_size - 1, self.running
        pages = (row.block_tables[0][column] for row in running if len(row.block_tables[0]) > column)
        return 2 * sum(page.reference_count > 1 for page in pages) > len(running)

    def _get_exit_count(self) -> int:
        """Returns the running-slot count at which the chunk exits early, to refill or shrink the batch."""
        batch, running_count = self._batch, len(self.running)
        if self.scheduler.waiting:
            return running_count * 7 // 8
        if not self._runner.buckets.shrinks_batches:
            return 0
        smaller = (count for count in range(batch.size, 0, -1) if batch.get_size(count) < batch.size)
        count = next(smaller, 0) * len(self.scheduler.groups)
        # With uneven shares, a group can still be too full for the smaller batch at that count.
        return count if count < running_count else running_count * 7 // 8

    def _collect_rows(self, progress: Progress) -> tuple[list[tuple[Row, Progress]], int]:
        """Returns the rows that ended, each with its beams' progress, and the number of new tokens."""
        batch, ended, token_count = self._batch, [], 0
        lengths, prompt_lengths, finishes = (
            array[:: self._beams].tolist()
            for array in (progress.length, progress.prompt_length, progress.finish)
        )
        for slot, row in enumerate(batch.rows):
            if row is None or not row.has_device_state:  # Another call may have preempted it.
                continue
            first, new = slot * self._beams, slice(max(lengths[slot] - len(row.tokens), 0))
            token_count += max(lengths[slot] - max(len(row.tokens), prompt_lengths[slot]), 0)
            row.tokens += progress.tokens[first, new].tolist()  # Of a search, only their number matters.
            row.prompt_length = prompt_lengths[slot]
            if self._beams == 1:  # A row that is rebuilt loses them on the device.
                for name, values in progress.notes.items():
                    row.notes.setdefault(name, []).extend(values[first, new])
            if finishes[slot] != Finish.RUNNING:
                beams = take_rows(progress, slice(first, first + self._beams))
                ended.append(
                    (row, beams if self._beams > 1 else beams.replace(tokens=np.array([row.tokens])))
                )
                self.scheduler.groups[slot // batch.size].remove(row)
                batch.rows[slot] = None
        return ended, token_count

    def _build_completions(self, ended: list[tuple[Row, Progress]]) -> list[tuple[Request, Completion]]:
        internal_reports = self._config.rules.internal_reports
        return [
            (row.request, completion)
            for row, progress in ended
            for completion in build_completions(row.request, progress, row.notes, internal_reports)
        ]


def decode_chunk(
    model: Model, state: State, config: StepConfig, *limits: Int[Array, ""]
) -> tuple[State, Progress]:
    """Also returns what the host reads: only the chunk's own tokens and notes, or all of a beam search's."""
    columns = state.slots.progress.length[:, None] + jnp.arange(CHUNK_STEPS + config.draft_count)
    state = step.scan_steps(model, state, config, *limits)
    progress = state.slots.progress
    if state.slots.search:
        return state, progress
    take_columns = jax.vmap(lambda buffer, indices: buffer.at[indices].get(mode="clip"))
    tokens, notes = jax.tree.map(
        lambda buffers: take_columns(buffers, columns), (progress.tokens, progress.notes)
    )
    return state, progress.replace(tokens=tokens, notes=notes)
