"""Connecting hosts. No test here opens a connection."""

import jax
import pytest

import jaxgen
from jaxgen.jobs.cluster.hosts import connect_hosts
from jaxgen.jobs.config.job import JobConfig

CLUSTER = {"coordinator": "127.0.0.1:8476", "hosts": 2, "host": 1}


@pytest.fixture(autouse=True)
def initialize_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
    return calls


@pytest.mark.parametrize("host_timeout", [60, 1000.5])
def test_jax_timeouts_exceed_host_timeout(initialize_calls, host_timeout):
    connect_hosts(JobConfig(model="m", input="-", output="-", distributed=CLUSTER, host_timeout=host_timeout))
    (arguments,) = initialize_calls
    for name in ("heartbeat_timeout_seconds", "initialization_timeout", "shutdown_timeout_seconds"):
        assert isinstance(arguments[name], int) and arguments[name] > host_timeout


@pytest.mark.parametrize("environment", ["explicit", "enabled", "slurm", "tpu_pod"])
def test_loaded_model_without_connection_is_rejected_on_cluster(job, tmp_path, monkeypatch, environment):
    if environment == "slurm":
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    if environment == "tpu_pod":
        monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(jaxgen.JaxgenError, match=r"jax.distributed.initialize\(\)` before `jaxgen.load`"):
        job([{"prompt": "tea"}], distributed={"explicit": CLUSTER, "enabled": True}.get(environment))
    assert not list(tmp_path.glob("out*"))


def test_loaded_model_runs_independently_under_slurm_if_not_distributed(job, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert len(job([{"prompt": "tea"}], distributed=False)) == 1
