"""Directories, lists and other jobs' outputs as input, and the selection of rows."""

import dataclasses

import pytest

import jaxgen
from jaxgen.jobs.config.text import parse_overrides
from tests.support import read_records, write_rows


@pytest.fixture
def select(tmp_path):
    def select_rows(rows, **options):
        config = {"input": write_rows(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.jsonl"}
        jaxgen.run(config, task="select", overwrite=True, **options)
        return [record["error"] or record["id"] for record in read_records(config["output"])]

    return select_rows


@pytest.mark.parametrize("name", ["first.jsonl", "first.jsonl.gz", "first.parquet", "first/"])
def test_any_output_is_an_input_and_its_errors_do_not_run(tmp_path, echo, name):
    rows = write_rows(
        tmp_path / "in.jsonl", [{"question": "Why", "n": 1}, {"n": 2}, {"question": "How", "n": 3}]
    )
    jaxgen.run({"input": rows, "output": f"{tmp_path}/{name}", "prompt_column": "question"}, lm=echo)
    echo.indices.clear()
    config = {"input": tmp_path / name, "output": tmp_path / "second.jsonl"}
    jaxgen.run(config, lm=echo, template="{{ input.n + 1 }} {{ input.question | default('') }} {{ text }}")
    first, failed, last = read_records(config["output"])
    assert (first["text"], last["text"], echo.indices) == ("2 Why Why", "4 How How", [0, 2])
    assert "previous job failed on this row. Line 2: The row has no `question`" in failed["error"]


def test_directory_is_read_in_natural_order_without_job_state(tmp_path, echo):
    (tmp_path / "nested").mkdir()
    for name in ("10.jsonl", "9.jsonl", "nested/1.jsonl", "_hidden.jsonl", "README.md", "x.manifest.json"):
        write_rows(tmp_path / name, [{"prompt": name}])
    config = {"input": tmp_path, "output": tmp_path / "out.jsonl"}
    for _ in range(2):  # The second run must not read the first one's output.
        jaxgen.run(config, lm=echo, overwrite=True)
        assert [record["text"] for record in read_records(config["output"])] == [
            "9.jsonl",
            "10.jsonl",
            "nested/1.jsonl",
        ]
    (tmp_path / "notes.txt").write_text("Notes")
    with pytest.raises(jaxgen.JaxgenError, match=r"several formats.*notes.txt"):
        jaxgen.run(config, lm=echo)


def test_list_is_read_in_its_order_and_each_item_must_exist(tmp_path, open_input):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}])
    (tmp_path / "b.csv").write_text("prompt\nb\n")
    locations = parse_overrides([f"input=[{tmp_path}/b.csv, {tmp_path}/*.jsonl]"])["input"]
    rows = [(row.location, row.fields["prompt"]) for row in open_input(locations).read_rows()]
    assert rows == [("Line 2 of b.csv", "b"), ("Line 1 of a.jsonl", "a")]
    with pytest.raises(jaxgen.JaxgenError, match=r"c.csv does not exist"):
        open_input([*locations, tmp_path / "c.csv"])


def test_filter_selects_rows_and_reports_those_that_it_cannot_evaluate(select):
    rows = [{"id": "a", "n": 1}, {"id": "b", "n": 5}, {"id": "c"}, {"id": "d", "n": 7}]
    assert select(rows, filter="n > 2") == ["b", "Line 3: `filter` failed: 'n' is undefined", "d"]
    assert select(rows, filter="n is defined and n > 2", limit=1) == ["b"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("n > 9", "selects none of the input's 1 rows"),
        ("m", "'m' is undefined"),
        ("{{ n }}", "without braces"),
        ("n %}{% set n = 1", "without braces"),
        ("'a' * 10**9", "over the limit"),
    ],
)
def test_invalid_filter_is_rejected(select, source, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        select([{"n": 1}], filter=source)


def test_best_row_of_each_group_is_kept(select):
    scores = [("a", None), ("b", -2), ("a", -5), ("b", -2), ("a", -1), ("c", "3")]
    rows = [{"id": number, "key": key, "score": score} for number, (key, score) in enumerate(scores)]
    first, second, failed = select(rows, group_by="key", maximize="score")
    assert (first, second) == (1, 4) and "Line 6: `maximize` must give a number, got '3'" in failed


def test_sharegpt_conversations_are_chats(job):
    turns = [
        ("system", "system", "tea"),
        ("human", "user", "a cup"),
        ("gpt", "assistant", "a pot"),
        ("human", "user", "a line"),
    ]
    conversations = [{"from": speaker, "value": text} for speaker, _, text in turns]
    messages = [{"role": role, "content": text} for _, role, text in turns]
    rows = [{"conversations": conversations}, {"messages": messages}, {"prompt": "tea"}]
    rows += [{"prompt": "tea", "conversations": conversations}, {"conversations": [conversations[0], {}]}]
    records = job(rows, token_ids=True)
    prompts = [record["prompt_token_ids"] for record in records]
    assert prompts[0] == prompts[1] and prompts[2] == prompts[3] and all(prompts[:4])
    assert "needs a `from` and a `value`" in records[4]["error"]


@pytest.mark.parametrize("name", ["first.jsonl", "first.parquet", "first/"])
def test_tool_calls_and_choice_logprobs_are_objects_in_the_next_job(tmp_path, echo, name):
    run, calls = echo.run, [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    fields = {"is_chat": True, "tool_calls": calls, "choice_logprobs": {"yes": -0.5, "no": -1.0}}
    echo.run = lambda *arguments: (dataclasses.replace(sample, **fields) for sample in run(*arguments))
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}])
    jaxgen.run({"input": rows, "output": f"{tmp_path}/{name}"}, lm=echo)
    jaxgen.run({"task": "select", "input": tmp_path / name, "output": f"{tmp_path}/second/"})
    config = {"task": "select", "input": tmp_path / "second", "output": tmp_path / "third.jsonl"}
    jaxgen.run(
        config, template="{{ input.tool_calls[0].function.arguments.a }} {{ input.choice_logprobs.yes }}"
    )
    assert read_records(config["output"])[0]["text"] == "1 -0.5"
