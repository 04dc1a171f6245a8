"""Parameter sweeps."""

import jaxgen
from tests.support import create_stub_model, read_records, write_rows


def test_sweep_runs_each_combination_and_prints_table(tmp_path, capsys):
    config = {"input": write_rows(tmp_path / "i.jsonl", [{"prompt": "A"}]), "output": tmp_path / "o.jsonl"}
    sweep = {"max_new_tokens": [4, 10], "stop_strings": ["[bold]", ".."]}
    summaries = jaxgen.run(config, lm=create_stub_model(logits={13: 0}), sweep=sweep)
    assert [read_records(summary.output)[0]["text"] for summary in summaries] == ["....", "", "." * 10, ""]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[3] == ["10", '"[bold]"', "10.0", "60.0%", "0%", "0%", "100%", "0%"]


def test_sweep_takes_templates(tmp_path, echo):
    config = {"input": write_rows(tmp_path / "i.jsonl", [{"q": "A"}]), "output": tmp_path / "o.jsonl"}
    summaries = jaxgen.run(config, lm=echo, sweep={"template": ["Q: {{ q }}", "{{ q }}?"]})
    assert [read_records(summary.output)[0]["text"] for summary in summaries] == ["Q: A", "A?"]
