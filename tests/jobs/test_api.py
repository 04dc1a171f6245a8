"""`jaxgen.run`, `jaxgen generate` and the example configs."""

import json
import re

import fsspec
import pytest

import jaxgen
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.settings.defaults import Layer
from tests.support import ROOT, read_records, write_rows

QUESTION = [{"role": "user", "content": "tea"}]


def test_generate_command_uses_chat_template_and_logs_it(tiny_directory, tiny, capsys, caplog, run_command):
    run_command("generate", tiny_directory, "tea", "generation.max_new_tokens=6", "mesh.data=1")
    assert capsys.readouterr().out == tiny.generate([QUESTION], max_new_tokens=6)[0].text + "\n"
    assert "chat template" in caplog.text


def test_input_output_and_model_can_be_urls(job, tiny_directory):
    memory = fsspec.filesystem("memory")
    for file in tiny_directory.iterdir():
        memory.pipe(f"/bucket/model/{file.name}", file.read_bytes())
    for number in (10, 2):
        memory.pipe(f"/bucket/part-{number}.jsonl", json.dumps({"prompt": f"tea {number}"}).encode())
    config = {
        "model": "memory://bucket/model",
        "input": "memory://bucket/*.jsonl",
        "output": "memory://bucket/out.jsonl",
    }
    for _ in range(2):  # The second time, the glob matches the output too.
        jaxgen.run(config, chat=False, mesh={"data": 2, "tensor": 2}, generation={"max_new_tokens": 6})
    records = [json.loads(line) for line in memory.cat("/bucket/out.jsonl").splitlines()]
    assert records == job([{"prompt": "tea 2"}, {"prompt": "tea 10"}])


@pytest.mark.parametrize(
    "options",
    [
        {"model": "another/model"},
        {"dtype": "bfloat16"},
        {"int8_weights": True},
        {"fp8_cache": True},
        {"revision": "v2"},
    ],
    ids=lambda options: min(options),
)
def test_run_rejects_model_option_that_contradicts_lm(tmp_path, tiny, options):
    config = {
        "input": write_rows(tmp_path / "in.jsonl", [{"prompt_ids": [5]}]),
        "output": tmp_path / "o.jsonl",
    }
    with pytest.raises(jaxgen.JaxgenError, match=f"`{min(options)}` is .* in the config, but .* in `lm`"):
        jaxgen.run(config | options, lm=tiny)
    assert not config["output"].exists()


def test_run_compares_tokenizer_with_lm(job, checkpoint):
    with pytest.raises(jaxgen.JaxgenError, match="`tokenizer` is"):
        job([{"prompt": "tea"}], tokenizer=checkpoint("qwen3"))


def test_run_accepts_model_options_that_match_lm(job, tiny_directory):
    model = f"{tiny_directory}/../{tiny_directory.name}/"
    assert len(job([{"prompt": "tea"}], model=model, dtype="float32", int8_cache=False, batch_size=3)) == 1


# For each row: the correct answer, the translation, the recording's words or a fact from the article.
EXPECTED_PATTERNS = {
    "quickstart": ["Lisbon", "[Tt]ides"],
    "summaries": ["starts on Monday.*six weeks"],
    "transcription": ["cold this morning", "Guten Morgen"],
    "translation": ["Die Fähre .* neun", "Wo kann ich ein.* kaufen"],
}


@pytest.mark.parametrize(
    "path", [ROOT / f"configs/{name}.yaml" for name in EXPECTED_PATTERNS], ids=lambda path: path.stem
)
def test_example_config_gives_expected_text(path, tmp_path, monkeypatch, real):
    monkeypatch.chdir(ROOT)
    lm = real(Job.read(JobConfig, path, Layer("", {})).config.model)
    summary = jaxgen.run(
        path, lm=lm, output=tmp_path / "o.jsonl", strict=True, limit=2, generation={"max_new_tokens": 12}
    )
    for record, pattern in zip(read_records(summary.output), EXPECTED_PATTERNS[path.stem], strict=True):
        assert re.search(pattern, record["text"]), record["text"]
