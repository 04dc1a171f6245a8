"""Jobs in real processes: several hosts on loopback, kills and signals."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time

import jax
import pyarrow.parquet
import pytest

import jaxgen
from jaxgen import cli
from tests.support import ONE_DEVICE, read_records, write_rows

GENERATION = {"temperature": 1.0, "seed": 1, "max_new_tokens": 24, "repetition_penalty": 1.1}
LOOPBACK = {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}

LOG_FINISHED_ROWS = """
import sys
from jaxgen.jobs.output.parts import PartWriter
add = PartWriter.add
PartWriter.add = lambda writer, row: add(writer, row) or print("A row ended", file=sys.stderr, flush=True)
"""

LOG_STAGED_FILES = """
import sys
from jaxgen.jobs import runner
stage = runner.stage_files
runner.stage_files = lambda *args: print("Staging", list(args[2]), file=sys.stderr) or stage(*args)
"""

# As on a TPU pod, `jax.process_index()` differs from the `process_id` given to `jax.distributed`.
PERMUTE_PROCESS_INDICES = """
import jax
from jax._src.distributed import global_state
from jaxgen.jobs import api
from jaxgen.jobs.cluster import hosts

def connect_hosts(config):
    hosts.connect_hosts(config)
    process_id = global_state.process_id
    global_state.process_id = [0, 2, 1, 3][process_id]
    assert jax.process_index() == global_state.process_id
    global_state.process_id = process_id

api.connect_hosts = connect_hosts
"""

SHIFT_SECOND_HOSTS_ROWS = """
import jax
from jaxgen.jobs.runner import JobRunner
find_pending = JobRunner._find_pending_rows
JobRunner._find_pending_rows = lambda *arguments: find_pending(*arguments)[jax.process_index():]
"""

RESUME_WITH_ASSIGNED_WEIGHTS = """
import dataclasses
import jaxgen
from jaxgen.jobs import api
run_job = api.run_job

def run_with_loaded_model(job):
    api.connect_hosts(job.config)
    lm = jaxgen.load(job.config.model, mesh={"tensor": 2}, batch_size=8, speculation=False)
    run_job(dataclasses.replace(job, config=job.config.model_copy(update={"limit": 8})), lm)
    lm.weights = {name: value * 1 for name, value in lm.weights.items()}
    run_job(job, lm)

api.run_job = run_with_loaded_model
"""


class Launcher:
    def __init__(self, directory, model, rows):
        self.directory, self.model, self.processes = directory, model, []
        self.input = write_rows(
            directory / "in.jsonl", ({"prompt": f"tea {number}"} for number in range(rows))
        )

    def create_arguments(self, *options, hosts=1):
        """Returns each host's command-line arguments."""
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        common = ["run", f"model={self.model}", "chat=false", "save_every=0.05", "speculation=false"]
        common += [f"input={self.input}", f"output={self.directory}/out.jsonl"]
        common += [f"generation.{name}={value}" for name, value in GENERATION.items()]
        clusters = [f"{{coordinator: '127.0.0.1:{port}', hosts: {hosts}, host: {n}}}" for n in range(hosts)]
        return [
            [*common, f"distributed={cluster if hosts > 1 else 'false'}", *options] for cluster in clusters
        ]

    def start(self, *options, hosts=1, prelude="", get_host_options=lambda host: []):
        command = [sys.executable, "-c", f"{prelude}\nfrom jaxgen.cli import main; main()"]
        started = [
            subprocess.Popen(
                [*command, *arguments, *get_host_options(host)],
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | LOOPBACK,
            )
            for host, arguments in enumerate(self.create_arguments(*options, hosts=hosts))
        ]
        self.processes += started
        return started

    def list_parts(self):
        return set(self.directory.glob("out.jsonl.parts/*.gz"))

    def wait_for_new_part(self, is_running):
        before = self.list_parts()
        while self.list_parts() <= before and is_running():
            time.sleep(0.005)

    def assert_matches_single_run(self, lm):
        config = {"input": self.input, "output": self.directory / "expected.jsonl", "chat": False}
        jaxgen.run(config, lm=lm, generation=GENERATION)
        assert read_records(self.directory / "out.jsonl") == read_records(config["output"])


def wait_for_exit(processes):
    messages = [process.communicate(timeout=180)[1] for process in processes]
    return [process.returncode for process in processes], messages


@pytest.fixture
def launcher(tmp_path, tiny_directory):
    launchers = []
    yield lambda rows: launchers.append(Launcher(tmp_path, tiny_directory, rows)) or launchers[0]
    for process in launchers[0].processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(("mesh", "rows"), [("mesh.data=2", 7), ("mesh.data=2", 1), ("mesh.tensor=2", 11)])
def test_two_hosts_match_single_process_records(launcher, tiny, mesh, rows):
    job = launcher(rows)
    codes, messages = wait_for_exit(job.start(mesh, "batch_size=8", hosts=2))
    assert codes == [0, 0], messages
    job.assert_matches_single_run(tiny)


