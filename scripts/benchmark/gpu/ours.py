"""jaxgen against the limits of the hardware, and its throughput. Every time is that of `lm.generate`."""

import argparse
from collections.abc import Iterator
from typing import Any

from jaxgen.models.parameters import count_weight_bytes
from scripts.benchmark.gpu import workloads
from scripts.benchmark.gpu.random_model import create_random_model
from scripts.benchmark.timing import measure_hardware_rates, time_call

type Figures = Iterator[tuple[str, float]]
type Prompts = list[list[int]]

_SAMPLING = {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 0}


class Benchmark:
    def __init__(self, shape: str, arguments: argparse.Namespace) -> None:
        self._arguments, self._hidden_size = arguments, workloads.SHAPES[shape]["hidden_size"]
        self._lm = create_random_model(shape, arguments.weights, arguments.cache)

    def measure_throughput(self) -> Figures:
        row_count, length = self._arguments.rows, self._arguments.length
        other_prompts = workloads.draw_mixed_prompts(row_count, length, seed=1)
        yield "compilation and warm-up: s", self._time_generation(other_prompts, 2)
        prompts = workloads.draw_mixed_prompts(row_count, length)
        for label in ("jaxgen", "jaxgen, repeated"):
            yield f"{label}: tokens/s", row_count * length / self._time_generation(prompts, length)

    def measure_steps(self) -> Figures:
        lm, length = self._lm, self._arguments.length
        operation_rate, byte_rate = measure_hardware_rates("bfloat16", 2 * self._hidden_size)
        yield "TFLOP/s of the device", operation_rate / 1e12
        yield "GB/s of the device", byte_rate / 1e9
        for batch_size in self._arguments.batches:
            prompts = workloads.draw_prompts([length] * batch_size)
            step_seconds, prefill_seconds = self._time_step(prompts, length)
            yield f"decode, batch {batch_size}: ms a step", 1e3 * step_seconds
            if not lm.kernels.grouped_matmul:  # A step reads only some of the experts.
                weight_bytes = count_weight_bytes((lm.model.blocks, lm.model.head or lm.model.embedding))
                cache_bytes = batch_size * 1.5 * length * lm.plan.page_bytes / lm.plan.page_size
                yield f"decode, batch {batch_size}: MB a step", (weight_bytes + cache_bytes) / 1e6
                limit_seconds = (weight_bytes + cache_bytes) / byte_rate
                yield (
                    f"decode, batch {batch_size}: % of the bandwidth limit",
                    100 * limit_seconds / step_seconds,
                )
        yield "prefill: tokens/s", batch_size * length / prefill_seconds
        step_seconds, _ = self._time_step(prompts, length, **_SAMPLING)
        yield f"decode, batch {batch_size}, top-p and a penalty: ms a step", 1e3 * step_seconds

    def measure_sharing(self) -> Figures:
        row_count, length = self._arguments.rows, self._arguments.length
        for label, sample_count in (("16 samples a prompt", 16), ("nothing shared", 1)):
            prompts = workloads.draw_prompts([8 * length] * (row_count // sample_count))
            seconds, _ = self._time_step(prompts, length // 4, num_return_sequences=sample_count, **_SAMPLING)
            yield f"decode, prompts of {8 * length}, {label}: ms a step", 1e3 * seconds

    def measure_queues(self) -> Figures:
        for prompt_length, new_tokens in self._arguments.queues:
            row_count = self._arguments.queue_rows
            self._time_generation(workloads.draw_prompts([prompt_length] * row_count, seed=1), 2)
            seconds = self._time_generation(workloads.draw_prompts([prompt_length] * row_count), new_tokens)
            yield f"{prompt_length} in, {new_tokens} out: tokens/s", row_count * new_tokens / seconds

    def _time_step(self, prompts: Prompts, new_tokens: int, **options: Any) -> tuple[float, float]:
        """Returns the seconds of a decode step, and of the prefill with one step."""
        self._time_generation(prompts, 2, **options)  # Compiles the programs.
        short, long = (self._time_generation(prompts, count, **options) for count in (1, new_tokens + 1))
        return (long - short) / new_tokens, short

    def _time_generation(self, prompts: Prompts, new_tokens: int, **options: Any) -> float:
        seconds, completions = time_call(
            lambda: self._lm.generate(prompts, max_new_tokens=new_tokens, **options)
        )
        if any(len(completion.token_ids) != new_tokens for completion in completions):
            raise SystemExit(f"A row ended before {new_tokens} new tokens, so the time would flatter jaxgen.")
        return seconds
