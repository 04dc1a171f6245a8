"""Reading and removing parts, and output paths on a remote file system."""

import random
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import jaxgen
from jaxgen.jobs.cluster.shards import merge_shards
from jaxgen.jobs.output.parts import PartDirectory
from jaxgen.jobs.output.records import RowCounters, RowResult
from tests.support import write_rows


def write_part(parts, indices):
    parts.write_part(
        [RowResult(RowCounters(index, 1, 1, ["eos"], None), [b"%d" % index]) for index in indices]
    )


class Latch:
    """Opens for good once `count` threads wait. A cyclic barrier could deadlock a sliding window of reads."""

    def __init__(self, count):
        self._permits, self._opened = threading.Semaphore(count - 1), threading.Event()

    def wait(self):
        if not self._permits.acquire(blocking=False):
            self._opened.set()
        assert self._opened.wait(timeout=20), "too few requests were in progress at once"


def test_overlapping_parts_yield_each_row_once_in_order(tmp_path):
    parts, rng = PartDirectory(fsspec.filesystem("memory"), str(tmp_path)), random.Random(0)
    groups = [rng.sample(range(500), rng.randint(1, 6)) for _ in range(200)]
    for indices in groups:
        write_part(parts, indices)
    assert [int(result.records[0]) for result in parts.read_results()] == sorted(set().union(*groups))


def test_parts_are_read_and_removed_concurrently(tmp_path):
    read_latch, removal_latch = Latch(32), Latch(32)

    class ConcurrentFileSystem(MemoryFileSystem):
        def cat_file(self, path):
            read_latch.wait()
            return super().cat_file(path)

        def rm_file(self, path):
            removal_latch.wait()
            super().rm_file(path)

    parts = PartDirectory(ConcurrentFileSystem(), str(tmp_path))
    for index in range(128):
        write_part(parts, [index])
    assert len(list(parts.read_results())) == 128
    parts.remove()
    assert parts.list_files() == []


@pytest.mark.parametrize("name", ["run[1].jsonl", "run*.jsonl", "run?.parquet", "[a]/run1.jsonl"])
def test_remote_output_path_is_not_expanded_as_glob(tmp_path, tiny, name):
    memory = fsspec.filesystem("memory")
    siblings = {
        f"{tmp_path}/{path}.unfinished": b"x" for path in ("run1.jsonl", "run1.parquet", "a/run1.jsonl")
    }
    memory.pipe(siblings)
    config = {
        "input": write_rows(tmp_path / "in.jsonl", [{"prompt_ids": [5]}]),
        "output": f"memory://{tmp_path}/{name}",
    }
    config["generation"] = {"max_new_tokens": 6}
    jaxgen.run(config, lm=tiny)
    expected = memory.cat_file(f"{tmp_path}/{name}")
    assert set(memory.find(tmp_path)) == {*siblings, f"{tmp_path}/{name}", f"{tmp_path}/{name}.manifest.json"}
    jaxgen.run(config, lm=tiny, shard="0/1")
    assert merge_shards(config["output"], overwrite=True).rows == 1
    assert memory.cat_file(f"{tmp_path}/{name}") == expected
