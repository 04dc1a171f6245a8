"""`thinking_token_budget`, and constraints that leave the thought free."""

import json

import jax
import pytest

import jaxgen
from tests.responses import (
    EOS,
    MARKER_STYLES,
    QUESTION,
    THINKING_LOGITS,
    create_builder,
    create_model,
    generate_response,
    get_parts,
    render_response,
)

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 40}}, "required": ["a"]}
CONSTRAINTS = [
    ({"choices": ["no", "yes"]}, "yes"),
    ({"regex": "<[a-z]+"}, "<th"),
    ({"json_schema": SCHEMA}, '{"a": "</think>"}'),
]
OPENINGS = {
    "hermes": "<think>",
    "qwen_xml": "",
    "glm": "\n<think>",
    "harmony": "<|channel|>analysis<|message|>",
}


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize("name", OPENINGS)
@pytest.mark.parametrize("budget", [0, 3])
def test_budget_closes_the_thought(name, style, budget):
    options = {"thinking_token_budget": budget, "choices": ["no", "yes"], "logits": {"y": 1}}
    completion = generate_response(name, OPENINGS[name] + "abcdefgh" * 20, style, **options)
    assert get_parts(completion) == ("abc"[:budget] or None, "yes", [])


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        ("added", "<think>abcdefg", "<think>abc</think>efg"),
        ("added", "<think>ab<defg", "<think>ab<</think>efg"),
        ("added", "<think>ab</think>cdefg", "<think>ab</think>cdefg"),
        ("added", "no thought, <think>abcdefg", "no thought, <think>abcdefg"),
        ("bytes", "<think>a</t-----fg", "<think>a</think>fg"),
    ],
)
def test_budget_changes_only_the_tokens_that_close_a_thought(style, text, expected):
    assert generate_response("hermes", text, style, thinking_token_budget=3).text == expected


def test_budget_does_not_count_healed_bytes_or_a_closed_thought():
    chat = [*QUESTION, {"role": "assistant", "content": "<think>So "}]
    completion = generate_response("hermes", " abcdef", "added", chat=chat, thinking_token_budget=2)
    assert completion.text == "ab</think>def"
    assert generate_response("qwen_xml", "abc", thinking_token_budget=0, **NO_THINKING).content == "abc"


def test_each_row_has_its_own_budget():
    configs = [jaxgen.GenerationConfig(thinking_token_budget=budget) for budget in (1, None, 4)]
    completions = create_model("qwen_xml", "abcdef" + EOS).generate([QUESTION] * 3, configs)
    assert [get_parts(completion)[:2] for completion in completions] == [
        ("a", "cdef"),
        ("abcdef", None),
        ("abcd", "f"),
    ]


def test_min_new_tokens_counts_the_thought_and_yields_to_the_budget():
    options = {"thinking_token_budget": 2, "min_new_tokens": 6, "logits": {EOS: 2, "x": 1}}
    assert get_parts(generate_response("qwen_xml", "abcd", **options)) == ("ab", "dxx", [])


def test_speculation_beams_and_the_pure_function_apply_budget_and_constraint():
    options = {"thinking_token_budget": 9, "regex": "ab[a-z]", "max_new_tokens": 20}
    lm = create_model("qwen_xml", "ab" * 12, plan_changes={"speculation": True})
    completions = [
        *lm.generate([QUESTION], **options),
        *lm.generate([QUESTION], num_beams=2, **options),
    ]
    prepared = lm.prepare([QUESTION], **options | {"thinking_token_budget": 1})
    inputs = prepared.inputs.with_options(thinking_token_budget=9)
    completions += prepared.completions(jaxgen.generate(lm.weights, inputs, jax.random.key(0)))
    assert [get_parts(completion) for completion in completions] == [("ababababa", "aba", [])] * 3


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize("name", OPENINGS)
@pytest.mark.parametrize(("options", "answer"), CONSTRAINTS, ids=["choices", "regex", "json_schema"])
def test_constraint_leaves_the_thought_free(name, style, options, answer):
    if style == "special":  # The model could write a special token only as its bytes.
        answer = answer.replace("</think>", "b")
    thought = "é <</thin <|end"
    text = render_response(name, f"<|{'pad' * 10}|>{thought}", answer)
    completion = generate_response(name, text, style, **options)
    assert completion.token_ids == create_builder(name, style).encoder.tokenize(text + EOS)
    assert (*get_parts(completion), completion.finish_reason) == (thought, answer, [], "eos")


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize(
    ("name", "text", "options", "thought"),
    [
        ("hermes", "maybe", {}, None),
        ("hermes", "<think>maybe</think>maybe", {}, "maybe"),
        ("hermes", "<think>maybe</think>maybe", NO_THINKING, None),
        ("qwen_xml", "maybe</think>\n\nmaybe", {}, "maybe"),
        ("glm", "\nmaybe", NO_THINKING, None),
        ("harmony", "<|channel|>final<|message|>maybe", {}, None),
    ],
)
def test_constraint_binds_the_answer_with_or_without_a_thought(name, text, options, thought, style):
    completion = generate_response(name, text, style, choices=["yes", "sure"], logits={"y": 1}, **options)
    assert get_parts(completion) == (thought, "yes", [])


def test_constrained_row_cannot_end_in_its_thought():
    completion = generate_response("qwen_xml", f"a{EOS}</think>", regex="x", logits={"b": 1})
    assert get_parts(completion) == ("ab", "x", [])


@pytest.mark.parametrize("options", [{"regex": "\n x"}, {"choices": ["\n x"]}])
def test_constrained_content_keeps_its_leading_whitespace(options):
    assert generate_response("qwen_xml", "a</think>\n x", **options).content == "\n x"


@pytest.mark.parametrize("name", OPENINGS)
def test_random_samples_have_valid_content(name):
    lm = create_model(name, logits=THINKING_LOGITS | {"\n": 3, '"': 3})
    options = {"json_schema": SCHEMA, "num_return_sequences": 8}
    completions = lm.generate([QUESTION], temperature=1, seed=0, **options)
    assert any(completion.reasoning for completion in completions)
    assert all(len(json.loads(completion.content)["a"]) <= 40 for completion in completions)


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [("plain", QUESTION, "no reasoning markers"), ("hermes", "Q", "needs a chat")],
)
def test_budget_without_a_thought_to_close_is_rejected(name, prompt, message):
    with pytest.raises(jaxgen.JaxgenError, match=f"`thinking_token_budget`.*{message}"):
        create_model(name).generate([prompt], thinking_token_budget=4)
