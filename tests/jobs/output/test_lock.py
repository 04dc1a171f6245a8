"""One run at a time on an output."""

import contextlib
import time

import fsspec
import pytest

import jaxgen
from jaxgen.jobs.output import lock
from jaxgen.jobs.output.store import OutputStore
from tests.support import write_rows


@pytest.fixture(params=["file", "memory"])
def config(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    return {
        "input": write_rows(tmp_path / "in.jsonl", [{"prompt_ids": [5]}]),
        "output": f"{request.param}://{tmp_path}/out.jsonl",
        "generation": {"max_new_tokens": 6},
    }


def test_second_run_is_rejected_while_first_is_generating(config, tiny, monkeypatch):
    run = tiny.run

    def start_second_run(*arguments):
        monkeypatch.setitem(vars(tiny), "run", run)
        with pytest.raises(jaxgen.JaxgenError, match="Another run is writing"):
            jaxgen.run(config, lm=tiny, overwrite=True)
        return run(*arguments)

    monkeypatch.setitem(vars(tiny), "run", start_second_run)
    assert jaxgen.run(config, lm=tiny).rows == 1
    assert tiny.run is run
    store = OutputStore(config["output"])
    assert not store.fs.exists(f"{store.path}.lock")


def test_lock_of_dead_run_does_not_block(config, tiny, monkeypatch):
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.1)
    store = OutputStore(config["output"])
    store.fs.pipe_file(f"{store.path}.lock", b"0123456789abcdef")
    assert jaxgen.run(config, lm=tiny).rows == 1


def test_run_detects_that_its_lease_was_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    store, memory = OutputStore(f"memory://{tmp_path}/out.jsonl"), fsspec.filesystem("memory")
    with contextlib.closing(lock.OutputLock(store)) as output_lock:
        output_lock.acquire()
        with pytest.raises(jaxgen.JaxgenError, match="expired"):
            for _ in range(1000):
                memory.pipe_file(f"{store.path}.lock", b"another owner")
                output_lock.check_not_expired()
                time.sleep(0.01)
    assert memory.cat_file(f"{store.path}.lock") == b"another owner"
