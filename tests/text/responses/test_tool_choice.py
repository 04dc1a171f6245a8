"""`tool_choice`."""

import jsonschema
import pytest

import jaxgen
from tests.responses import (
    MARKER_STYLES,
    QUESTION,
    THINKING_LOGITS,
    create_builder,
    create_call,
    create_model,
    create_tool,
    generate_response,
    get_parts,
    render_response,
)

FORMATS = ["hermes", "qwen_xml", "glm", "deepseek", "llama", "harmony"]
TOOLS = [
    create_tool(
        "f",
        n={"type": "integer", "minimum": 7, "maximum": 12},
        s={"type": "string", "minLength": 1, "maxLength": 3},
        u={"anyOf": [{"type": "string", "pattern": "^[0-9a]$"}, {"const": 5}, {"type": "null"}]},
    ),
    create_tool(
        "g", e={"enum": ["1", "x y", True]}, a={"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    ),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


def name_function(name):
    return {"type": "function", "function": {"name": name}}


def sample_completions(name, **options):
    options = {"tools": TOOLS, "temperature": 1, "seed": 0, "num_return_sequences": 8} | options
    return create_model(name, logits=THINKING_LOGITS).generate([QUESTION], **options)


@pytest.mark.parametrize("name", FORMATS)
def test_required_calls_of_a_random_model_are_valid(name):
    completions = sample_completions(name, tool_choice="required", parallel_tool_calls=False)
    assert {(completion.content, completion.finish_reason) for completion in completions} == {(None, "eos")}
    functions = [call["function"] for completion in completions for call in completion.tool_calls]
    assert len(functions) == len(completions)
    assert {function["name"] for function in functions} == {"f", "g"}
    for function in functions:
        jsonschema.validate(function["arguments"], SCHEMAS[function["name"]])


@pytest.mark.parametrize(
    "tool_choice",
    [
        name_function("g"),
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [name_function("g")]}},
    ],
)
def test_tool_choice_selects_the_function(tool_choice):
    completions = sample_completions("hermes", tool_choice=tool_choice, choices=["overridden"])
    assert {completion.tool_calls[0]["function"]["name"] for completion in completions} == {"g"}


@pytest.mark.parametrize("style", MARKER_STYLES)
@pytest.mark.parametrize("name", FORMATS)
def test_required_allows_the_text_that_the_template_writes(name, style):
    tools = [create_tool("f", s={"type": "string"}, b={"type": "boolean"}), {"name": "g"}]
    calls = [create_call("f", s='<b>"é"</b>\n', b=True), create_call("g")]
    calls = calls[:1] if name in ("llama", "harmony") else calls
    thought = None if name == "llama" else "a < b"
    text = render_response(name, thought, None, calls).replace("</tool_call><", "</tool_call>\n<")
    completion = generate_response(name, text, style, tools=tools, tool_choice="required")
    assert get_parts(completion) == (thought, None, calls)


def test_named_function_is_called_once():
    calls = [create_call("g")] * 2
    text = render_response("deepseek", "a", None, calls)
    completion = generate_response("deepseek", text, tools=[{"name": "g"}], tool_choice=name_function("g"))
    assert completion.tool_calls == calls[:1]


@pytest.mark.parametrize(
    ("tool_choice", "has_tools"),
    [
        ("none", False),
        ("auto", True),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, False),
    ],
)
def test_prompt_shows_only_the_allowed_tools(tool_choice, has_tools):
    builder = create_builder("hermes")
    prompt = builder.encoder.encode(QUESTION, jaxgen.GenerationConfig(tools=TOOLS, tool_choice=tool_choice))
    assert ("[tools]" in builder.vocabulary.decode(prompt.token_ids)) == has_tools


@pytest.mark.parametrize(
    ("name", "prompt", "options", "message"),
    [
        ("hermes", QUESTION, {"tool_choice": "f"}, "`tool_choice` must be .* got 'f'"),
        ("hermes", QUESTION, {"tool_choice": name_function("h")}, "names 'h'"),
        ("hermes", QUESTION, {"tools": []}, "`tools` has no function"),
        ("hermes", "Q", {"tools": []}, "`tool_choice` needs a chat"),
        ("plain", QUESTION, {}, "no known format"),
        ("hermes", QUESTION, {"tools": [{"name": "a b"}]}, "the name 'a b'"),
        (
            "hermes",
            QUESTION,
            {"tools": [{"name": "f", "parameters": {"type": "string"}}]},
            "`parameters` of 'f'",
        ),
        ("glm", QUESTION, {"tools": [{"name": "f", "parameters": {"minProperties": 1}}]}, "`minProperties`"),
    ],
)
def test_unenforceable_tool_choice_is_rejected(name, prompt, options, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        create_model(name).generate([prompt], **{"tools": TOOLS, "tool_choice": "required"} | options)
