"""Limits on YAML and option values, and YAML that is easy to mistype."""

import functools

import pytest

from jaxgen import GenerationConfig, JaxgenError
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.jobs.config.text import parse_overrides, read_yaml
from jaxgen.settings.defaults import Layer


def create_alias_bomb(value_format):
    levels = (f"a{n + 1}: &a{n + 1} {value_format.format(', '.join(9 * [f'*a{n}']))}" for n in range(12))
    return "{" + ", ".join(["a0: &a0 {x: y}", *levels]) + "}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 600 + "]" * 600, "nested more than 100 levels"),
        ("&a [*a]", "nested more than 100 levels"),
        (create_alias_bomb("[{}]"), "limit of 500,000 bytes.*aliases"),
        (create_alias_bomb("{{<<: [{}]}}"), "limit of 500,000 bytes.*aliases"),
        ("x" * 500_001, "limit of 500,000 bytes"),
        ("!!int x", "invalid value"),
    ],
    ids=["depth", "cycle", "alias bomb", "merge bomb", "size", "bad tag"],
)
def test_yaml_over_a_limit_is_refused_in_a_file_and_in_an_argument(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(f"tools: {text}")
    with pytest.raises(JaxgenError, match=message):
        read_yaml(tmp_path / "job.yaml")
    with pytest.raises(JaxgenError, match=message):
        parse_overrides([f"tools={text}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("template: {{ question }}", "double quotes"),
        ("template: Q: {{ question }}", "double quotes"),
        ("template: {{ question }} A:", "double quotes"),
        ("generation:\n  stop_strings: [\u201cEND\u201d]", "line 2.*typographic quotes"),
        ("model:\xa0gpt2\ninput: a.csv", "no-break space"),
        ('input: "C:\\Users\\a.csv"', "backslash"),
    ],
)
def test_a_quoting_mistake_gets_its_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JaxgenError, match=message):
        read_yaml(tmp_path / "job.yaml")


def test_yaml_keeps_aliases_and_reads_dates_as_strings(tmp_path):
    (tmp_path / "job.yaml").write_text("a: &a {revision: 2024-13-01}\nb: {<<: *a, c: 2024-01-02}")
    assert read_yaml(tmp_path / "job.yaml")["b"] == {"revision": "2024-13-01", "c": "2024-01-02"}


@pytest.mark.parametrize("depth", [101, 200_000])
def test_an_option_value_has_the_depth_limit(depth):
    schema = functools.reduce(lambda inner, _: {"items": inner}, range(depth - 1), {})
    for value in (schema, '{"items":' * depth + "true" + "}" * depth):
        with pytest.raises(JaxgenError, match="`json_schema` is nested more than 100 levels"):
            GenerationConfig(json_schema=value)


def test_a_sweep_has_a_limit_on_combinations():
    sweep = {name: list(range(1, 1001)) for name in ("top_k", "seed", "max_new_tokens")}
    with pytest.raises(JaxgenError, match="`sweep` has 1,000,000,000 combinations"):
        Job.read(JobConfig, {"model": "a", "input": "b", "output": "-"}, Layer("test", {"sweep": sweep}))
