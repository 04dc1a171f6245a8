"""Timers, and measurements of the hardware's peak rates."""

import statistics
import time
from collections.abc import Callable


def time_interleaved(
    *calls: Callable[[], object], repeats: int = 3, warm: bool = False
) -> list[tuple[float, object]]:
    """Returns each call's median seconds and result. Calls are interleaved, so drift affects all equally."""
    rounds = [[time_call(call) for call in calls] for _ in range(repeats + (not warm))][-repeats:]
    return [(statistics.median(s for s, _ in runs), runs[-1][1]) for runs in zip(*rounds, strict=True)]


def measure_hardware_rates(dtype: str, size: int = 2048) -> tuple[float, float]:
    """Returns the FLOP/s of a large matmul, and the bytes a second of a reduction over memory."""
    import jax  # The peers' environment has none.

    from jaxgen.kernels.matmul import contract

    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    large = jax.numpy.ones(min(64 * size**2, 2**30))

    def measure_min_seconds(function: Callable, argument: jax.Array) -> float:
        compiled = jax.jit(function)
        return min(time_call(lambda: jax.block_until_ready(compiled(argument)))[0] for _ in range(10))

    matmul_seconds = measure_min_seconds(lambda a: contract("ti,oi->to", a, a), square)
    return 2 * size**3 / matmul_seconds, large.nbytes / measure_min_seconds(jax.numpy.sum, large)


def time_call(call: Callable[[], object]) -> tuple[float, object]:
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result
