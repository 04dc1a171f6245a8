"""Retrying rows, and extending a finished job."""

import gzip
import itertools
import json
import shutil

import jax
import pyarrow.parquet
import pytest

import jaxgen
from jaxgen.jobs import preparation, runner
from jaxgen.jobs.cluster.shards import merge_shards
from jaxgen.jobs.output import parts
from jaxgen.jobs.reports.status import describe_status
from tests.support import ROOT, read_records, write_rows

ROWS = [{"id": number, "prompt": "a" + " b" * (number % 3) * 3} for number in range(6)]  # 1, 4 or 7 tokens.
OUTPUTS = ["out.jsonl", "out.jsonl.gz", "out.parquet", "out/"]
RETRY = {"retry": ["length"], "generation": {"max_new_tokens": 9}}


@pytest.fixture
def config(tmp_path):
    paths = {"input": write_rows(tmp_path / "in.jsonl", ROWS), "output": f"{tmp_path}/out.jsonl"}
    return paths | {"generation": {"max_new_tokens": 2}}


@pytest.fixture
def run_job(config, echo):
    """Returns the indices of the rows that were generated."""

    def run_job(**options):
        echo.indices.clear()
        jaxgen.run(config, lm=echo, **options)
        return echo.indices

    return run_job


def read_output(path):
    if path.endswith((".parquet", "/")):
        return pyarrow.parquet.read_table(path).to_pylist()
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return list(map(json.loads, file))


def assert_complete(config):
    assert [record["text"] for record in read_records(config["output"])] == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize("name", OUTPUTS)
def test_retry_for_length_equals_a_job_with_the_higher_limit(tiny, config, tmp_path, monkeypatch, name):
    monkeypatch.setattr(preparation, "draw_seed", itertools.count(OUTPUTS.index(name)).__next__)
    options = {
        "temperature": 1.0,
        "num_return_sequences": 2,
        "top_logprobs": 2,
        "eos_token_id": list(range(3, 120)),
    }
    config |= {"chat": False, "token_ids": True, "generation": options | {"max_new_tokens": 2}}
    output, expected_output = f"{tmp_path}/{name}", f"{tmp_path}/expected-{name}"
    first = jaxgen.run(config, lm=tiny, output=output)
    assert 0 < first.finish_reasons["length"] < 12
    summary = jaxgen.run(config, lm=tiny, output=output, **RETRY)
    seed = json.loads((tmp_path / f"{name.rstrip('/')}.manifest.json").read_text())["seed"]
    generation = {"max_new_tokens": 9, "seed": seed}
    expected = jaxgen.run(config, lm=tiny, output=expected_output, generation=generation)
    # The last bits of a log-probability depend on the other rows of its batch.
    values, structure = jax.tree.flatten(read_output(output))
    expected_values, expected_structure = jax.tree.flatten(read_output(expected_output))
    assert structure == expected_structure and values == pytest.approx(expected_values, abs=1e-4)
    assert vars(summary) == vars(expected) | {"output": output}


@pytest.mark.parametrize("name", OUTPUTS)
def test_appended_rows_extend_a_finished_job(run_job, config, tmp_path, name):
    output, expected_output = f"{tmp_path}/{name}", f"{tmp_path}/expected-{name}"
    run_job(output=output)
    write_rows(config["input"], [*ROWS, {"id": "x", "prompt": "c", "extra": 1.5}])
    assert run_job(output=output) == [6]
    assert run_job(output=output) == []
    run_job(output=expected_output)
    assert read_output(output) == read_output(expected_output)
    write_rows(config["input"], ROWS)
    with pytest.raises(jaxgen.JaxgenError, match="the input has changed"):
        run_job(output=output)


def test_retry_runs_only_rows_with_those_reasons_even_with_overwrite(run_job, config, tmp_path):
    write_rows(config["input"], [*ROWS, {"prompt": "a " * 200}])
    run_job()
    assert run_job(retry="error", generation={"truncate": "left"}) == [6]
    assert run_job(
        overwrite=True, retry=["length"], generation={"max_new_tokens": 5, "truncate": "left"}
    ) == [1, 2, 4, 5, 6]
    assert run_job(retry=["error"]) == []
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "out.jsonl.manifest.json"}


