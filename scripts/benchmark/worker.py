"""Times one engine on one workload, in a process of its own."""

import dataclasses
import importlib
import json
import resource
import sys
from pathlib import Path

from scripts.benchmark.timing import time_call, time_interleaved
from scripts.benchmark.workloads import Workload


def time_workload(name: str, warm_up: Workload, workload: Workload, repeats: int) -> dict:
    module = importlib.import_module(f"scripts.benchmark.{'ours' if name.startswith('jaxgen') else 'peers'}")
    engine = module.ENGINES[name](workload)
    if workload.name == "start-up":  # The caller times the whole process.
        return {"tokens": engine(workload)}

    # The slow engines compile nothing, so two prompts warm them up.
    engine(warm_up if engine.is_repeated else dataclasses.replace(warm_up, prompts=warm_up.prompts[:2]))
    seconds, tokens = time_call(lambda: engine(workload))
    result = {"seconds": seconds, "tokens": tokens}
    if repeats and engine.is_repeated:
        [(result["repeated_seconds"], _)] = time_interleaved(
            lambda: engine(workload), repeats=repeats, warm=True
        )
    result["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result["compile_seconds"] = getattr(engine, "compile_seconds", None)
    return result


if __name__ == "__main__":
    task = json.load(sys.stdin)
    result = time_workload(
        task["engine"], Workload(**task["warm_up"]), Workload(**task["workload"]), task["repeats"]
    )
    Path(task["result"]).write_text(json.dumps(result))
