"""Reasoning, tool calls and choices in records, in OpenAI batch output and in the example configs."""

import json
import math
import runpy

import pyarrow.parquet
import pytest

import jaxgen
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.settings.defaults import Layer
from tests.responses import EOS, QUESTION, create_call, create_model, create_tool, render_response
from tests.support import ROOT, SMOL, read_records, write_rows

TOOLS = [create_tool("f", s={"type": "string"})]
CALLS = [create_call("f", s="é")]


@pytest.fixture(scope="module")
def caller():
    return create_model("hermes", render_response("hermes", "Hm.", None, CALLS) + EOS, tools=TOOLS)


def create_batch_row(**body):
    return {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": {"messages": QUESTION, "tools": TOOLS, **body},
    }


def test_only_a_chat_record_has_the_parts(job, caller):
    rows = [{"messages": QUESTION, "tools": TOOLS}, {"prompt": "Q"}]
    chat, plain = job(rows, caller, generation={"max_new_tokens": 99})
    assert (chat["reasoning"], chat["content"], chat["tool_calls"]) == ("Hm.", None, CALLS)
    assert plain.keys().isdisjoint({"reasoning", "content", "tool_calls", "choice_logprobs"})


def test_parquet_has_the_parts_and_the_choices(tmp_path, caller):
    choices = {"choices": ["a", "b"], "choice_logprobs": True}
    rows = [{"messages": QUESTION, "tools": TOOLS}, {"prompt": "Q", "generation": choices}]
    config = {
        "input": write_rows(tmp_path / "in.jsonl", rows),
        "output": tmp_path / "out.parquet",
        "chat": False,
    }
    chat, plain = pyarrow.parquet.read_table(jaxgen.run(config, lm=caller).output).to_pylist()
    assert (chat["reasoning"], chat["content"], json.loads(chat["tool_calls"])) == ("Hm.", None, CALLS)
    uniform = pytest.approx(-math.log(len(caller.tokenizer)))
    assert plain["choice_logprobs"] == [{"key": choice, "value": uniform} for choice in "ab"]


def test_batch_output_has_openai_messages(job, caller):
    rows = [
        create_batch_row(max_tokens=99),
        create_batch_row(max_tokens=3),
        create_batch_row(max_tokens=99, include_reasoning=False, function_call={"name": "f"}),
        create_batch_row(tool_choice={"type": "function", "function": {"name": "h"}}),
    ]
    *records, rejected = job(rows, caller)
    call, cut, named = (record["response"]["body"]["choices"][0] for record in records)
    function = {"name": "f", "arguments": '{"s": "é"}'}
    assert call["message"] == {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "call_0_0_0", "type": "function", "function": function}],
    }
    assert (call["finish_reason"], cut["finish_reason"]) == ("tool_calls", "length")
    assert (cut["message"]["reasoning"], cut["message"]["content"]) == ("H", None)
    assert named["message"].keys() == {"role", "content", "tool_calls"}
    assert "`tool_choice` names 'h'" in rejected["error"]["message"]


def run_example(name, tmp_path, monkeypatch, lm):
    monkeypatch.chdir(ROOT)
    return read_records(
        jaxgen.run(f"configs/{name}.yaml", lm=lm, output=tmp_path / "o.jsonl", strict=True).output
    )


def test_extraction_example_fills_the_pydantic_class(tmp_path, monkeypatch, real):
    person_class = runpy.run_path(ROOT / "configs" / "person.py")["Person"]
    layers = Job.read(JobConfig, ROOT / "configs" / "extraction.yaml", Layer("", {})).generation
    assert person_class.model_json_schema() in [layer.values.get("json_schema") for layer in layers]
    records = run_example("extraction", tmp_path, monkeypatch, real(SMOL))
    people = [person_class.model_validate_json(record["content"]) for record in records]
    assert [(person.name, person.age, person.city) for person in people] == [
        ("Maria", 34, "Porto"),
        ("Kenji", 58, "Osaka"),
        ("Amara", 27, "Nairobi"),
    ]


def test_classification_example_gives_labels_and_probabilities(tmp_path, monkeypatch, real):
    records = run_example("classification", tmp_path, monkeypatch, real(SMOL))
    assert [record["text"] for record in records] == [" positive", " negative"] * 2
    for record in records:
        probabilities = {label: math.exp(logprob) for label, logprob in record["choice_logprobs"].items()}
        assert 0.5 < probabilities[record["text"]] < sum(probabilities.values()) <= 1
