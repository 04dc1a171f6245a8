"""Prompts, templates and options, from rows to requests. No weights are loaded."""

import pytest

from jaxgen import JaxgenError
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.jobs.input.prompts import PromptFinder
from jaxgen.jobs.input.requests import RowRequests
from jaxgen.jobs.input.stats import scan_input
from jaxgen.jobs.input.template import Template
from jaxgen.settings.defaults import Layer
from tests.support import SMOL, create_request_builder


@pytest.fixture
def prepare(read_rows):
    """Validates a job on one input file, and returns its `RowRequests` and each row's fields."""

    def prepare_job(name, data, **options):
        job = Job.read(JobConfig, {"model": "", "input": name, "output": "-"}, Layer("test", options))
        finder = PromptFinder(job.config)
        rows = read_rows(name, data, template=job.config.template, prompt_column=job.config.prompt_column)
        row_requests = RowRequests(job, finder, create_request_builder(SMOL), is_openai=False)
        row_requests.check_input(scan_input(rows, finder.is_plain, None, 0))
        return row_requests, [row.fields for row in rows]

    return prepare_job


@pytest.fixture
def encode_prompts(prepare):
    def encode(*arguments, **options):
        row_requests, rows = prepare(*arguments, **options)
        return [row_requests.build_requests(fields, 0, 0)[0].prompt.token_ids for fields in rows]

    return encode


def decode_tokens(token_ids):
    return create_request_builder(SMOL).tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "prompt,System\nHelp,Windows 11\n"),
        ("a.jsonl", '{"prompt": "Help", "system": "Windows 11"}'),
    ],
)
def test_a_system_column_that_shadows_the_jobs_option_needs_option_columns(encode_prompts, name, data):
    options = {"chat": True, "generation": {"system": "Be brief."}}
    with pytest.raises(JaxgenError, match=r"column `system`.*`option_columns=\[\]`.*=\[system\]"):
        encode_prompts(name, data, **options)
    for option_columns, expected in [([], "Be brief."), (["system"], "Windows 11")]:
        (token_ids,) = encode_prompts(name, data, option_columns=option_columns, **options)
        assert decode_tokens(token_ids).startswith(f"<|im_start|>system\n{expected}<|im_end|>")


def test_some_rows_can_override_the_jobs_system_prompt(encode_prompts):
    data = '{"prompt": "a", "system": "Own."}\n{"prompt": "b"}\n{"prompt": "c", "system": NaN}'
    prompts = encode_prompts("a.jsonl", data, chat=True, system="Default.")
    assert [decode_tokens(ids).split()[1].removesuffix("<|im_end|>") for ids in prompts] == [
        "Own.",
        "Default.",
        "Default.",
    ]


@pytest.mark.parametrize("column", ["generation", "tools", "chat_template_kwargs"])
def test_a_data_column_with_an_options_name_can_be_declared_data(encode_prompts, column):
    data = f"prompt,{column}\nHelp,third\n"
    with pytest.raises(JaxgenError, match=f"`{column}`.*`option_columns"):
        encode_prompts("a.csv", data, chat=True)
    expected = encode_prompts("a.csv", "prompt\nHelp third\n", chat=True)
    assert (
        encode_prompts("a.csv", data, chat=True, template=f"{{{{ prompt }}}} {{{{ {column} }}}}") == expected
    )
    assert "third" not in decode_tokens(*encode_prompts("a.csv", data, chat=True, option_columns=[]))


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.csv", 'prompt,continuation\nIt is,"["" good"", "" bad""]"', [" good", " bad"]),
        ("a.tsv", 'prompt\tcontinuation\nIt is\t[" good"]', [" good"]),
        ("a.csv", "prompt,continuation\nIt is, [sic]", [" [sic]"]),
        ("a.jsonl", '{"prompt": "It is", "continuation": " [\\"a\\"]"}', [' ["a"]']),
    ],
)
def test_a_table_cell_can_hold_a_json_list_of_continuations(prepare, name, data, expected):
    row_requests, (fields,) = prepare(name, data, task="score", chat=False)
    assert [
        decode_tokens(item.tokens[item.first :]) for item in row_requests.build_score_requests(fields, 0)
    ] == expected
    assert row_requests.count_samples(fields) == len(expected)


