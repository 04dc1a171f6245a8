"""`Completion.reasoning`, `.content` and `.tool_calls`."""

import pytest

import jaxgen
from tests.responses import (
    EOS,
    MARKER_STYLES,
    QUESTION,
    create_builder,
    create_call,
    create_model,
    create_tool,
    generate_response,
    get_parts,
    render_response,
)

TOOLS = [
    create_tool(
        "f", s={"type": "string"}, t={"type": "string"}, n={"type": "integer"}, b={"type": "boolean"}, a={}
    ),
    create_tool("g"),
]
CALLS = [create_call("f", s=' é"\n', t="12", n=12, b=True, a=[None]), create_call("g")]
MESSAGES = {
    "hermes": ("a < b", "Wait.", CALLS),
    "qwen_xml": ("a < b", "Wait.", CALLS),
    "glm": ("a < b", "Wait.", CALLS),
    "deepseek": ("a < b", "Wait.", CALLS),
    "llama": (None, None, CALLS[:1]),
    "harmony": ("a < b", None, CALLS[:1]),
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def parse_text(template_name, text, **options):
    config = jaxgen.GenerationConfig(**{"tools": TOOLS * (template_name != "deepseek")} | options)
    parser = create_builder(template_name).encoder.encode(QUESTION, config).response_parser
    return parser.parse(text, config, is_cut=False)


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize("name", MESSAGES)
def test_rendered_message_parses_back(name, style):
    text = render_response(name, *MESSAGES[name])
    completion = generate_response(name, text, style, tools=TOOLS * (name != "deepseek"))
    assert get_parts(completion) == MESSAGES[name]
    assert completion.finish_reason == "eos"


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm", "harmony"])
def test_thought_cut_by_the_limit_has_no_content(name, style):
    text = render_response(name, "abcdef", "Hi")
    assert get_parts(generate_response(name, text, style)) == ("abcdef", "Hi", [])
    limit = len(create_builder(name, style).encoder.tokenize(text[: text.index("def")]))
    assert get_parts(generate_response(name, text, style, max_new_tokens=limit)) == ("abc", None, [])


@pytest.mark.parametrize("limit", [2, 14, 22])
def test_marker_cut_by_the_limit_is_not_content(limit):
    text = render_response("harmony", "a", "Hi")
    assert generate_response("harmony", text, max_new_tokens=limit).content is None


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("hermes", " Use <think> and </think>.", {}, (None, " Use <think> and </think>.")),
        ("hermes", "<think>\n\n</think>\n\nHi", {}, (None, "Hi")),
        ("hermes", "<think>a</think>b</think>", {}, ("a", "b</think>")),
        ("qwen_xml", "unfinished", {}, ("unfinished", None)),
        ("qwen_xml", "Hi", NO_THINKING, (None, "Hi")),
        ("glm", "\nHi", NO_THINKING, (None, "Hi")),
        ("plain", "<think>a</think>b", {}, (None, "<think>a</think>b")),
        ("plain", "Hi", {"skip_special_tokens": False}, (None, "Hi")),
    ],
)
def test_reasoning_depends_on_where_the_template_leaves_the_response(name, text, options, expected):
    assert get_parts(generate_response(name, text, "added", **options)) == (*expected, [])


@pytest.mark.parametrize(
    ("name", "prefill", "text", "expected"),
    [
        ("hermes", "<think>\nSo", " yes</think>\n\nA", ("yes", "A")),
        ("hermes", "<think>a</think>", "\n\nA", (None, "A")),
        ("hermes", "Hel", "lo</think>", (None, "lo</think>")),
        ("qwen_xml", "So.\n</think>\n\nHel", "lo", (None, "lo")),
        (
            "harmony",
            "<|channel|>analysis<|message|>S",
            "o<|end|><|start|>assistant<|channel|>final<|message|>A",
            ("o", "A"),
        ),
    ],
)
def test_prefill_sets_the_phase_and_is_not_returned(name, prefill, text, expected):
    chat = [*QUESTION, {"role": "assistant", "content": prefill}]
    assert get_parts(generate_response(name, text, chat=chat)) == (*expected, [])


def test_marker_in_a_user_message_opens_no_thought():
    chat = [{"role": "user", "content": "<think>"}]
    assert get_parts(generate_response("hermes", "Hi", "added", chat=chat)) == (None, "Hi", [])


def test_plain_prompt_is_not_parsed():
    prompt = create_builder("hermes", "added").encoder.encode(QUESTION, jaxgen.GenerationConfig()).token_ids
    (completion,) = create_model("hermes", "<think>a</think>b" + EOS, "added").generate([prompt])
    assert get_parts(completion) == (None, "<think>a</think>b", [])