def test_two_hosts_write_their_own_files_of_a_directory(launcher, tiny, tmp_path):
    job, output = launcher(7), f"output={tmp_path}/results/"
    codes, messages = wait_for_exit(job.start(output, "batch_size=8", hosts=2, prelude=LOG_STAGED_FILES))
    assert codes == [0, 0], messages
    for host, message in enumerate(messages):
        assert f"Staging ['part-0000{host}-of-00002.parquet']" in message
    config = {"input": job.input, "output": f"{tmp_path}/expected/", "chat": False}
    jaxgen.run(config, lm=tiny, generation=GENERATION)
    assert pyarrow.parquet.read_table(tmp_path / "results") == pyarrow.parquet.read_table(config["output"])


def test_loaded_model_on_two_hosts_resumes_after_weights_are_assigned(launcher, tiny):
    job = launcher(16)
    codes, messages = wait_for_exit(job.start(hosts=2, prelude=RESUME_WITH_ASSIGNED_WEIGHTS))
    assert codes == [0, 0] and "Resuming: 8 of 16" in messages[0], messages
    job.assert_matches_single_run(tiny)


def test_hosts_are_grouped_by_their_devices_when_process_indices_are_permuted(launcher, tiny):
    job = launcher(8)
    codes, messages = wait_for_exit(
        job.start("mesh.tensor=2", "batch_size=8", hosts=4, prelude=PERMUTE_PROCESS_INDICES)
    )
    assert codes == [0] * 4, messages
    job.assert_matches_single_run(tiny)


def test_replica_hosts_reject_different_rows(launcher):
    job = launcher(4)
    codes, messages = wait_for_exit(job.start("mesh.tensor=2", hosts=2, prelude=SHIFT_SECOND_HOSTS_ROWS))
    assert 0 not in codes and all("different rows" in message for message in messages), messages
    assert not job.list_parts()


def run_main(arguments):
    os.environ.update(LOOPBACK)
    jax.config.update("jax_platforms", "cpu")
    sys.argv[1:] = arguments
    cli.main()


def test_resume_after_20_random_kills_writes_each_row_once(launcher, tiny_directory):
    job, rng, context = launcher(2500), random.Random(0), multiprocessing.get_context("forkserver")
    # Importing would take most of each short run.
    context.set_forkserver_preload(
        [
            __name__,
            "transformers.models.auto.tokenization_auto",
            "jaxgen.cli.commands",
            "jaxgen.kernels.cpu.paged_attention",
        ]
    )
    for attempt in range(20):
        commands = job.create_arguments(
            f"batch_size={rng.choice([3, 8])}", hosts=2 if attempt % 7 == 3 else 1
        )
        processes = [context.Process(target=run_main, args=[command], daemon=True) for command in commands]
        for process in processes:
            process.start()
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, 1))
        else:
            job.wait_for_new_part(processes[0].is_alive)
            time.sleep(rng.uniform(0, 0.1))
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        assert processes[0].exitcode == -signal.SIGKILL
    codes, messages = wait_for_exit(job.start("batch_size=16"))
    assert codes == [0] and "Resuming" in messages[0]
    job.assert_matches_single_run(
        jaxgen.load(tiny_directory, mesh=ONE_DEVICE, batch_size=16, speculation=False)
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_graceful_shutdown_flushes_rows_on_signal(launcher, number):
    job = launcher(20_000)
    (process,) = job.start("batch_size=8", "save_every=60", prelude=LOG_FINISHED_ROWS)
    for line in process.stderr:
        if "A row ended" in line:
            break
    assert not job.list_parts()
    process.send_signal(number)
    (code,), (message,) = wait_for_exit([process])
    assert code == 128 + number and f"Stopped by {number.name}" in message and "Traceback" not in message
    assert job.list_parts()


@pytest.mark.parametrize(
    ("lost", "number", "expected"),
    [
        (1, signal.SIGKILL, "host 1 was lost"),
        (0, signal.SIGTERM, "host 0 exited: Stopped by SIGTERM"),
        (0, signal.SIGKILL, "host 0 was lost"),
    ],
)
def test_lost_host_shuts_down_other_hosts(launcher, lost, number, expected):
    job = launcher(20_000)
    processes = job.start("batch_size=8", "host_timeout=4", hosts=2)
    job.wait_for_new_part(lambda: processes[0].poll() is None)
    processes[lost].send_signal(number)
    (code,), (message,) = wait_for_exit([processes[1 - lost]])
    assert code != 0 and expected in message, message


def test_unshared_output_is_rejected_before_generation(launcher, tmp_path):
    job = launcher(4)
    processes = job.start(
        "host_timeout=4", hosts=2, get_host_options=lambda host: [f"output={tmp_path}/{host}/out.jsonl"]
    )
    codes, messages = wait_for_exit(processes)
    assert codes == [1, 1] and all(
        "cannot be seen here" in text and "Traceback" not in text for text in messages
    )
    assert not list(tmp_path.rglob("*.gz"))
