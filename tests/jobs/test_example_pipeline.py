"""The configs in `examples/pipeline/`."""

import shutil

import pyarrow.parquet
import pytest

import jaxgen
from tests.support import ROOT, read_records


def test_pipeline_keeps_the_answer_that_the_judge_prefers(tmp_path, tiny, monkeypatch, run_command):
    shutil.copytree(ROOT / "examples/pipeline", tmp_path / "examples/pipeline")
    monkeypatch.chdir(tmp_path)
    jaxgen.run("examples/pipeline/1_sample.yaml", lm=tiny, model=None, generation={"max_new_tokens": 6})
    jaxgen.run("examples/pipeline/2_judge.yaml", lm=tiny, model=None)
    run_command("run", "examples/pipeline/3_select.yaml")

    answers = pyarrow.parquet.read_table("outputs/answers").to_pylist()
    questions, best = read_records("examples/pipeline/questions.jsonl"), read_records("outputs/best.jsonl")
    for question, record in zip(questions, best, strict=True):
        texts = [answer["text"] for answer in answers if answer["input"] == question]
        assert len(set(texts)) == 4
        prompts = [
            f"Question: {question['question']}\nAnswer: {text}\nIs the answer correct? Reply Yes or No."
            for text in texts
        ]
        scores = tiny.score([[{"role": "user", "content": prompt}] for prompt in prompts], ["Yes"] * 4)
        logprob, text = max(zip((score.logprob for score in scores), texts, strict=True))
        assert (record["id"], record["text"]) == (question["id"], text)
        assert record["input"]["logprob"] == pytest.approx(logprob, abs=1e-4)
