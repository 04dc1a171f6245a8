"""Output text, prompts at the limits, and chats."""

import dataclasses

import numpy as np
import pandas
import pytest
from transformers import WhisperFeatureExtractor

import jaxgen
from jaxgen.text.speech import SpeechEncoder
from tests.support import (
    BART,
    CONTEXT,
    FLAN,
    GPT2,
    SMOL,
    create_request_builder,
    create_stub_model,
    generate_scripted,
)

QUESTION = [{"role": "user", "content": "tea"}]


def get_prompt_text(lm, prompt, **options):
    return lm.tokenizer.decode(lm.generate([prompt], max_new_tokens=1, **options)[0].prompt_token_ids)


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ([361, 257, 14512, 275, 837, 2245, 764], "if a != b , stop ."),
        ([12520, 99, 232], " 🦊"),
        ([12520, 99], " \ufffd"),
    ],
)
def test_text_is_the_bytes_of_the_new_tokens(script, text):
    assert generate_scripted(script).text == text


def test_a_sentencepiece_continuation_keeps_its_space_and_reads_byte_tokens(tokenizer_directory):
    pieces = ["▁tea", *(f"<0x{byte:02X}>" for byte in "\n🦊".encode())]
    script = create_request_builder(tokenizer_directory).tokenizer.convert_tokens_to_ids(pieces)
    assert generate_scripted(script, tokenizer_directory, prompt=[1, 300]).text == " tea\n🦊"
    assert generate_scripted(script, tokenizer_directory, prompt=[1]).text == "tea\n🦊"


def test_special_tokens_are_skipped_by_default():
    assert generate_scripted([32099, 8], FLAN, prompt=[8]).text == " the"
    assert (
        generate_scripted([32099, 8], FLAN, prompt=[8], skip_special_tokens=False).text == "<extra_id_0> the"
    )


def test_ids_past_the_tokenizer_are_never_chosen():
    lm = create_stub_model(FLAN, logits={32110: 9, 8: 0})
    lm.model = lm.model.replace(spec=dataclasses.replace(lm.model.spec, vocab_size=32128, padding=0))
    assert lm.generate([[8]], max_new_tokens=1)[0].token_ids == [8]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1, 320], "token id 320"),
        ([1, -1], "token id -1"),
        ([5] * 512, "no room"),
        ("x" * 10**6, "no room"),
        ("a\ud83e", "surrogate"),
        (None, "text, token ids or chat"),
        ([{"role": "user"}], "content"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_invalid_prompt_raises_and_names_its_index(tiny, prompt, message):
    with pytest.raises(jaxgen.JaxgenError, match=f"Prompt 1: .*{message}"):
        tiny.generate(["tea", prompt])


def test_a_data_frame_is_rejected_but_its_column_is_not(tiny):
    frame = pandas.DataFrame({"prompt": ["tea", "a cup"]})
    with pytest.raises(jaxgen.JaxgenError, match="`prompts` must be a list, got a DataFrame"):
        tiny.generate(frame)
    with pytest.raises(jaxgen.JaxgenError, match="`continuations` must be a list, got a DataFrame"):
        tiny.score("tea", frame)
    assert tiny.generate(frame.prompt, max_new_tokens=1) == tiny.generate(["tea", "a cup"], max_new_tokens=1)


def test_sampling_rate_can_be_a_numpy_scalar():
    builder = create_request_builder("openai/whisper-tiny")
    encoder = SpeechEncoder(
        builder.tokenizer, builder.vocabulary, 51865, 1500, features=WhisperFeatureExtractor()
    )

    def compute_features(rate):
        audio = {"array": np.sin(np.arange(800.0)), "sampling_rate": rate}
        return encoder.encode(audio, jaxgen.GenerationConfig(bos_token_id=0)).source.embeddings

    for rate in (np.int64(8000), np.float32(8000), np.array(8000)):
        np.testing.assert_array_equal(compute_features(rate), compute_features(8000))
    with pytest.raises(jaxgen.JaxgenError, match="`sampling_rate` must be a positive number, got None"):
        compute_features(None)


def test_no_prompts_give_no_completions(tiny):
    assert tiny.generate([]) == []


def test_an_empty_prompt_starts_from_bos_or_is_an_error():
    assert create_stub_model(GPT2).generate("", max_new_tokens=1)[0].prompt_token_ids == [50256]
    with pytest.raises(jaxgen.JaxgenError, match="bos_token_id"):
        create_stub_model(FLAN).generate([[]])


def test_a_row_ends_at_the_context():
    completion = generate_scripted([13] * 4, prompt=[32] * (CONTEXT - 3), max_new_tokens=50)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("side", "start", "end"), [("left", " x", " last</s>"), ("right", "<s>first", " x</s>")]
)
def test_truncation_keeps_special_tokens_and_leaves_room(side, start, end):
    lm = create_stub_model(BART, script=[])
    completion = lm.generate(
        "first" + " x" * 300 + " last", truncate=side, max_new_tokens=8, eos_token_id=[]
    )[0]
    text = lm.tokenizer.decode(completion.prompt_token_ids)
    assert text.startswith("<s>") and text.removeprefix("<s>" * (side == "left")).startswith(start)
    assert text.endswith(end)
    assert (len(completion.prompt_token_ids), len(completion.token_ids), completion.truncated) == (
        CONTEXT - 8,
        8,
        304 - 120,
    )


def test_truncation_keeps_chat_markup():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "x " * 300 + "end"}]
    text = get_prompt_text(create_stub_model(SMOL), chat, truncate="left")
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert text.endswith(" x end<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("prompt", ["tea", "<s>tea", QUESTION])
def test_bos_is_added_once(tiny, prompt):
    ids = tiny.generate([prompt], max_new_tokens=1)[0].prompt_token_ids
    assert ids[0] == 1 and ids.count(1) == 1


def test_a_chat_is_encoded_as_transformers_encodes_it():
    lm = create_stub_model(SMOL)
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    expected = lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert lm.generate([QUESTION], system="Be brief.", max_new_tokens=1)[0].prompt_token_ids == expected


def test_a_final_assistant_message_is_continued():
    text = get_prompt_text(create_stub_model(SMOL), [*QUESTION, {"role": "assistant", "content": "It is"}])
    assert text.endswith("<|im_start|>assistant\nIt is")


def test_tools_and_template_variables_reach_the_template(tiny):
    assert '"name": "brew"' in get_prompt_text(tiny, QUESTION, tools=[{"name": "brew"}])
    assert get_prompt_text(tiny, QUESTION, chat_template_kwargs={"think": True}).endswith("Hmm.")


@pytest.mark.parametrize(
    "options", [{"tools": [{"name": "brew"}]}, {"chat_template_kwargs": {"think": True}}]
)
def test_a_variable_that_the_template_never_reads_is_rejected(options):
    with pytest.raises(jaxgen.JaxgenError, match="never reads"):
        create_stub_model(SMOL).generate([QUESTION], **options)


def test_the_default_limit_is_256_tokens_or_the_context_for_a_chat(tiny):
    plain, chat = tiny.generate(["tea", QUESTION], eos_token_id=[])
    assert len(plain.token_ids) == 256
    assert len(chat.prompt_token_ids + chat.token_ids) == 512