@pytest.mark.parametrize("saved_count", [1, 6, 8, 10])  # Six rows are restored, and then four retried.
def test_interrupted_retry_loses_nothing(run_job, config, echo, monkeypatch, saved_count):
    run_job()
    expected, add, counts = read_output(config["output"]), parts.PartWriter.add, iter(range(1, saved_count))

    def add_and_interrupt(writer, result):
        add(writer, result)
        if next(counts, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts.PartWriter, "add", add_and_interrupt)
        run_job(**RETRY)
    assert read_output(config["output"]) == expected
    assert ("wait for a retry: 2" in describe_status(config["output"])) == (saved_count == 8)
    assert run_job(**RETRY) == [1, 2, 4, 5][max(saved_count - 6, 0) :]
    assert_complete(config)


def test_resumed_retry_does_not_repeat_rows_that_end_as_length_again(run_job, monkeypatch):
    run_job()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(runner, "finish_job", None)
        run_job(retry=["length"], generation={"max_new_tokens": 5})
    assert run_job(retry=["length"], generation={"max_new_tokens": 5}) == []
    assert run_job(**RETRY) == [2, 5]


def test_failed_retry_keeps_the_earlier_records(run_job, config, capsys):
    run_job()
    expected = read_output(config["output"])
    run_job(template="{{ prompt.typo.typo }}", **RETRY)
    assert read_output(config["output"]) == expected and "Errors: 4" in capsys.readouterr().err
    run_job(**RETRY)
    assert_complete(config)


def test_retry_rejects_other_changes_and_modified_output(run_job, config, tmp_path):
    run_job()
    with pytest.raises(jaxgen.JaxgenError, match="`token_ids` was False"):
        run_job(token_ids=True, overwrite=True, **RETRY)
    with pytest.raises(jaxgen.JaxgenError, match="`limit` leaves 2 rows"):
        run_job(limit=2, **RETRY)
    with pytest.raises(jaxgen.JaxgenError, match="the input has changed"):
        run_job(input=write_rows(tmp_path / "other.jsonl", ROWS[::-1]), **RETRY)
    write_rows(tmp_path / "out.jsonl", read_records(config["output"])[::-1])
    with pytest.raises(jaxgen.JaxgenError, match=r"was modified.*row 0"):
        run_job(**RETRY)


def test_retried_shards_merge(run_job, config):
    for shard, expected in enumerate([[], [1, 4], [2, 5]]):
        run_job(shard=f"{shard}/3")
        assert run_job(shard=f"{shard}/3", **RETRY) == expected
    merge_shards(config["output"])
    assert_complete(config)


def test_openai_batch_is_retried(run_job, config):
    write_rows(
        config["input"],
        [
            {"custom_id": str(row["id"]), "url": "/v1/completions", "body": {"prompt": row["prompt"]}}
            for row in ROWS
        ],
    )
    run_job()
    assert run_job(**RETRY) == [1, 2, 4, 5]
    texts = [record["response"]["body"]["choices"][0]["text"] for record in read_records(config["output"])]
    assert texts == [row["prompt"] for row in ROWS]


def test_retry_migrates_a_format_1_job(tmp_path, tiny, monkeypatch):
    shutil.copytree(ROOT / "tests/references/format_1", tmp_path, dirs_exist_ok=True)
    manifest_path = tmp_path / "out.jsonl.manifest.json"
    stored, earlier = json.loads(manifest_path.read_text()), read_records(tmp_path / "out.jsonl")
    monkeypatch.setattr(tiny, "identity", tiny.identity | {"fingerprint": stored["model"]["fingerprint"]})
    config = {"input": tmp_path / "in.jsonl", "output": tmp_path / "out.jsonl", "chat": False}
    jaxgen.run(config, lm=tiny, retry=["length"], generation={"max_new_tokens": 9, "eos_token_id": []})
    assert [record["completion_tokens"] for record in earlier] == [8, 8]
    assert [record["completion_tokens"] for record in read_records(config["output"])] == [9, 9, 9]
    assert (stored["format_version"], json.loads(manifest_path.read_text())["format_version"]) == (1, 2)
