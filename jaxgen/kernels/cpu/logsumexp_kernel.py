"""The tasks of a log-sum-exp over each live token's logits. Its second pass finds them in the cache."""

import math
from typing import Any, NamedTuple

from jaxgen.kernels.cpu.memory import get_pointer, prefetch
from jaxgen.kernels.cpu.simd import LANES, exp, keep_lanes, load, maximum, reduce_max, reduce_sum, splat
from jaxgen.kernels.cpu.thread_pool import pack_task_counts

_TASK_TOKENS = 4
_BLOCK_SIZE = 1024
_INFINITY = float("inf")


class LogsumexpBuffers(NamedTuple):
    logits: Any  # [tokens, vocab]
    is_live: Any
    outputs: Any  # [tokens], 0 for a token that is not live.


def run_logsumexp(buffers: LogsumexpBuffers, phase: int, task: int, thread: int) -> int:
    token_count, width = buffers.logits.shape
    if phase == 0:
        return pack_task_counts(-(-token_count // _TASK_TOKENS), 0)
    for token in range(task * _TASK_TOKENS, min((task + 1) * _TASK_TOKENS, token_count)):
        buffers.outputs[token] = 0
        if not buffers.is_live[token]:
            continue
        logits, tail_start = get_pointer(buffers.logits, token), width - width % LANES
        tail = keep_lanes(load(logits + tail_start, width - tail_start), 0, width - tail_start, -_INFINITY)
        largest = tail
        for index in range(0, tail_start, LANES):
            largest = maximum(largest, load(logits + index, LANES))
        peak = reduce_max(largest)
        total = exp(tail - splat(peak))
        for start in range(0, tail_start, _BLOCK_SIZE):
            subtotal = splat(0)  # Added one by one, small terms would vanish beside the peak's.
            for index in range(start, min(start + _BLOCK_SIZE, tail_start), LANES):
                prefetch(logits + (width + index))
                subtotal += exp(load(logits + index, LANES) - splat(peak))
            total += subtotal
        buffers.outputs[token] = peak + math.log(reduce_sum(total))
    return 0
