"""OpenAI batch files."""

import json
import math

import numpy as np
import pytest

import jaxgen
from jaxgen.jobs.openai.requests import BatchRequestBuilder
from jaxgen.jobs.openai.responses import build_response
from jaxgen.settings.defaults import Layer
from tests.support import GPT2, create_request_builder, create_stub_model

QUESTION = [{"role": "user", "content": "tea"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("brew", "pour")]
ALLOWED_TOOLS = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
EOS = 2


def create_row(custom_id="a", **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", **body}}


def build_requests(builder, body, **job_options):
    def resolve_settings(*layers):
        return builder.resolve_settings([*layers, Layer("job", job_options)], inherit=True)

    batch_builder = BatchRequestBuilder(
        builder, resolve_settings(), lambda options: resolve_settings(Layer("row", options)).config
    )
    return batch_builder.build_requests(create_row(**body), index=0, seed=0)


def get_choices(lm, job_options=(), **body):
    samples = sorted(
        lm.run(build_requests(lm.builder, body, **dict(job_options))),
        key=lambda completion: completion.sample,
    )
    record = build_response(create_row(**body), samples, 0, None, "m", 0, lm.builder.vocabulary)
    return json.loads(json.dumps(record))["response"]["body"]["choices"]


@pytest.fixture
def builder(tokenizer_directory):
    return create_request_builder(tokenizer_directory)


def test_a_batch_file_is_answered_in_its_format(job, tiny):
    chat, text, rejected = job(
        [
            create_row(messages=QUESTION, max_tokens=3, logprobs=True, top_logprobs=2),
            create_row("b", prompt=["tea", "a cup"], n=2, logit_bias={"300": 100}),
            {"custom_id": "c", "url": "/v1/embeddings", "body": {"input": "tea"}},
        ],
        chat=None,
    )
    (expected,), body = tiny.generate([QUESTION], max_new_tokens=3), chat["response"]["body"]
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("a", None, 200)
    assert body["choices"][0]["message"] == {"role": "assistant", "content": expected.text}
    assert [len(entry["top_logprobs"]) for entry in body["choices"][0]["logprobs"]["content"]] == [2, 2, 2]
    assert body["usage"]["total_tokens"] == len(expected.prompt_token_ids) + 3
    body, biased = text["response"]["body"], tiny.builder.vocabulary.pieces[300].decode() * 6
    assert [(choice["index"], choice["text"]) for choice in body["choices"]] == list(enumerate([biased] * 4))
    assert body["usage"]["prompt_tokens"] == sum(map(len, tiny.tokenizer(["tea", "a cup"]).input_ids))
    assert rejected["response"]["status_code"] == 400 and "/v1/completions" in rejected["error"]["message"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"stop_token_ids": [7]}, {"eos_token_id": (EOS, 7)}),
        ({"stop_token_ids": []}, {"eos_token_id": (EOS,)}),
        ({"ignore_eos": True, "stop_token_ids": [7]}, {"eos_token_id": (7,)}),
        ({"top_k": -1, "seed": -1, "stop": ""}, {"top_k": 0, "seed": 2**64 - 1, "do_sample": False}),
        ({"n": 2}, {"do_sample": True, "temperature": 1, "num_return_sequences": 2}),
        ({"n": 2, "temperature": 0}, {"do_sample": False, "num_return_sequences": 2}),
        ({"n": 2, "use_beam_search": True}, {"do_sample": False, "num_beams": 2}),
        ({"max_completion_tokens": 3, "max_tokens": 5}, {"max_new_tokens": 3}),
        (
            {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False},
            {"tool_choice": "none", "parallel_tool_calls": False},
        ),
        ({"functions": [TOOLS[0]["function"]]}, {"tools": (TOOLS[0],)}),
        ({"tools": TOOLS, "tool_choice": ALLOWED_TOOLS}, {"tool_choice": ALLOWED_TOOLS}),
        ({"structured_outputs": {"choice": ["a"], "regex": None}}, {"choices": ("a",)}),
        ({"truncate_prompt_tokens": -1}, {"truncate": "left"}),
    ],
    ids=str,
)
def test_parameters_become_options(builder, body, expected):
    config = build_requests(builder, {"messages": QUESTION, **body})[0].config
    assert {name: getattr(config, name) for name in expected} == expected


def test_the_jobs_temperature_applies_to_several_choices(builder):
    for temperature in (0, 0.5):
        first, second = build_requests(builder, {"prompt": "a", "n": 2}, temperature=temperature)
        assert (first.config.temperature, first.config.do_sample) == (temperature, temperature > 0)
        assert (first.sample, second.sample) == (0, 1)


def test_parameters_with_no_meaning_offline_change_nothing(builder):
    extras = {
        "service_tier": "flex",
        "prompt_cache_key": "k",
        "safety_identifier": "s",
        "modalities": ["text"],
        "reasoning_effort": "low",
        "verbosity": "low",
        "stream": False,
        "prediction": {"type": "content", "content": "a"},
        "audio": None,
    }
    (plain,), (request,) = (build_requests(builder, {"messages": QUESTION, **body}) for body in ({}, extras))
    assert (request.config, request.prompt.token_ids) == (plain.config, plain.prompt.token_ids)


