import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgen
from tests.support import GPT2, NEO, SMOL, create_request_builder, create_stub_model

LINES = "This is a line 1\n\nThis is a line 2\n\nThis is a line 3\n\n"


@pytest.mark.parametrize(
    ("name", "prompt", "plain", "healed"),
    [
        (NEO, LINES, "\n\nThis is", "This is a line 4"),
        (GPT2, "1 2 3 4 5 6 ", "____", "7 8 9 10"),
        (SMOL, "The capital of France is ", "75° 40' N", "Paris."),
        (SMOL, "def add(a, b):\n    ", " return a + b", "return a + b"),
    ],
)
def test_trailing_whitespace_is_healed_by_default(real, name, prompt, plain, healed):
    configs = [jaxgen.GenerationConfig(max_new_tokens=10, token_healing=mode) for mode in (False, None)]
    without, default = real(name).generate([prompt, prompt], configs)
    assert without.text.startswith(plain)
    assert default.text.startswith(healed)


def test_no_penalty_applies_during_healing(real):
    completion = real(GPT2).generate("apple\nbanana\ncherry\n", repetition_penalty=1.3, max_new_tokens=4)[0]
    assert completion.text.startswith("cinnamon")


def test_tokens_that_only_regenerate_healed_bytes_are_prompt():
    lm = create_stub_model(script=[198, 198, 14573, 198])
    completion = lm.generate("A\n\n", max_new_tokens=1, stop_strings="\n")[0]
    assert (completion.prompt_token_ids, completion.token_ids, completion.text) == (
        [32, 198, 198],
        [14573],
        "Blue",
    )


def test_a_token_that_carries_new_bytes_is_new():
    completion = create_stub_model(script=[3635]).generate("A ", max_new_tokens=1, stop_strings=" T")[0]
    assert (completion.prompt_token_ids, completion.token_ids, completion.text) == ([32], [3635], "Thursday")


@pytest.mark.parametrize(
    ("prompt", "mode", "healed_bytes"),
    [
        ("on Thurs", True, b"urs"),
        ("on Thurs", "auto", b""),
        ("on ", False, b""),
        (" ", True, b""),
        ([32, 220], True, b""),
        ("A<|endoftext|>", True, b""),
    ],
)
def test_healing_removes_the_last_token_by_mode(prompt, mode, healed_bytes):
    config = jaxgen.GenerationConfig(token_healing=mode)
    removed = (
        create_request_builder(GPT2).build_requests(prompt, config, index=0, seed=0)[0].prompt.healed_bytes
    )
    assert removed.endswith(healed_bytes) and bool(removed) == bool(healed_bytes)


def test_a_templates_markup_stays_and_an_assistants_message_is_healed():
    question = [{"role": "user", "content": "Hi"}]
    config = jaxgen.GenerationConfig(token_healing=True)
    prompts = [question, [*question, {"role": "assistant", "content": "It is "}]]
    assert [
        create_request_builder(SMOL).build_requests(p, config, index=0, seed=0)[0].prompt.healed_bytes
        for p in prompts
    ] == [
        b"",
        b" ",
    ]


@settings(max_examples=100)
@given(prompt=st.text("ab \n\té終", min_size=1, max_size=12), seed=st.integers(0, 1000))
def test_prompt_and_text_lose_no_byte(prompt, seed):
    lm = create_stub_model()
    options = {
        "token_healing": True,
        "do_sample": True,
        "seed": seed,
        "max_new_tokens": 3,
        "eos_token_id": [],
    }
    for completion in lm.generate(prompt, num_return_sequences=4, skip_special_tokens=False, **options):
        assert prompt + completion.text == lm.tokenizer.decode(
            completion.prompt_token_ids + completion.token_ids
        )
        assert len(completion.token_ids) == 3


def test_a_bias_applies_to_a_healing_token_that_adds_bytes(real):
    lm, prompt = real(GPT2), "He is the President of the United "
    (states,) = lm.tokenizer.encode(" States")
    assert lm.generate(prompt, max_new_tokens=1)[0].token_ids == [states]
    assert lm.generate(prompt, max_new_tokens=1, sequence_bias=[([states], -100)])[0].token_ids != [states]


def test_a_bias_skips_a_token_that_only_regenerates_healed_bytes():
    lm = create_stub_model(logits={220: 1, 257: 0})  # " " and " a".
    assert lm.generate("x ", sequence_bias=[([220], -100)], max_new_tokens=1)[0].text == " a"