@pytest.mark.parametrize(
    ("stop", "expected"), [("b", ("a", None)), ("</think>", ("abc", None)), ("y", ("abc", "x"))]
)
def test_stop_string_matches_in_the_thought_too(stop, expected):
    completion = generate_response("hermes", "<think>abc</think>xyz", stop_strings=stop)
    assert (*get_parts(completion), completion.finish_reason) == (*expected, [], "stop")


def test_stream_has_the_whole_text_and_ends_with_the_parts():
    pieces = list(create_model("hermes", "<think>abcdef</think>xyz" + EOS, "added").stream([QUESTION]))
    assert len(pieces) > 1
    assert "".join(piece.text for piece in pieces) == "<think>abcdef</think>xyz"
    assert get_parts(pieces[-1].completion) == ("abcdef", "xyz", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": }}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        pytest.param("hermes", "<tool_call>" + "[" * 100_000, id="deep"),
        ("glm", "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>a</tool_call>"),
        ("glm", "<tool_call>f\n<arg_key>s</arg_key>\n</tool_call>"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "f"}'),
        ("llama", '{"name": "f", "parameters": {}} is the syntax'),
        ("harmony", '<|channel|>commentary to=functions.f json<|message|>{"n": 1'),
    ],
)
def test_malformed_call_stays_in_content(name, text):
    assert parse_text(name, text) == (None, text, [])


def test_calls_around_a_malformed_one_are_parsed():
    valid, malformed = '<tool_call>{"name": "g", "arguments": {}}</tool_call>', "<tool_call>{g}</tool_call>"
    assert parse_text("hermes", f"{valid}\n{malformed}\n{valid}") == (None, malformed, [CALLS[1]] * 2)


def test_unclosed_tagged_value_does_not_swallow_the_next_call():
    malformed = "<tool_call>f\n<arg_key>s</arg_key><arg_value>a</tool_call>"
    valid = "<tool_call>f\n<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"
    assert parse_text("glm", malformed + valid) == (None, malformed, [create_call("f", n=1)])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}</tool_call>', {"n": 1}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}</tool_call>',
            {"s": "</tool_call>"},
        ),
        (
            "glm",
            "<tool_call>f<arg_key>s</arg_key><arg_value></arg_value>!</arg_value></tool_call>",
            {"s": "</arg_value>!"},
        ),
        ("glm", "<tool_call>f<arg_key>n</arg_key><arg_value> 1 </arg_value></tool_call>", {"n": 1}),
        ("llama", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}', {"n": 1}),
        ("llama", '<|python_tag|>f.call(s="a "b", c", t="1")', {"s": 'a "b", c', "t": "1"}),
        (
            "harmony",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}<|call|>',
            {"n": 1},
        ),
    ],
)
def test_variants_that_models_write_are_parsed(name, text, arguments):
    assert parse_text(name, text) == (None, None, [create_call("f", **arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "many", "many"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
        ({"$ref": "#/missing"}, "1", 1),
    ],
)
def test_tagged_value_takes_the_type_of_its_schema(schema, text, expected):
    tool = create_tool("f", x=schema)
    tool["function"]["parameters"]["$defs"] = {"Code": {"type": "string"}}
    call = (
        f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert parse_text("qwen_xml", call, tools=[tool]).tool_calls == [create_call("f", x=expected)]


def test_harmony_preamble_is_content():
    text = (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.g<|message|>{}"
    )
    assert parse_text("harmony", text) == ("a", "Wait.", CALLS[1:])


def test_calls_are_parsed_only_in_an_answer_that_may_have_them():
    call = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
    assert parse_text("hermes", f"<think>{call}</think>Hi") == (call, "Hi", [])
    for options in ({"tools": []}, {"tool_choice": "none"}, {"regex": ".*"}):
        assert parse_text("hermes", call, **options) == (None, call, [])
    assert parse_text("hermes", call * 2, parallel_tool_calls=False).tool_calls == CALLS[1:]


def test_response_template_parses_an_unknown_format(monkeypatch):
    fields = {
        "thinking": {"open": "<|channel|>", "close": "<|end|>", "content": "text"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    }
    template = {"start_anchor": "[bot]", "fields": fields}
    monkeypatch.setattr(create_builder("plain", "special").tokenizer, "response_template", template)
    text = '<|channel|>a<|end|>b<call>{"name": "g", "arguments": {}}</call>'
    assert get_parts(generate_response("plain", text)) == ("a", "b", CALLS[1:])
    assert get_parts(generate_response("plain", "<call>{</call>")) == (None, "<call>{</call>", [])
