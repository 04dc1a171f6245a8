"""Resuming and overwriting a job, in one process."""

import copy
import errno
import json
import os
import shutil

import jax.numpy as jnp
import pytest
from flax import struct

import jaxgen
from jaxgen.jobs.cluster.shards import merge_shards
from jaxgen.jobs.output import parts, writers
from jaxgen.jobs.reports.status import describe_status
from tests.support import ONE_DEVICE, ROOT, read_records, write_rows

ROWS = [{"prompt": f"tea {number}"} for number in range(12)]
ALL_INDICES = list(range(12))
SAMPLING = {"temperature": 1.0, "max_new_tokens": 8}
FAILING_TEMPLATE = "{{ prompt.typo.typo }}"


class Bias(jaxgen.Transform):
    token: int = struct.field(pytree_node=False)

    def apply(self, state, logits, history):
        return logits.at[:, self.token].add(1)


@pytest.fixture
def config(tmp_path):
    paths = {"input": write_rows(tmp_path / "in.jsonl", ROWS), "output": tmp_path / "out.jsonl"}
    return paths | {"chat": False, "generation": SAMPLING}


@pytest.fixture
def run_job(config, tiny, monkeypatch):
    """Runs the job, and returns the indices of the rows that it generated."""

    def run_job(lm=tiny, **options):
        indices, run = [], lm.run

        def record_and_run(requests, *arguments):
            return run((indices.append(request.index) or request for request in requests), *arguments)

        with monkeypatch.context() as patch:
            patch.setitem(vars(lm), "run", record_and_run)
            jaxgen.run(config, lm=lm, **options)
        return indices

    return run_job


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_matches_uninterrupted_run(directory, lm):
    seed = json.loads((directory / "out.jsonl.manifest.json").read_text())["seed"]
    expected = lm.generate([row["prompt"] for row in ROWS], seed=seed, **SAMPLING)
    texts = [record["text"] for record in read_records(directory / "out.jsonl")]
    assert texts == [completion.text for completion in expected]


def test_higher_limit_resumes_and_finished_job_does_not_rerun(run_job, tmp_path, tiny):
    assert run_job(limit=3) == [0, 1, 2]
    assert "3 of 3 rows are saved" in describe_status(str(tmp_path / "out.jsonl"))
    assert run_job(limit=5, overwrite=True) == [3, 4]
    assert run_job() == ALL_INDICES[5:]
    assert run_job() == []
    assert_matches_uninterrupted_run(tmp_path, tiny)
    assert run_job(overwrite=True) == ALL_INDICES
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "out.jsonl.manifest.json"}


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-5], lambda data: b"", lambda data: data[:20] + bytes(9) + data[29:]]
)
def test_only_rows_of_corrupt_part_run_again(run_job, tmp_path, tiny, corrupt):
    run_job(limit=4, save_every=60), run_job(limit=8)
    part = min((tmp_path / "out.jsonl.parts").iterdir())
    part.write_bytes(corrupt(part.read_bytes()))
    assert run_job() == [0, 1, 2, 3, 8, 9, 10, 11]
    assert_matches_uninterrupted_run(tmp_path, tiny)


def test_full_disk_raises_and_keeps_saved_rows(run_job, tmp_path, tiny, monkeypatch):
    successful_syncs = iter(range(5))

    def fsync(_):
        if next(successful_syncs, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(jaxgen.JaxgenError, match=r"No space left.*same command"),
    ):
        patch.setattr(os, "fsync", fsync)
        patch.setattr(parts, "_MAX_PART_BYTES", 0)
        run_job()
    assert 0 < len(run_job()) <= 8
    assert_matches_uninterrupted_run(tmp_path, tiny)


def test_interrupted_merge_resumes_without_generating(run_job, tmp_path, tiny, monkeypatch):
    def write_and_interrupt(file, records):
        file.write(next(records))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writers, "_write_lines", write_and_interrupt)
        run_job()
    assert not (tmp_path / "out.jsonl").exists()
    assert run_job() == []
    assert_matches_uninterrupted_run(tmp_path, tiny)


