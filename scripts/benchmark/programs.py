"""Counts the programs that calls of random sizes compile, from an empty cache.

python -m scripts.benchmark.programs
"""

import random
import tempfile
import time

import jax
import psutil

import jaxgen
from scripts.benchmark.workloads import SMOL

_CALL_COUNT = 40


def main() -> None:
    seconds_by_event: dict[str, list[float]] = {}
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: seconds_by_event.setdefault(event.rpartition("/")[2], []).append(seconds)
    )
    with tempfile.TemporaryDirectory() as directory:
        jax.config.update("jax_compilation_cache_dir", directory)
        lm, generator, started = jaxgen.load(SMOL), random.Random(0), time.perf_counter()
        for _ in range(_CALL_COUNT):
            # A common prefix keeps long prompts cheap. Their length still sizes the programs.
            prefix = generator.choices(range(100, 40000), k=generator.choice([0, 0, 0, 300, 1200]))
            prompts = [
                prefix + generator.choices(range(100, 40000), k=generator.randint(1, 6))
                for _ in range(generator.randint(1, 70))
            ]
            lm.generate(prompts, max_new_tokens=generator.randint(1, 12), repetition_penalty=1.1)
    compile_seconds = seconds_by_event["backend_compile_duration"]
    lowering_seconds = sum(seconds_by_event["jaxpr_to_mlir_module_duration"])
    map_count = len(psutil.Process().memory_maps(grouped=False))
    print(
        f"{_CALL_COUNT} calls in {time.perf_counter() - started:.0f} s: {len(compile_seconds)} programs, "
        f"{sum(compile_seconds):.1f} s to compile, {lowering_seconds:.1f} s to lower, "
        f"{map_count:,} memory maps"
    )


if __name__ == "__main__":
    main()
