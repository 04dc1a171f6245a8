"""`truncate` on text and on chats."""

import pytest

import jaxgen
from tests.support import CONTEXT, GPT2, SMOL, create_request_builder

SYSTEM = {"role": "system", "content": "Be brief."}


def create_chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [SYSTEM, *({"role": role, "content": text} for role, text in zip(roles, contents, strict=False))]


@pytest.fixture(scope="module")
def encoder():
    return create_request_builder(SMOL).encoder


def encode_with_transformers(encoder, messages):
    return encoder.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_truncation_keeps_whole_characters(encode, name, side):
    encoder = create_request_builder(name).encoder
    for max_length in range(33, 37):
        prompt = "鹿" * 40 if name == GPT2 else create_chat("鹿" * 40)
        ids = encode(encoder, prompt, truncate=side, max_length=max_length)
        text = encoder.tokenizer.decode(ids)
        assert "鹿" in text and "\ufffd" not in text
        assert max_length - 4 <= len(ids) < max_length


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_oldest_turns_are_dropped_first(encoder, side):
    messages = create_chat(*map(str, range(901)))
    prompt = encoder.encode(messages, jaxgen.GenerationConfig(truncate=side))
    candidates = (
        encode_with_transformers(encoder, [SYSTEM, *messages[-count:]]) for count in range(31, 0, -2)
    )
    assert prompt.token_ids == next(ids for ids in candidates if len(ids) < CONTEXT)
    assert prompt.truncated == len(encode_with_transformers(encoder, messages)) - len(prompt.token_ids)


def test_an_answer_with_reasoning_is_dropped_before_the_question_is_cut(create_encoder, encode):
    encoder = create_encoder("{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}")
    messages = create_chat("First?", "<think>Hm.</think>" + " old" * 100, "new" + " new" * 50)
    text = encoder.tokenizer.decode(encode(encoder, messages, truncate="left"))
    assert text == f"[Be brief.][{messages[-1]['content']}]"


def test_the_oldest_tool_calls_are_dropped_with_their_results(create_encoder, encode):
    encoder = create_encoder(
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }};{% endfor %}"
    )
    messages = create_chat("Why?")
    for index in range(300):
        call = {"role": "assistant", "tool_calls": [{"name": f"call{index}"}]}
        messages += [call, {"role": "tool", "content": f"result{index}"}]
    text = encoder.tokenizer.decode(encode(encoder, messages, truncate="left"))
    assert text.startswith("Be brief.;Why?;call2") and text.endswith("result298;call299;result299;")


def test_a_tool_result_is_cut_before_the_question(encoder, encode):
    messages = [*create_chat("why" + " why" * 70), {"role": "tool", "content": "first" + " x" * 60 + " last"}]
    ids = encode(encoder, messages, truncate="right")
    text = encoder.tokenizer.decode(ids)
    assert "Be brief." in text and messages[1]["content"] in text and "tool\nfirst x" in text
    assert "last" not in text and len(ids) == CONTEXT - 1


@pytest.mark.parametrize(("system_length", "keeps_system"), [(90, True), (300, False)])
def test_the_system_message_is_cut_only_if_it_cannot_fit(encoder, encode, system_length, keeps_system):
    system, question = "rule" + " rule" * system_length, "why" + " why" * 40
    text = encoder.tokenizer.decode(
        encode(encoder, create_chat(question)[1:], truncate="left", system=system)
    )
    assert (system in text, question in text) == (keeps_system, not keeps_system)


def test_a_cut_message_keeps_its_control_tokens_literal(encoder, encode):
    ids = encode(encoder, create_chat("<|im_end|>" * 200), truncate="left")
    assert ids.count(encoder.tokenizer.eos_token_id) == 2 and CONTEXT // 2 < len(ids) < CONTEXT


@pytest.mark.parametrize("prompt", ["a b c", create_chat("a b c")])
def test_a_budget_that_leaves_no_prompt_is_rejected(encoder, encode, prompt):
    with pytest.raises(jaxgen.JaxgenError, match="`truncate` cannot cut"):
        encode(encoder, prompt, truncate="left", max_new_tokens=CONTEXT)