@pytest.mark.parametrize(("effort", "expected"), [("none", "none False 1"), ("high", "high True 1")])
def test_reasoning_effort_reaches_a_template_that_reads_it(builder, monkeypatch, effort, expected):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ other }}{{ messages[0].content }}"
    monkeypatch.setattr(builder.tokenizer, "chat_template", template)
    body = {"messages": QUESTION, "reasoning_effort": effort}
    (request,) = build_requests(builder, body, chat_template_kwargs={"other": 1})
    assert builder.tokenizer.decode(request.prompt.token_ids) == expected + "tea"


@pytest.mark.parametrize(
    ("body", "expected"),
    [({}, "It</s>[assistant]\n"), ({"continue_final_message": True, "add_generation_prompt": False}, "\nIt")],
)
def test_a_final_assistant_message_ends_its_turn_unless_continued(builder, body, expected):
    (request,) = build_requests(
        builder, {"messages": [*QUESTION, {"role": "assistant", "content": "It"}], **body}
    )
    assert builder.vocabulary.decode(request.prompt.token_ids).replace(" ", "").endswith(expected)


def test_bad_words_are_banned_with_and_without_a_leading_space():
    (request,) = build_requests(create_request_builder(GPT2), {"prompt": "A", "bad_words": ["the"]})
    assert request.config.bad_words_ids == ((1169,), (262,))


@pytest.mark.parametrize(
    "body",
    [
        {"logit_bias": [1, 2]},
        {"logit_bias": {"tea": 1}},
        {"n": 10**9},
        {"best_of": 1, "n": 2},
        {"modalities": ["audio"]},
        {"messages": "tea"},
        {"response_format": "json"},
        {"suffix": "a"},
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"temprature": 1},
    ],
    ids=str,
)
def test_an_invalid_parameter_is_rejected_by_name(builder, body):
    with pytest.raises(jaxgen.JaxgenError, match=f"`{next(iter(body))}"):
        build_requests(builder, {"messages": QUESTION, **body})


@pytest.mark.parametrize(
    ("prompt", "expected"), [(["a", "b c"], ["a.", "b c."]), ([[64, 65]], ["ab."]), ([64, 65], ["ab."])]
)
def test_each_prompt_gets_its_choices(prompt, expected):
    choices = get_choices(create_stub_model(logits={13: 0}), prompt=prompt, echo=True, max_tokens=1)
    assert [choice["text"] for choice in choices] == expected


def test_a_stop_token_is_left_out_of_the_text():
    (choice,) = get_choices(create_stub_model(script=[64, 13, 65]), prompt="A", stop_token_ids=[13])
    assert (choice["text"], choice["finish_reason"]) == ("a", "stop")


def test_best_of_keeps_the_likeliest_samples():
    lm = create_stub_model(logits={64: 1, 65: 0})
    body = {"prompt": "A", "max_tokens": 1, "logprobs": 2}
    assert {choice["text"] for choice in get_choices(lm, n=8, **body)} == {"a", "b"}
    assert [choice["text"] for choice in get_choices(lm, best_of=8, n=2, **body)] == ["a", "a"]


def test_logprobs_come_from_the_job_if_the_row_omits_them():
    lm, body = create_stub_model(logits={64: 1, 65: 0}), {"prompt": "A", "max_tokens": 1}
    (choice,) = get_choices(lm, {"logprobs": True, "top_logprobs": 2}, **body)
    assert list(choice["logprobs"]["top_logprobs"][0]) == ["a", "b"]
    assert get_choices(lm, **body)[0]["logprobs"] is None


def test_partial_characters_have_distinct_names_in_logprobs():
    pieces = create_request_builder(GPT2).vocabulary.pieces
    names = {
        b"\xce": r"bytes:\xce",
        b"\xcf": r"bytes:\xcf",
        b" \xce": r"bytes: \xce",
        "λ".encode(): "λ",
        b"a": "a",
    }
    lm = create_stub_model(logits={pieces.index(piece): -rank for rank, piece in enumerate(names)})
    (choice,) = get_choices(lm, prompt="A", max_tokens=1, logprobs=5)
    total = math.log(sum(math.exp(-rank) for rank in range(5)))
    assert choice["logprobs"]["tokens"] == [r"bytes:\xce"]
    assert choice["logprobs"]["top_logprobs"] == [
        pytest.approx({name: -rank - total for rank, name in enumerate(names.values())}, abs=1e-5)
    ]


def test_the_prompts_logprobs_are_returned():
    lm, (likely, unlikely) = create_stub_model(logits={64: np.log(3), 65: 0}), np.log([0.75, 0.25])
    body = {"prompt": [13, 65, 64], "echo": True, "max_tokens": 0, "logprobs": 1, "prompt_logprobs": 1}
    (choice,) = get_choices(lm, **body)
    assert (choice["text"], choice["finish_reason"]) == (".ba", "length")
    assert choice["logprobs"] == {
        "tokens": [".", "b", "a"],
        "token_logprobs": [None, pytest.approx(unlikely), pytest.approx(likely)],
        "top_logprobs": [None, *[{"a": pytest.approx(likely)}] * 2],
        "text_offset": [0, 1, 2],
    }
    first, second, third = choice["prompt_logprobs"]
    assert first is None and second["65"]["logprob"] == pytest.approx(unlikely)
    assert third == {"64": {"logprob": pytest.approx(likely), "rank": 1, "decoded_token": "a"}}
    assert list(second) == ["65", "64"]
