"""How messages reach the chat template."""

import json

import pytest

import jaxgen
from jaxgen.text.chat_template import set_chat_template
from tests.support import ONE_DEVICE, SMOL, create_request_builder

# Like published templates, it skips roles that it does not know, and renders an empty final thought.
REASONING_TEMPLATE = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last and not add_generation_prompt %}"
    "{{ '<think>\n\n</think>\n\n' }}{% endif %}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture
def render(create_encoder, encode):
    def render_messages(*messages, template=REASONING_TEMPLATE, **options):
        encoder = create_encoder(template)
        return encoder.tokenizer.decode(encode(encoder, messages, **options))

    return render_messages


def create_call(arguments, count=1):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call] * count}


def test_developer_role_becomes_system_unless_the_template_has_it(render):
    developer = {"role": "developer", "content": "Be brief."}
    assert render(developer, QUESTION, system="Unused.").startswith("<|im_start|>system\nBe brief.<|im_end|>")
    template = REASONING_TEMPLATE.replace("'tool'", "'developer'")
    assert render(developer, QUESTION, template=template).startswith("<|im_start|>developer\nBe brief.")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "human", "content": "Hi"}, "message 1, with the role 'human'"),
        ({"role": "User", "content": "user"}, "message 1, with the role 'User'"),
        (create_call({}, count=2), "the call to 'weather' in message 1"),
    ],
)
def test_a_dropped_message_or_tool_call_is_an_error(render, message, expected):
    render(QUESTION, QUESTION, QUESTION)
    for _ in range(2):
        with pytest.raises(jaxgen.JaxgenError, match=f"drops {expected}"):
            render(QUESTION, message, QUESTION)


@pytest.mark.parametrize("expression", ["arguments | tojson", "arguments + ''"])
@pytest.mark.parametrize("arguments", [{"city": "Tromsø"}, json.dumps({"city": "Tromsø"})])
def test_tool_call_arguments_are_encoded_once(render, arguments, expression):
    template = REASONING_TEMPLATE.replace("arguments | tojson", expression)
    text = render(QUESTION, create_call(arguments), {"role": "tool", "content": "cold"}, template=template)
    assert '<|im_start|>assistant\nweather{"city": "Tromsø"}<|im_end|>' in text


@pytest.mark.parametrize("tool_calls", [None, []])
def test_empty_tool_calls_are_absent(render, tool_calls):
    answer = {"role": "assistant", "content": "Hello"}
    assert render(QUESTION, answer | {"tool_calls": tool_calls}, QUESTION) == render(
        QUESTION, answer, QUESTION
    )


def test_content_parts_are_joined_by_a_newline(render):
    parts = [{"type": "text", "text": "Read this."}, {"type": "text", "text": "Sum up."}]
    assert "user\nRead this.\nSum up.<|im_end|>" in render({"role": "user", "content": parts})


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("<think>\nGreet.\n</think>\n\nHel", "<think>\nGreet.\n</think>\n\nHel"),
        ("<think>\nGre", "<think>\nGre"),
        ("Greet.\n</think>\n\nHel", "<think>\nGreet.\n</think>\n\nHel"),
        ("Hel", "<think>\n\n</think>\n\nHel"),
    ],
)
def test_a_prefill_has_one_thought(render, prefill, expected):
    text = render(QUESTION, {"role": "assistant", "content": prefill})
    assert text == f"<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n{expected}"


def test_a_final_assistant_message_can_be_closed(render):
    text = render(QUESTION, {"role": "assistant", "content": "Hello"}, continue_final_message=False)
    assert text.endswith("assistant\nHello<|im_end|><|im_start|>assistant\n")


def test_chat_template_is_read_from_text_or_a_file(create_encoder, encode, tmp_path):
    source = "Q: {{ messages[0].content }}"
    (tmp_path / "t[1].jinja").write_text(source, encoding="utf-8-sig")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": source}))
    for chat_template in (source, str(tmp_path / "t[1].jinja"), str(tmp_path / "t.json")):
        encoder = create_encoder(None)
        set_chat_template(encoder.tokenizer, chat_template)
        assert encoder.tokenizer.decode(encode(encoder, [QUESTION])) == "Q: Hi"
    assert create_request_builder(SMOL).tokenizer.chat_template != source


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [("missing.jinja", "Cannot read `chat_template`"), ("\n{% if %}", "invalid at line 2")],
)
def test_an_invalid_chat_template_is_rejected(create_encoder, chat_template, expected):
    with pytest.raises(jaxgen.JaxgenError, match=expected):
        set_chat_template(create_encoder(None).tokenizer, chat_template)


def test_load_uses_chat_template_and_records_it_only_if_set(tiny, tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, chat_template="Q: {{ messages[0].content }}")
    assert (
        lm.tokenizer.decode(lm.builder.encoder.encode([QUESTION], jaxgen.GenerationConfig()).token_ids)
        == "Q: Hi"
    )
    assert lm.identity == tiny.identity | {"chat_template": "Q: {{ messages[0].content }}"}
    assert "chat_template" not in tiny.identity
