import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgen
from tests.support import BART, FLAN, SMOL, create_request_builder, create_stub_model, generate_scripted

DAYS = [3635, 11, 3217]  # " Thursday, Friday"
EOS = 50256


@pytest.mark.parametrize(
    ("script", "stops", "text", "stop", "count"),
    [
        (DAYS, ["urs"], " Th", "urs", 1),
        (DAYS, ["y, F"], " Thursda", "y, F", 3),
        (DAYS, ["day", "Thu"], " ", "Thu", 1),
        (DAYS, ["Thu", "day"], " ", "Thu", 1),
        (DAYS, "a", " Thursd", "a", 1),
        (DAYS, ["ay", "rsday", "day"], " Thu", "rsday", 1),
        (DAYS, ["Z"], " Thursday, Friday", None, 3),
        ([257, 64, 397], ["aab"], " a", "aab", 3),
        ([12876, 13328, 113, 224, 517], ["終"], " ok ", "終", 4),
    ],
)
def test_a_stop_matches_at_any_alignment(script, stops, text, stop, count):
    completion = generate_scripted(script, stop_strings=stops)
    assert (completion.text, completion.stop, completion.token_ids) == (text, stop, script[:count])
    assert completion.finish_reason == ("stop" if stop else "length")


def test_prompt_bytes_never_count():
    assert generate_scripted([198, 14573], prompt=[32, 198], stop_strings="\n\n").text == "\nBlue"


def test_the_stop_can_be_kept():
    assert generate_scripted(DAYS, stop_strings="y, F", include_stop_string=True).text == " Thursday, F"


def test_min_new_tokens_defers_stops_and_eos():
    assert (
        generate_scripted([530, 13, 734, 13, 1115, 13], stop_strings=".", min_new_tokens=3).text
        == " one. two"
    )
    lm = create_stub_model(logits={EOS: 1, 13: 0})
    assert lm.generate("A", stop_strings="?", min_new_tokens=3)[0].token_ids == [13, 13, 13, EOS]


def test_a_special_token_matches_only_a_stop_that_holds_all_of_it():
    assert generate_scripted([26843, 1, 4093], SMOL, stop_strings="<|im_start|>").text == "Hi"
    assert generate_scripted([0, 20920], BART, stop_strings=">").finish_reason == "length"
    assert (
        generate_scripted([0, 20920], BART, stop_strings=">", skip_special_tokens=False).text == "<s> Hello"
    )


def test_eos_wins_a_tie():
    completion = generate_scripted([3635, EOS, 11], stop_strings="<|endoftext|>")
    assert (completion.finish_reason, completion.stop, completion.token_ids) == ("eos", None, [3635, EOS])


def test_sentencepiece_text_is_cut_at_the_stop():
    assert generate_scripted([8, 14920], FLAN, prompt=[0], stop_strings="END").text == "the"
    assert (
        generate_scripted([8, 8], FLAN, prompt=[0], stop_strings=" the").text == "the"
    )  # The dropped space matches nothing.


def test_a_vocabulary_without_a_newline_never_stops_on_a_space():
    with pytest.warns(UserWarning, match="no newline"):
        assert generate_scripted([8, 3, 8], FLAN, prompt=[0], stop_strings="\n").finish_reason == "length"


def test_each_row_has_its_own_stops():
    configs = [jaxgen.GenerationConfig(max_new_tokens=3, stop_strings=stops) for stops in (",", "F", [])]
    completions = create_stub_model(script=DAYS).generate(["A"] * 3, configs)
    assert [completion.text for completion in completions] == [
        " Thursday",
        " Thursday, ",
        " Thursday, Friday",
    ]


def test_many_long_stops_match():
    stops = [f"never {number}" for number in range(20)] + [" Thursday," * 9]
    assert generate_scripted([13] + DAYS[:2] * 12, stop_strings=stops).text == "."


def test_an_empty_stop_is_an_error():
    with pytest.raises(jaxgen.JaxgenError, match="empty"):
        jaxgen.GenerationConfig(stop_strings=["a", ""])


@settings(max_examples=300)
@given(
    parts=st.lists(st.text("ab \n終é", min_size=1, max_size=4), min_size=1, max_size=8),
    stops=st.lists(st.text("ab \n終", min_size=1, max_size=4), min_size=1, max_size=4),
)
def test_the_matcher_agrees_with_bytes_find(parts, stops):
    tokenizer = create_request_builder("openai-community/gpt2").tokenizer
    script = list(itertools.chain.from_iterable(tokenizer(parts).input_ids))
    data = "".join(parts).encode()
    found = [(data.find(stop.encode()), stop) for stop in stops if stop.encode() in data]
    start, stop = min(
        found, key=lambda hit: (hit[0] + len(hit[1].encode()), hit[0]), default=(len(data), None)
    )
    completion = generate_scripted(script, stop_strings=stops)
    assert (completion.text, completion.stop) == (data[:start].decode(), stop)
    if stop:  # A byte-level token is written with one character for each byte.
        sizes = list(map(len, tokenizer.convert_ids_to_tokens(completion.token_ids)))
        assert sum(sizes[:-1]) < start + len(stop.encode()) <= sum(sizes)
