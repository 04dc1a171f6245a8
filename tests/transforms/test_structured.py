"""`choices`, `regex` and `json_schema`."""

import math
import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgen
from tests.schemas import SCHEMAS, Person, describe_object, describe_string, validate_text
from tests.support import (
    FLAN,
    GPT2,
    ONE_DEVICE,
    create_stub_model,
    record_compilations,
)

SAMPLING = {"temperature": 1.0, "seed": 0}


def test_every_finished_sample_is_valid_under_its_schema(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, batch_size=8, speculation=False)
    configs = [
        jaxgen.GenerationConfig(json_schema=schema, num_return_sequences=50, temperature=2.0)
        for schema in SCHEMAS
    ]
    completions = lm.generate(
        ["a cup of "] * len(SCHEMAS), configs, seed=0, repetition_penalty=1.1, max_new_tokens=200
    )
    assert {completion.finish_reason for completion in completions} <= {"eos", "length"}
    for number, schema in enumerate(SCHEMAS):
        texts = [
            completion.text
            for completion in completions
            if completion.index == number and completion.finish_reason == "eos"
        ]
        assert len(texts) > 10
        for text in texts:
            validate_text(text, schema)


def test_a_pydantic_class_on_a_real_model(real):
    completion = real(GPT2).generate("Ann is calm. As JSON:", json_schema=Person, **SAMPLING)[0]
    assert Person.model_validate_json(completion.text)


@settings(max_examples=30)
@given(
    st.sampled_from(["a|ab|abc", r"^[a-z]{2,3}( \d+)?$", "(é|🦊)+!", "b?"]),
    st.sampled_from(["x", "x ", "x\n\n"]),
    st.integers(0, 99),
)
def test_text_matches_the_regex_also_after_healing(pattern, prompt, seed):
    for completion in create_stub_model().generate(
        prompt, regex=pattern, temperature=1.0, seed=seed, num_return_sequences=8, max_new_tokens=99
    ):
        assert completion.finish_reason == "length" or re.fullmatch(pattern, completion.text)


def test_a_choice_and_its_prefix_are_both_sampled(tiny):
    completions = tiny.generate(
        "tea", choices=["a", "a cup", "$1.5"], temperature=9.0, seed=0, num_return_sequences=48
    )
    assert {completion.text for completion in completions} == {"a", "a cup", "$1.5"}


def test_rows_with_and_without_patterns_share_a_batch_and_a_new_pattern_compiles_nothing(tiny):
    def generate(pattern):
        return tiny.generate(
            ["tea"] * 2, [jaxgen.GenerationConfig(regex=regex, max_new_tokens=9) for regex in (pattern, None)]
        )

    assert generate("[0-9]{3}")[1].text == tiny.generate("tea", max_new_tokens=9)[0].text
    with record_compilations() as compiled:
        assert re.fullmatch("x[a-f]", generate("x[a-f]")[0].text)
    assert not compiled


def test_the_limit_ends_as_length_and_without_an_eos_a_match_stops(tiny):
    assert tiny.generate("tea", regex="x{50}", max_new_tokens=3)[0].finish_reason == "length"
    completion = tiny.generate("tea", regex="x{5}", eos_token_id=[])[0]
    assert (completion.text, completion.finish_reason) == ("xxxxx", "stop")


def test_the_pure_function_beams_and_an_encoder_decoder_follow_a_pattern(tiny, real):
    batch = tiny.prepare(["a cup of ", "tea"], regex="[a-z]{4}", max_new_tokens=9, temperature=1.0)
    expected = tiny.generate(["a cup of ", "tea"], regex="[a-z]{4}", max_new_tokens=9, **SAMPLING)
    assert batch.completions(jaxgen.generate(tiny.weights, batch.inputs, jax.random.key(0))) == expected
    assert all(
        re.fullmatch("[a-z]{4}", completion.text)
        for completion in expected + tiny.generate("tea", regex="[a-z]{4}", num_beams=4)
    )
    reviews = [f"Is this review positive or negative? I {verb} it." for verb in ("loved", "hated")]
    labelled = real(FLAN).generate(reviews, choices=["negative!", "positive!"])
    assert [completion.text for completion in labelled] == ["positive!", "negative!"]