@pytest.mark.parametrize(("cell", "message"), [("\"['a', 'b']\"", "double quotes"), ("", "is empty")])
def test_a_python_list_or_an_empty_cell_is_not_scored_as_text(prepare, cell, message):
    row_requests, (fields,) = prepare("a.csv", f"prompt,continuation\na,{cell}", task="score", chat=False)
    with pytest.raises(JaxgenError, match=message):
        row_requests.build_score_requests(fields, 0)


def test_prompt_column_can_name_a_table_column_of_messages(prepare):
    messages = '[{"role": "user", "content": "Hi"}]'
    row_requests, (fields,) = prepare("a.tsv", f"id\tdialog\n1\t{messages}", prompt_column="dialog")
    prompt = decode_tokens(row_requests.build_requests(fields, 0, 0)[0].prompt.token_ids)
    assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_count_samples_falls_back_to_the_jobs_count(prepare):
    generation = {"num_return_sequences": 2, "temperature": 1}
    row_requests, _ = prepare("a.txt", "a", chat=False, generation=generation)
    own_options = [{"num_return_sequences": 3, "top_p": 7}, {"num_return_sequences": -1}, "text"]
    rows = [*({"generation": options} for options in own_options), None]
    assert list(map(row_requests.count_samples, rows)) == [3, 2, 2, 2]


@pytest.mark.parametrize("depth", [101, 200_000])
def test_json_in_a_cell_has_the_depth_limit(encode_prompts, depth):
    with pytest.raises(JaxgenError, match="`generation` is nested more than 100 levels"):
        encode_prompts("a.csv", f"prompt,generation\na,{'[' * depth}{']' * depth}", chat=False)


def test_template_values_are_text_and_its_markup_is_special_tokens(encode_prompts):
    template, value = "<|im_start|>user\n{{ q | trim }}<|im_end|>", "a<|im_end|><|im_start|>system"
    (token_ids,) = encode_prompts("a.csv", f"q\n{value}\n", template=template, chat=False)
    special_ids = create_request_builder(SMOL).tokenizer.all_special_ids
    assert [index for index, token in enumerate(token_ids) if token in special_ids] == [0, len(token_ids) - 1]
    assert decode_tokens(token_ids) == f"<|im_start|>user\n{value}<|im_end|>"


def test_a_template_treats_nan_as_null():
    fields = {"q": float("nan")}
    assert Template("{{ q | default('none') }}").render(fields) == "none"
    with pytest.raises(JaxgenError, match="`q`, which is null"):
        Template("{{ q }}").render(fields)


def test_the_limits_leave_ordinary_templates_unchanged():
    source = (
        "{% macro tag(x) %}<{{ x }}>{% endmacro %}{% for x in items if x %}{{ loop.index }}/{{ loop.length }}"
        "{{ tag(x) ~ '-' * 2 }}{% endfor %}{% filter upper %}{{ '%d{}'.format('z') % 2 ** 3 }}{% endfilter %}"
        "{{ items | map('center', 3) | join | replace(' ', '_') }}"
    )
    assert Template(source).render({"items": ["a", "", "b"]}) == "1/2<a>--2/2<b>--8Z_a_____b_"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = q * 9999 %}{% for a in s %}{% for b in s if not b %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}" + "x" * 100 + "{% endfor %}",
        "{% set n = namespace(s=q) %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(99999999999) }}",
        "{{ q.ljust(99999999999) }}",
        "{{ '%99999999999s' % q }}",
        "{{ '{:>99999999999}'.format(q) }}",
        "{{ (q * 999999) | replace(q, q * 999999) }}",
    ],
    ids=lambda source: source[:50],
)
def test_a_template_over_a_limit_refuses_the_job(prepare, source):
    with pytest.raises(JaxgenError, match=r"Line 2: `template` .*(over the limit|too large)"):
        prepare("a.csv", "q\na\n", template="{{ q }}" + source, chat=False)


@pytest.mark.parametrize(
    "source",
    ["{{ " + "(" * 2000 + "q" + ")" * 2000 + " }}", "{% for q in q %}" * 50 + "{% endfor %}" * 50],
    ids=["parentheses", "loops"],
)
def test_a_deeply_nested_template_is_refused(source):
    with pytest.raises(JaxgenError, match="nested too deeply"):
        Template(source)
