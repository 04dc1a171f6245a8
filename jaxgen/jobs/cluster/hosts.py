"""Connects the hosts of a job. They synchronise at its start and end, and exchange heartbeats in between."""

import contextlib
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed, hardware_utils  # JAX has no public API for its key-value store.

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.jobs.cluster.shutdown import GracefulShutdown
from jaxgen.jobs.config.job import Cluster, JobConfig

_NO_TIMEOUT_MS = 365 * 24 * 3600 * 1000  # The heartbeat monitor detects a host that will never respond.
_HEARTBEAT_SECONDS = 1
_JAX_TIMEOUT_MARGIN_SECONDS = 40  # JAX aborts the process without saving, so its timeouts must come later.
_JAX_MIN_BARRIER_SECONDS = 300  # JAX's default for start-up and shutdown.
_job_ids = itertools.count()


def connect_hosts(config: JobConfig) -> None:
    """Initialises `jax.distributed` as `distributed` says. By default it does on a TPU and under `srun`."""
    cluster = config.distributed
    if cluster is None:
        cluster = _count_slurm_tasks() > 1 or hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    if not cluster or jax.distributed.is_initialized():
        return
    timeout = math.ceil(config.host_timeout) + _JAX_TIMEOUT_MARGIN_SECONDS
    arguments: dict[str, Any] = {
        "heartbeat_timeout_seconds": max(2 * timeout, 100),  # Counted from JAX's own, rarer heartbeat.
        "initialization_timeout": max(timeout, _JAX_MIN_BARRIER_SECONDS),
        "shutdown_timeout_seconds": max(timeout, _JAX_MIN_BARRIER_SECONDS),
    }
    if isinstance(cluster, Cluster):
        arguments |= {
            "coordinator_address": cluster.coordinator,
            "num_processes": cluster.hosts,
            "process_id": cluster.host,
            "cluster_detection_method": "deactivate",
        }
        if cluster.coordinator.startswith(("127.", "localhost:")):
            arguments["coordinator_bind_address"] = cluster.coordinator
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    try:
        jax.distributed.initialize(**arguments)
    except (RuntimeError, ValueError) as error:
        raise JaxgenError(
            f"Cannot connect to the other hosts: {get_first_line(error)} "
            "Set `distributed=false` to run on this host alone."
        ) from None


def check_hosts_connected(config: JobConfig) -> None:
    """For a model that is already loaded, when it is too late to initialise `jax.distributed`."""
    if jax.distributed.is_initialized():
        return
    cluster = config.distributed
    if isinstance(cluster, Cluster):
        expects_hosts = cluster.hosts > 1
    else:
        expects_hosts = _count_slurm_tasks() > 1 if cluster is None else cluster
    if expects_hosts or jax.process_count() > 1:
        raise JaxgenError(
            "This is a multi-host job, but `lm` was loaded without `jax.distributed`, so each host would "
            "write every row. Call `jax.distributed.initialize()` before `jaxgen.load`, or omit `lm`."
            + " Set `distributed=false` for independent jobs."
            * (jax.process_count() == 1)
        )


def _count_slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


class HostGroup:
    """All processes of a job. They communicate through the key-value store of `jax.distributed`."""

    def __init__(self) -> None:
        state = distributed.global_state
        self.count, self.index = state.num_processes or 1, state.process_id
        self._client: Any = state.client
        self._is_exiting = threading.Event()
        self._key_prefix, self._barrier_ids = f"jaxgen/{next(_job_ids)}", itertools.count()

    @property
    def is_primary(self) -> bool:
        return self.index == 0

    def run_on_all_hosts(self, function: Callable[[], Any]) -> list[Any]:
        """Returns every host's result, which must be JSON. If one raises `JaxgenError`, all hosts do."""
        if self.count == 1:
            return [function()]
        key = f"{self._key_prefix}/barrier/{next(self._barrier_ids)}"
        try:
            outcome = {"value": function()}
        except JaxgenError as error:
            outcome = {"error": f"On host {self.index}: {error}"}
        self._client.key_value_set(f"{key}/{self.index}", json.dumps(outcome))
        outcomes = [
            json.loads(self._client.blocking_key_value_get(f"{key}/{host}", _NO_TIMEOUT_MS))
            for host in range(self.count)
        ]
        if failed := next((outcome for outcome in outcomes if "error" in outcome), None):
            raise JaxgenError(failed["error"])
        return [outcome["value"] for outcome in outcomes]

    def run_on_primary_host(self, function: Callable[[], Any]) -> Any:
        """Runs `function` on host 0, and returns its result on every host."""
        return self.run_on_all_hosts(function if self.is_primary else lambda: None)[0]

    @contextlib.contextmanager
    def monitor_hosts(self, shutdown: GracefulShutdown, timeout: float) -> Iterator[None]:
        """Shuts down when another host exits, or sends no heartbeat for `timeout` seconds."""
        if self.count == 1:
            yield
            return
        stopped, shutdown.notify_hosts = threading.Event(), self._notify_hosts
        monitor = threading.Thread(
            target=self._poll_heartbeats, args=(shutdown, timeout, stopped), daemon=True
        )
        monitor.start()
        try:
            yield
        finally:
            stopped.set()
            monitor.join()

    def _notify_hosts(self, reason: str) -> None:
        self._is_exiting.set()
        with contextlib.suppress(RuntimeError):
            self._send_heartbeat(f"exited: {reason.removeprefix('Error: ')}")
        if self.is_primary:  # The key-value store ends with this process, and the others must read it first.
            time.sleep(3 * _HEARTBEAT_SECONDS)

    def _send_heartbeat(self, text: str) -> None:
        self._client.key_value_set(f"{self._key_prefix}/heartbeat/{self.index}", text, allow_overwrite=True)

    def _poll_heartbeats(self, shutdown: GracefulShutdown, timeout: float, stopped: threading.Event) -> None:
        last_seen = dict.fromkeys(range(self.count), ("", time.monotonic()))
        while not stopped.wait(_HEARTBEAT_SECONDS) and not self._is_exiting.is_set():
            try:
                self._send_heartbeat(str(time.monotonic()))
                heartbeats = self._client.key_value_dir_get(f"{self._key_prefix}/heartbeat")
            except RuntimeError:
                shutdown.exit_process("Error: host 0 was lost.")
            for key, text in heartbeats:
                host = int(key.rpartition("/")[2])
                if text.startswith("exited"):
                    shutdown.exit_process(f"Error: host {host} {text}")
                if text != last_seen[host][0]:
                    last_seen[host] = text, time.monotonic()
            for host, (_, seen_time) in last_seen.items():
                if time.monotonic() - seen_time > timeout:
                    shutdown.exit_process(
                        f"Error: host {host} was lost: no heartbeat within `host_timeout={timeout:g}`."
                    )
