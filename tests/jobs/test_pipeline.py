"""From rows to records: fields, order, row errors and `strict`."""

import json

import pytest

import jaxgen
from tests.support import GPT2, create_stub_model, read_records, write_rows

QUESTION = [{"role": "user", "content": "tea"}]


def test_record_has_documented_fields(job, real):
    row = {"id": "a7", "prompt": "1 2 3 4 5 6 "}
    (record,) = job([row], lm=real(GPT2), generation={"stop_strings": [" 10"]})
    assert record == {
        "index": 0,
        "id": "a7",
        "sample": 0,
        "text": "7 8 9",
        "finish_reason": "stop",
        "stop": " 10",
    } | {"prompt_tokens": 7, "completion_tokens": 4, "error": None, "input": row}


def test_records_keep_input_order_and_row_options(job, tiny):
    rows = [
        {"prompt": "tea", "generation": {"max_new_tokens": 40, "temperature": None}},
        {"messages": QUESTION, "system": "Be brief."},
        {"prompt_ids": [1, 9], "generation": {"temperature": 1.0, "seed": 5, "num_return_sequences": 2}},
        {"prompt": "a cup", "generation": {"num_beams": 4, "num_return_sequences": 2}},
    ]
    records = job(rows, token_ids=True)
    sampled = jaxgen.GenerationConfig(max_new_tokens=6, **rows[2]["generation"])
    expected = [
        *tiny.generate("tea", max_new_tokens=40),
        *tiny.generate([QUESTION], max_new_tokens=6, system="Be brief."),
        *tiny.generate([[1, 9]], [sampled]),
        *tiny.generate("a cup", max_new_tokens=6, **rows[3]["generation"]),
    ]
    assert [record["token_ids"] for record in records] == [completion.token_ids for completion in expected]
    assert [(r["index"], r["sample"]) for r in records] == [(0, 0), (1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]


def test_invalid_row_becomes_error_record_with_line_number(tmp_path, tiny, capsys):
    lines = [
        '{"prompt": "tea"}',
        "",
        "{oops",
        '{"text": 1}',
        '{"prompt": "a", "generation": {"top_p": 7}}',
        "[1]",
    ]
    lines.append(json.dumps({"prompt": "x" * 4_000_001}))
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, lines[0]]))
    config = {"input": tmp_path / "in.jsonl", "output": tmp_path / "out.jsonl", "chat": False, "strict": True}
    with pytest.raises(jaxgen.JaxgenError, match=r"5 of 7 rows failed with `strict=true`. Line 3"):
        jaxgen.run(config, lm=tiny, generation={"max_new_tokens": 2})
    errors = [record["error"] for record in read_records(tmp_path / "out.jsonl")]
    starts = ["Line 3: Not valid JSON", "Line 4: The row has no", "Line 5: `top_p`", "Line 6: A row must be"]
    starts.append("Line 7: The row is over the limit of 4,000,000")
    assert [
        error and error[: len(start)] for error, start in zip(errors, ["", *starts, ""], strict=True)
    ] == [None, *starts, None]
    assert "Errors: 5" in capsys.readouterr().err


def test_job_fails_if_no_row_succeeds(job):
    with pytest.raises(jaxgen.JaxgenError, match="No row succeeded"):
        job([{"prompt_ids": [999]}])


def test_score_job_writes_one_record_per_continuation(tmp_path, tiny):
    rows = [
        {"prompt": "a cup of", "continuation": [" tea", " line"]},
        {"prompt": "a"},
        {"prompt": "the", "continuation": " pot"},
    ]
    jaxgen.run(
        {"input": write_rows(tmp_path / "i.jsonl", rows), "output": tmp_path / "o.jsonl"},
        lm=tiny,
        task="score",
        chat=False,
    )
    first, second, bad, third = read_records(tmp_path / "o.jsonl")
    expected = [
        score.logprob for score in tiny.score(["a cup of", "a cup of", "the"], [" tea", " line", " pot"])
    ]
    assert [record["logprob"] for record in (first, second, third)] == pytest.approx(expected, abs=1e-4)
    assert "continuation" in bad["error"]


def test_failed_row_has_one_record_per_sample(job):
    sampling = {"temperature": 1.0, "num_return_sequences": 2}
    own_count = {"prompt": "tea", "generation": {"num_return_sequences": 3, "top_p": 7}}
    records = job([{"prompt_ids": [999]}, {"prompt": "tea"}, own_count], generation=sampling)
    assert [(record["index"], record["sample"], bool(record["error"])) for record in records] == [
        (0, 0, True),
        (0, 1, True),
        (1, 0, False),
        (1, 1, False),
        *((2, sample, True) for sample in range(3)),
    ]


@pytest.mark.parametrize(
    "structure", [{"json_schema": {"const": "a long string"}}, {"regex": "a long string"}]
)
def test_structured_output_cut_by_limit_is_counted_and_fails_strict_job(tmp_path, capsys, structure):
    rows = [{"prompt": "A", "generation": structure | {"max_new_tokens": limit}} for limit in (20, 2)]
    rows.append({"prompt": "A", "generation": {"max_new_tokens": 2}})
    config = {"input": write_rows(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.jsonl"}
    lm = create_stub_model()
    summary = jaxgen.run(config, lm=lm)
    assert (summary.incomplete_rows, summary.finish_reasons["length"]) == (1, 2)
    assert "cut by the token limit: 1 (first: Line 2)" in capsys.readouterr().err
    with pytest.raises(jaxgen.JaxgenError, match=r"1 of 3 rows with `strict=true` .first: Line 2"):
        jaxgen.run(config, lm=lm, strict=True)


@pytest.mark.parametrize("structure", [{"json_schema": {"const": True}}, {"choices": ["true", "false"]}])
def test_structured_output_that_ends_exactly_at_limit_is_complete(job, structure):
    lm = create_stub_model(logits={7942: 0})  # The token `true`.
    (record,) = job([{"prompt": "A"}], lm=lm, generation=structure | {"max_new_tokens": 1}, strict=True)
    assert record["text"] == "true"
