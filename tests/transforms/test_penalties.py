import numpy as np
import pytest

from tests.support import create_stub_model, record_logits

PROMPT = [464, 3797, 3332, 319, 262]


def penalised(logits):
    return set(np.flatnonzero(logits[:50257] != 2).tolist())


def flat_model(**options):
    return create_stub_model(logits=dict.fromkeys(range(50257), 2.0), **options)


def test_positive_logits_are_divided_and_negative_ones_multiplied_once():
    lm = create_stub_model(logits={0: 3, 1: -3, 2: 0})
    logits = record_logits(lm, [[0, 1, 2, 0, 1]], repetition_penalty=1.5, max_new_tokens=1)
    assert logits[0][0, :3].tolist() == [2, -4.5, 0]


@pytest.mark.parametrize(
    ("ignored", "expected"), [(0, set(PROMPT)), (3, {319, 262}), ("all", set()), (99, set())]
)
def test_prompt_ignore_length_counts_each_rows_real_tokens(ignored, expected):
    options = {"repetition_penalty": 2.0, "prompt_ignore_length": ignored, "max_new_tokens": 1}
    logits = record_logits(flat_model(), [PROMPT, [11] * 40], **options)
    assert penalised(logits[0][0]) == expected


@pytest.mark.parametrize("ignored", ["all", 99])
def test_a_prompt_token_is_penalised_once_it_is_generated(ignored):
    lm = flat_model(script=[3797, 13], after=5)
    logits = record_logits(
        lm, [PROMPT], repetition_penalty=2.0, prompt_ignore_length=ignored, max_new_tokens=2
    )
    assert penalised(logits[1][0]) - {13} == {3797}


def test_padding_is_not_history_where_pad_equals_eos():
    options = {"repetition_penalty": 2.0, "pad_token_id": 50256, "max_new_tokens": 1}
    assert penalised(record_logits(flat_model(), [[5], [7] * 30], **options)[0][0]) == {5}


def test_presence_and_frequency_count_generated_tokens_only():
    lm = flat_model(script=[7, 7, 8, 9], after=3)
    logits = record_logits(lm, [[5, 7, 7]], presence_penalty=0.5, frequency_penalty=0.25, max_new_tokens=4)
    assert logits[3][0, [5, 7, 8]].tolist() == [2, 2 - 0.5 - 2 * 0.25, 2 - 0.5 - 0.25]
