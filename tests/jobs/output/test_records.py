"""The fields of records."""

import pytest

import jaxgen
from tests.support import read_records, write_rows


def test_one_list_of_continuations_scores_every_row(tmp_path, tiny):
    rows, continuations = [{"prompt": "a cup"}, {"prompt": "the green"}], [" of", " pot"]
    config = {
        "input": write_rows(tmp_path / "in.jsonl", rows),
        "output": tmp_path / "out.jsonl",
        "chat": False,
    }
    jaxgen.run(config, lm=tiny, task="score", continuations=continuations)
    records = read_records(config["output"])
    assert [record["continuation"] for record in records] == continuations * 2
    expected = tiny.score([record["input"]["prompt"] for record in records], continuations * 2)
    assert [record["logprob"] for record in records] == pytest.approx(
        [score.logprob for score in expected], abs=1e-4
    )


def test_top_tokens_have_the_text_of_top_logprobs(job, tiny):
    options = {"max_new_tokens": 6, "top_logprobs": 5, "prompt_logprobs": True}
    (record,) = job([{"prompt": "a cup"}], generation=options)

    def get_text(token):
        piece = tiny.tokenizer.convert_ids_to_tokens(token)
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5]).decode(errors="backslashreplace")
        return piece.replace("▁", " ")

    for prefix in ("", "prompt_"):
        expected = [top and [get_text(token) for token, _ in top] for top in record[f"{prefix}top_logprobs"]]
        assert record[f"{prefix}top_tokens"] == expected
