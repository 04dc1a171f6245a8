"""Runs the kernels' tests on one accelerator, then times jaxgen against its limits and against transformers.

Each engine runs in a process of its own, so that each has all of the device's memory.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator

from scripts.benchmark.gpu.workloads import QUEUE_LENGTHS, SHAPES

ENGINES = ("jaxgen", "static", "continuous")
PARTS = ("throughput", "steps", "sharing", "queues")  # Throughput is first, so that it finds no programs.
FORMATS = ("bf16", "fp8", "int8")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark.gpu", description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--weights", choices=FORMATS, default="bf16")
    parser.add_argument("--cache", choices=FORMATS, default="bf16")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 64, 256], help="for the decode step")
    parser.add_argument("--rows", type=int, default=256, help="for throughput and sharing")
    parser.add_argument("--length", type=int, default=256, help="new tokens, and about those of a prompt")
    parser.add_argument(
        "--queues",
        nargs="+",
        type=parse_lengths,
        default=QUEUE_LENGTHS,
        help="tokens in and out, as 128/2048",
    )
    parser.add_argument("--queue-rows", type=int, default=2048)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has PyTorch")
    parser.add_argument("--worker", choices=ENGINES, help=argparse.SUPPRESS)
    return parser.parse_args()


def parse_lengths(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("/")))


def measure_engine(engine: str, arguments: argparse.Namespace) -> Iterator[tuple[str, float]]:
    if engine != "jaxgen":
        from scripts.benchmark.gpu import peer

        yield peer.measure_throughput(engine, arguments.shape, arguments.rows, arguments.length)
        return
    from scripts.benchmark.gpu.ours import Benchmark

    benchmark = Benchmark(arguments.shape, arguments)
    for part in arguments.parts:
        yield from getattr(benchmark, f"measure_{part}")()


def main() -> None:
    arguments = parse_arguments()
    if arguments.worker:
        for figure in measure_engine(arguments.worker, arguments):
            print(json.dumps(figure), flush=True)
        return
    if not arguments.skip_tests:
        tests = ["tests/kernels", "-k", "conforms and (hopper or xla)", "--numprocesses", "0"]
        subprocess.run([sys.executable, "-m", "pytest", *tests], check=True)

    figures = {}
    for engine in arguments.engines:
        python = sys.executable if engine == "jaxgen" else arguments.peer_python
        command = [python, "-m", __package__, *sys.argv[1:], "--worker", engine]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            for name, value in map(json.loads, worker.stdout):
                figures[name] = value
                print(f"{name} = {value:.6g}", flush=True)
        if worker.returncode:
            raise SystemExit(f"The engine {engine} exited with code {worker.returncode}.")
    peer_rates = [rate for name, rate in figures.items() if name.startswith("transformers")]
    if peer_rates and "jaxgen: tokens/s" in figures:
        print(
            f"jaxgen against the best of transformers = {figures['jaxgen: tokens/s'] / max(peer_rates):.3g}"
        )


if __name__ == "__main__":
    main()