def test_resume_rejects_and_names_each_change(run_job, config, tiny_directory, checkpoint):
    run_job(limit=2)
    with pytest.raises(jaxgen.JaxgenError, match=r"`generation.temperature` was 1.0, and is 0.5"):
        run_job(generation={"temperature": 0.5})
    with pytest.raises(jaxgen.JaxgenError, match="the model's fingerprint"):
        jaxgen.run(config, model=checkpoint("qwen3"))
    with pytest.raises(jaxgen.JaxgenError, match="dtype was 'float32'"):
        jaxgen.run(config, model=tiny_directory, dtype="bfloat16")
    write_rows(config["input"], [ROWS[1], ROWS[0], *ROWS[2:]])
    with pytest.raises(jaxgen.JaxgenError, match="the input has changed"):
        run_job()
    assert run_job(overwrite=True) == ALL_INDICES


def test_resume_rejects_weights_file_edited_in_place(config, checkpoint):
    directory = checkpoint()
    jaxgen.run(config, model=directory, mesh=ONE_DEVICE, speculation=False, limit=1)
    with (directory / "model.safetensors").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(jaxgen.JaxgenError, match="the model's fingerprint was"):
        jaxgen.run(config, model=directory)


def test_resume_compares_values_of_assigned_weights(run_job, config, tiny, tiny_directory):
    lm, original = copy.copy(tiny), tiny.weights
    name = min(original)
    run_job(lm, limit=1)
    lm.weights = {name: jnp.copy(value) for name, value in original.items()}
    assert run_job(lm, limit=2) == [1]
    lm.weights = original | {name: original[name] + 1}
    with pytest.raises(jaxgen.JaxgenError, match=r"values of `lm.weights` have changed"):
        run_job(lm)
    lm.weights = original
    assert run_job(lm, limit=3) == [2]
    with pytest.raises(jaxgen.JaxgenError, match=r"assigned to `lm.weights`"):
        jaxgen.run(config, model=tiny_directory)


@pytest.mark.parametrize("has_read_rows", [False, True])
def test_input_change_during_run_is_detected(run_job, config, tmp_path, tiny, monkeypatch, has_read_rows):
    run = tiny.run

    def insert_row_and_run(requests, *arguments):
        requests = list(requests) if has_read_rows else requests
        write_rows(config["input"], [{"prompt": "inserted"}, *ROWS])
        return run(requests, *arguments)

    with monkeypatch.context() as patch, pytest.raises(jaxgen.JaxgenError, match=r"in.jsonl.*changed"):
        patch.setitem(vars(tiny), "run", insert_row_and_run)
        run_job()
    assert not config["output"].exists()
    write_rows(config["input"], ROWS)
    assert run_job() == ([] if has_read_rows else ALL_INDICES)
    assert_matches_uninterrupted_run(tmp_path, tiny)


def test_resume_compares_transform_fields(run_job):
    run_job(limit=2, transforms=[Bias(7)])
    with pytest.raises(jaxgen.JaxgenError, match=r"was \['Bias\(token=7\)'\], and is \['Bias\(token=9\)'\]"):
        run_job(transforms=[Bias(9)])
    assert run_job(limit=3, transforms=[Bias(7)]) == [2]


def test_shards_merge_into_unsharded_output(run_job, tmp_path, tiny):
    output, seeded = str(tmp_path / "out.jsonl"), {"generation": {"seed": 4}}
    assert run_job(shard="1/3", **seeded) == [1, 4, 7, 10]
    with pytest.raises(jaxgen.JaxgenError, match="have not finished: 0, 2"):
        merge_shards(output)
    run_job(shard="0/3", **seeded), run_job(shard="2/3", generation={"seed": 5})
    with pytest.raises(jaxgen.JaxgenError, match=r"Shard 2.*seed"):
        merge_shards(output)
    run_job(shard="2/3", overwrite=True, **seeded)
    with pytest.raises(jaxgen.JaxgenError, match="No row succeeded"):
        run_job(shard="2/3", overwrite=True, template=FAILING_TEMPLATE)
    assert describe_status(output).count("finished") == 3
    assert merge_shards(output).rows == 12
    assert_matches_uninterrupted_run(tmp_path, tiny)


