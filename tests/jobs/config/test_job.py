"""A job's options: YAML, the command line, templates and `chat`."""

import pytest

import jaxgen
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.jobs.config.text import parse_overrides
from jaxgen.settings.defaults import Layer
from tests.support import create_stub_model, read_records

QUESTION = [{"role": "user", "content": "tea"}]


def test_plain_prompts_require_chat_option_on_chat_model(job, tiny):
    with pytest.raises(jaxgen.JaxgenError, match="`chat: true`"):
        job([{"prompt": "tea"}], chat=None)
    assert (
        job([{"prompt": "tea"}], chat=True)[0]["text"] == tiny.generate([QUESTION], max_new_tokens=6)[0].text
    )


def test_template_keeps_trailing_newline_and_treats_values_as_text(job):
    lm = create_stub_model()
    rows = [{"q": "{{ 7 * 7 }} <b>"}, {"q": None}]
    good, null = job(
        rows, lm=lm, template="Q: {{ q | trim }}\n", token_ids=True, generation={"token_healing": False}
    )
    assert lm.tokenizer.decode(good["prompt_token_ids"]) == "Q: {{ 7 * 7 }} <b>\n"
    assert "`q`, which is null" in null["error"]


def test_template_is_sandboxed_and_rejects_unknown_columns(job, tmp_path):
    with pytest.raises(jaxgen.JaxgenError, match=r"`questoin`, which no row has\. Did you mean `question`"):
        job([{"question": "a"}], template="{{ questoin }}")
    with pytest.raises(jaxgen.JaxgenError, match="No row succeeded"):
        job([{"question": "a"}], template="{{ question.__class__.__mro__ }}")
    assert "unsafe" in read_records(tmp_path / "out.jsonl")[0]["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmodel: b", "duplicate key"),
        ("generation:\n  stop_strings:\n    - Q:", "line 3.*Quote it"),
        ("generation:\n  stop_strings:\n    - ###\n", "Quote it"),
        ("generation:\n  stop_strings: ###\n", "Quote it"),
        ("generation: {stop_strings: ['\\n']}", "double quotes"),
        ("generation:\n  stop_strings: \\n\\n", "double quotes"),
        ("generation:\n\ttop_k: 1", "Indent with spaces"),
        ("temperature: 1", "`generation.temperature`"),
        ("model: !!python/object/apply:os.getcwd []", "constructor"),
        ("model: a\ninput: b\noutput: c.csv", "must end in"),
        ("model: a\ninput: b\noutput: c.jsonl\nshard: 16/16", "count from 0"),
    ],
)
def test_invalid_yaml_is_rejected_with_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(jaxgen.JaxgenError, match=message):
        jaxgen.run(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_parsed_as_version_1_2_in_any_encoding(tmp_path, encoding):
    text = "model: no\ninput: é\noutput: o.jsonl\ntemplate: |\n  {{ a }}\n  b\n"
    text += 'generation: {min_p: 1e-5, stop_strings: "\\n"}\n'
    (tmp_path / "job.yaml").write_text(text, encoding, newline="\r\n")
    job = Job.read(JobConfig, tmp_path / "job.yaml", Layer("", {}))
    assert (job.config.model, job.config.input, job.config.template) == ("no", "é", "{{ a }}\nb\n")
    assert job.generation[1].values == {"min_p": 1e-5, "stop_strings": "\n"}


@pytest.mark.parametrize(
    ("text", "stops"), [("\\n", "\n"), ("Q:", "Q:"), ("###", "###"), ('["\\n", 42]', ["\n", "42"])]
)
def test_command_line_stop_strings_are_text(text, stops):
    assert parse_overrides([f"generation.stop_strings={text}"]) == {"generation": {"stop_strings": stops}}
