"""The accelerator benchmark runs, at a small size."""

import subprocess
import sys

import pytest

from tests.support import ROOT


def test_the_benchmark_relates_a_steps_bytes_and_time_to_the_bandwidth():
    options = "--skip-tests --shape tiny --engines jaxgen --parts steps queues --batches 8 --length 64"
    command = [
        sys.executable,
        "-m",
        "scripts.benchmark.gpu",
        *options.split(),
        "--queues",
        "8/4",
        "--queue-rows",
        "8",
    ]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    figures = {name: float(value) for name, value in (line.split(" = ") for line in lines)}

    block_parameters = 64 * (64 + 2 * 32) + 64 * 64 + 3 * 64 * 128 + 2 * 64
    cached_values = 8 * 96 * 2 * 2 * 32  # Rows, their mean length, layers, keys and values, and their width.
    megabytes = 2 * (2 * block_parameters + 512 * 64 + cached_values) / 1e6
    assert figures["decode, batch 8: MB a step"] == pytest.approx(megabytes, 1e-4)
    achieved_rate = megabytes / figures["decode, batch 8: ms a step"]
    assert figures["decode, batch 8: % of the bandwidth limit"] == pytest.approx(
        100 * achieved_rate / figures["GB/s of the device"], 1e-3
    )
    assert figures["8 in, 4 out: tokens/s"] > 0