def test_a_job_whose_every_row_has_its_own_schema_compiles_no_program(tiny):
    def generate(schemas):
        configs = [jaxgen.GenerationConfig(json_schema=schema, max_new_tokens=60) for schema in schemas]
        return tiny.generate(["tea"] * len(schemas), configs)

    generate([SCHEMAS[0]] * 24)
    schemas = [describe_object(**{f"key {size}": describe_string(size % 5)}) for size in range(24)]
    schemas[7] = {"enum": [f"{number} cups" * 3 for number in range(500)]}
    with record_compilations() as compiled:
        completions = generate(schemas)
    assert not compiled
    for completion, schema in zip(completions, schemas, strict=True):
        validate_text(completion.text, schema)


def test_rows_keep_their_constraints_while_others_enter_and_leave_a_sharded_batch(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh={"data": 2}, batch_size=4, speculation=False)
    patterns = [
        f"{letter}{{{1 + index * 7 % 40}}}[0-9]" for index, letter in enumerate("abcdefghijklmnopqrst")
    ]
    configs = [jaxgen.GenerationConfig(regex=pattern, max_new_tokens=50) for pattern in patterns]
    completions = lm.generate(["tea"] * len(configs), configs)
    assert all(map(re.fullmatch, patterns, [completion.text for completion in completions]))


@pytest.mark.parametrize(
    "options", [{"choices": ["1", "10"]}, {"regex": r"\d+"}, {"json_schema": {"type": "integer"}}], ids=str
)
def test_a_match_ends_when_the_model_prefers_text_that_does_not_continue_it(real, options):
    assert real(GPT2).generate("5, 4, 3, 2, ", max_new_tokens=9, **options)[0].text == "1"


def test_ending_has_the_probability_of_every_token_that_continues_no_match():
    one, zero, comma, period, eos = 16, 15, 11, 13, 50256
    weights = {one: 1, zero: 5, comma: 2, period: 1, eos: 1}
    lm = create_stub_model(logits={token: math.log(weight) for token, weight in weights.items()})
    completions = lm.generate("x", regex="10?", num_return_sequences=8, sampler_logprobs=True, **SAMPLING)
    assert {completion.text for completion in completions} == {"1", "10"}
    assert [completion.sampler_logprobs[1] for completion in completions] == pytest.approx(
        [math.log(0.5)] * 8, abs=1e-5
    )


@pytest.mark.parametrize("ending", ["perfectly.", "perfectly. ", "perfectly.\n"])
def test_a_choice_is_spelled_in_the_tokens_that_the_tokenizer_gives_it(real, ending):
    lm, prompt = real(GPT2), f"Sentiment of: Great blender, works {ending}"
    for completion in lm.generate(
        prompt, choices=["positive", "negative"], num_return_sequences=8, **SAMPLING
    ):
        tokens = completion.prompt_token_ids + completion.token_ids[:-1]
        assert tokens == lm.tokenizer.encode(prompt + completion.text)


def test_the_greedy_choice_is_the_one_that_scoring_prefers(real):
    prompt = "Sentiment of: Great blender, works perfectly."
    assert real(GPT2).generate(prompt, choices=["positive", "negative"])[0].text == "positive"


def test_a_choice_that_the_tokenizer_reads_as_a_special_token_is_written_as_text():
    assert create_stub_model().generate("x", choices=["<|endoftext|>"])[0].text == "<|endoftext|>"


@pytest.mark.parametrize(
    "options", [{"choices": [" yes"]}, {"regex": " yes"}, {"choices": [" yes"], "num_beams": 2}], ids=str
)
def test_a_finished_match_ends_the_row_below_min_new_tokens(options):
    completion = create_stub_model().generate("x", min_new_tokens=9, **options)[0]
    assert (completion.text, completion.finish_reason) == (" yes", "eos")


def test_min_new_tokens_extends_a_match_that_can_continue():
    lm = create_stub_model(logits={16: 0, 11: 9, 50256: 9})  # "1", "," and EOS.
    assert [lm.generate("x", regex="1+", min_new_tokens=count)[0].text for count in (0, 3)] == ["1", "111"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"contains": {}}}, "`json_schema` cannot be used: the keyword `contains`"),
        ({"json_schema": {"maximum": math.inf}}, "json_schema"),
        ({"json_schema": '{"items":' * 2000 + "{}" + "}" * 2000}, "100 levels"),
        ({"regex": "a(?=b)"}, "`regex` cannot be used: .* look-around"),
        ({"regex": "a^b"}, "matches no text"),
        ({"choices": ["\ud800"]}, "`choices`"),
        ({"regex": "a", "choices": ["b"]}, "not both"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(options, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        create_stub_model().generate("tea", **options)
