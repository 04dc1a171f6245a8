"""Runs each workload on each engine in turn, and prints one table."""

import argparse
import ctypes.util
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants

from scripts.benchmark import report, workloads
from scripts.benchmark.random_checkpoint import write_experts_checkpoint, write_wide_checkpoint

ROOT = Path(__file__).parents[2]
PEER_ENVIRONMENT = ROOT / ".peers"
ENGINES = ("jaxgen", "jaxgen-run", "vllm", "vllm-float32", "transformers", "ctranslate2")
_CHECKPOINT_WRITERS = {"wide": write_wide_checkpoint, "experts": write_experts_checkpoint}
VLLM_SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(os.cpu_count()),
}


def time_engine(engine: str, warm_up: workloads.Workload, workload: workloads.Workload, repeats: int) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        # The caches of programs and of kernels start empty.
        environment = os.environ | {
            "XDG_CACHE_HOME": directory,
            "NUMBA_CACHE_DIR": directory,
            "HF_HOME": constants.HF_HOME,
        }
        if not engine.startswith("jaxgen"):
            environment = dict(os.environ)
        if engine.startswith("vllm"):
            if not (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
                raise SystemExit("vLLM is only at its fastest with libtcmalloc-minimal4. Install that first.")
            environment |= VLLM_SETTINGS | {
                "LD_PRELOAD": f"{tcmalloc}:{PEER_ENVIRONMENT / 'lib/libiomp5.so'}"
            }
        result = Path(directory, "result.json")
        task = {
            "engine": engine,
            "workload": dataclasses.asdict(workload),
            "repeats": repeats,
            "result": str(result),
        }
        task["warm_up"] = dataclasses.asdict(warm_up)
        python = sys.executable if engine.startswith("jaxgen") else PEER_ENVIRONMENT / "bin/python"
        for _ in range(2 if workload.name == "start-up" else 1):  # The first run warms the caches on disk.
            started = time.perf_counter()
            process = subprocess.run(
                [python, "-m", "scripts.benchmark.worker"],
                input=json.dumps(task),
                env=environment,
                cwd=ROOT,
                text=True,
                capture_output=True,
            )
            if process.returncode:
                raise SystemExit(f"{engine} failed on {workload.name}:\n{process.stderr[-3000:]}")
        return {"seconds": time.perf_counter() - started} | json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="directory of gsm8k_test.jsonl and user_oriented_instructions.jsonl"
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--offset", type=int, default=0, help="added to the first row's index")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the row count")
    parser.add_argument(
        "--repeats", type=int, default=1, help="further calls on the same rows, after the first"
    )
    parser.add_argument("--chart", type=Path, help="draw the times into this file")
    arguments = parser.parse_args()

    results: dict[str, dict[str, dict]] = {}
    for name in arguments.workloads:
        workload = workloads.build_workload(
            name, arguments.data, offset=arguments.offset, scale=arguments.scale
        )
        warm_up = workloads.build_workload(
            name, arguments.data, offset=arguments.offset + workloads.WARM_UP_OFFSET
        )
        if name in _CHECKPOINT_WRITERS and not Path(workload.model, "model.safetensors").exists():
            _CHECKPOINT_WRITERS[name](Path(workload.model))
        results[name] = {}
        for engine in arguments.engines:
            if engine not in workloads.SKIPPED_ENGINES.get(name, ()):
                results[name][engine] = time_engine(engine, warm_up, workload, arguments.repeats)
                print(f"{name}, {engine}: {results[name][engine]['seconds']:.2f} s", file=sys.stderr)
    print(report.format_table(results))
    if arguments.chart:
        report.draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
