import pytest

import jaxgen
from jaxgen.jobs.config.job import Job, PlanConfig
from jaxgen.jobs.config.text import parse_overrides
from jaxgen.settings.defaults import Layer
from tests.support import read_records, write_rows


def read_schema(value):
    overrides = Layer("command line", parse_overrides([f"generation.json_schema={value}"]))
    return Job.read(PlanConfig, {"model": "m"}, overrides).generation[0].values["json_schema"]


def test_json_schema_names_a_file(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "boolean"}', encoding="utf-8-sig")
    assert read_schema(tmp_path / "schema.json") == read_schema("{type: boolean}") == {"type": "boolean"}
    with pytest.raises(jaxgen.JaxgenError, match=r"Cannot read the `json_schema` file .*missing.json"):
        read_schema(tmp_path / "missing.json")


def test_row_cannot_name_a_schema_file(tmp_path, echo):
    (tmp_path / "schema.json").write_text('{"type": "boolean"}')
    rows = [{"prompt": "a"}, {"prompt": "a", "generation": {"json_schema": str(tmp_path / "schema.json")}}]
    jaxgen.run({"input": write_rows(tmp_path / "i.jsonl", rows), "output": tmp_path / "o.jsonl"}, lm=echo)
    assert "`json_schema`" in read_records(tmp_path / "o.jsonl")[1]["error"]
