"""Checks that run before a job starts, and its manifest."""

import json
import sys

import pytest

import jaxgen
from tests.support import read_records, write_rows


def test_manifest_records_each_option_with_its_source(tmp_path, checkpoint, run_command):
    directory = checkpoint(generation_config={"repetition_penalty": 1.2, "top_k": 9})
    write_rows(tmp_path / "in.jsonl", [{"prompt_ids": [5]}])
    (tmp_path / "job.yaml").write_text(
        f"model: {directory}\ngeneration: {{top_k: 3, max_new_tokens: 9}}\nmesh: {{data: 1}}"
    )
    run_command(
        "run",
        tmp_path / "job.yaml",
        f"input={tmp_path}/in.jsonl",
        f"output={tmp_path}/o.jsonl",
        "generation.max_new_tokens=2",
    )
    manifest = json.loads((tmp_path / "o.jsonl.manifest.json").read_text())
    options = [
        manifest["generation"][name] for name in ("max_new_tokens", "top_k", "repetition_penalty", "top_p")
    ]
    assert [option["value"] for option in options] == [2, 3, 1.2, 1]
    assert [o["source"] for o in options] == [
        "command line",
        str(tmp_path / "job.yaml"),
        "generation_config.json",
        "default",
    ]
    assert manifest["format_version"] == 1 and manifest["seed"] >= 0 and "jax" in manifest["versions"]


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [
        ("a.jsonl", "a.jsonl"),
        ("a.jsonl", "missing/../a.jsonl"),
        ("symlink.jsonl", "a.jsonl"),
        ("a.jsonl", "directory_link/a.jsonl"),
        ("a.jsonl", "hardlink.jsonl"),
        ("?.jsonl", "a.jsonl"),
        ("directory_link/?.jsonl", "b.jsonl"),
    ],
)
def test_output_that_is_an_input_is_rejected(tmp_path, tiny, input_name, output_name):
    inputs = [write_rows(tmp_path / name, [{"prompt_ids": [5]}]) for name in ("a.jsonl", "b.jsonl")]
    (tmp_path / "symlink.jsonl").symlink_to(inputs[0])
    (tmp_path / "hardlink.jsonl").hardlink_to(inputs[0])
    (tmp_path / "directory_link").symlink_to(tmp_path)
    config = {"input": tmp_path / input_name, "output": f"file://{tmp_path}/{output_name}"}
    with pytest.raises(jaxgen.JaxgenError, match="same file"):
        jaxgen.run(config, lm=tiny, overwrite=True)
    assert list(map(read_records, inputs)) == [[{"prompt_ids": [5]}]] * 2


def test_output_that_is_standard_input_is_rejected(tmp_path, tiny, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt_ids": [5]}])
    with path.open() as stdin, pytest.raises(jaxgen.JaxgenError, match="same file"):
        monkeypatch.setattr(sys, "stdin", stdin)
        jaxgen.run({"input": "-", "output": path}, lm=tiny, overwrite=True)