def test_foreign_output_is_replaced_only_by_successful_overwrite(run_job, config):
    config["output"].write_text("existing")
    with pytest.raises(jaxgen.JaxgenError, match="No row succeeded"):
        run_job(overwrite=True, template=FAILING_TEMPLATE)
    with pytest.raises(jaxgen.JaxgenError, match=r"exists.*overwrite=true"):
        run_job()
    assert config["output"].read_text() == "existing"
    run_job(overwrite=True)
    assert len(read_records(config["output"])) == 12


@pytest.mark.parametrize("limit", [None, 5], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    "options",
    [{"template": FAILING_TEMPLATE}, {"template": "{{ prompt[5] }}", "strict": True}],
    ids=["no_row_succeeds", "strict"],
)
def test_failed_overwrite_leaves_previous_job_intact(run_job, tmp_path, limit, options):
    run_job(limit=limit)
    expected = read_files(tmp_path)
    with pytest.raises(jaxgen.JaxgenError, match="Line 1: "):
        run_job(overwrite=True, **options)
    files = read_files(tmp_path)
    assert len(files.pop(tmp_path / "out.jsonl.failed").splitlines()) == 12
    assert files == expected
    assert run_job() == ALL_INDICES[limit or 12 :]


def test_interrupted_overwrite_keeps_old_output_and_resumes(run_job, config, tmp_path, tiny, monkeypatch):
    run_job(limit=5, generation={"temperature": 0.5})
    expected = config["output"].read_bytes()
    add = parts.PartWriter.add

    def add_and_interrupt(writer, result):
        add(writer, result)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts.PartWriter, "add", add_and_interrupt)
        run_job(overwrite=True)
    assert config["output"].read_bytes() == expected
    assert len(run_job()) == 11
    assert_matches_uninterrupted_run(tmp_path, tiny)
    assert not list(tmp_path.glob("*.parts*"))


def test_overwrite_that_saved_no_row_is_rolled_back(run_job, monkeypatch):
    run_job(limit=5)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(parts.PartWriter, "add", None)
        run_job(overwrite=True, generation={"temperature": 0.5})
    assert run_job() == ALL_INDICES[5:]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.parquet"])
def test_truncated_finished_output_is_detected(run_job, tmp_path, name):
    output = tmp_path / name
    run_job(output=output)
    assert run_job(output=output) == []
    data = output.read_bytes()
    for length in (len(data) - 1, len(data) // 2, 0):
        output.write_bytes(data[:length])
        with pytest.raises(jaxgen.JaxgenError, match=f"{name} was truncated.*wrote 12 records"):
            run_job(output=output)
    assert run_job(output=output, overwrite=True) == ALL_INDICES


@pytest.mark.parametrize(
    "content", [b"", b'{"format_version": 1, "mod', b'{"format_version": 1}', b"[]", b"\xff"]
)
def test_corrupt_manifest_is_reported_and_overwrite_starts_over(run_job, tmp_path, content):
    run_job(limit=2)
    (tmp_path / "out.jsonl.manifest.json").write_bytes(content)
    with pytest.raises(jaxgen.JaxgenError, match=r"manifest.json is truncated or corrupt.*overwrite=true"):
        run_job()
    assert run_job(overwrite=True) == ALL_INDICES


def test_format_1_job_resumes(run_job, tmp_path, tiny, monkeypatch):
    shutil.copytree(ROOT / "tests/references/format_1", tmp_path, dirs_exist_ok=True)
    expected = read_records(tmp_path / "out.jsonl")
    (tmp_path / "out.jsonl").unlink()
    stored = json.loads((tmp_path / "out.jsonl.manifest.json").read_text())["model"]["fingerprint"]
    # The tokenizer file holds the path that it was trained at, so its digest differs in every test run.
    monkeypatch.setattr(tiny, "identity", tiny.identity | {"fingerprint": f"{stored}-0123456789abcdef"})
    assert run_job() == [2]
    assert read_records(tmp_path / "out.jsonl")[:2] == expected
