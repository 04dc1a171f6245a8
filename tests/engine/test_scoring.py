"""Scores, log-probabilities and streaming."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgen
from tests.seeded import create_prompts
from tests.support import (
    FLAN,
    GPT2,
    ONE_DEVICE,
    count_live_tokens,
    create_request_builder,
    create_stub_model,
    record_calls,
    reference,
)
from tests.transforms.test_sampling import exact


def test_scores_are_those_of_transformers(real):
    ids, expected = reference("scores")[GPT2].values()
    lm = real(GPT2)
    for score, row in zip(
        lm.score([row_ids[:3] for row_ids in ids], [row_ids[3:] for row_ids in ids]), expected, strict=True
    ):
        np.testing.assert_allclose(score.token_logprobs, row[2:], atol=1e-3)
        assert score.logprob == pytest.approx(sum(row[2:]), abs=0.01)
    np.testing.assert_allclose(
        lm.generate(ids[:1], max_new_tokens=1, prompt_logprobs=True)[0].prompt_logprobs[1:],
        expected[0],
        atol=1e-3,
    )
    prompt, continuation, expected = reference("scores")[FLAN].values()
    np.testing.assert_allclose(real(FLAN).score(prompt, continuation)[0].token_logprobs, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("prompt", "continuation", "scored"),
    [
        ("1 2 ", "3", [513]),
        ("1 2", " 3", [513]),
        ("A\n\n", "Blue", [14573]),
        ("Hel", "lo", [15496]),
        ("", "A", [32]),
        ("A", "", []),
    ],
)
def test_the_boundary_is_tokenised_as_the_whole_text_would_be(prompt, continuation, scored):
    assert create_stub_model().score(prompt, continuation)[0].token_ids == scored


@pytest.mark.parametrize(
    "options", [{"mesh": {"data": 2, "tensor": 2}}, {"mesh": ONE_DEVICE, "cache_tokens": 384}], ids=str
)
def test_generations_logprobs_match_a_rescoring(tiny_directory, options):
    lm, prompts = jaxgen.load(tiny_directory, **options), ["a cup of ", *create_prompts([1, 70, 130])]
    completions = lm.generate(prompts, logprobs=True, top_logprobs=3, max_new_tokens=150, eos_token_id=[])
    scores = lm.score(
        [completion.prompt_token_ids for completion in completions],
        [completion.token_ids for completion in completions],
    )
    for completion, score in zip(completions, scores, strict=True):
        np.testing.assert_allclose(completion.logprobs, score.token_logprobs, atol=1e-3)
    assert [score.is_greedy for score in scores] == [False, True, True, True]  # Healing masked the first.
    assert [top[0] for top in completions[1].top_logprobs] == list(
        zip(completions[1].token_ids, completions[1].logprobs, strict=True)
    )


def test_a_beams_logprobs_add_up_to_its_score(tiny):
    for completion in tiny.generate(
        "tea", num_beams=4, num_return_sequences=4, max_new_tokens=9, logprobs=True
    ):
        assert np.mean(completion.logprobs) == pytest.approx(completion.score, abs=1e-4)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0.7}, {"top_p": 0.8, "top_k": 100}, {"min_p": 0.1}], ids=str
)
def test_the_samplers_logprobs_are_those_of_the_filtered_distribution(tokenizer_directory, filters):
    logits = np.random.default_rng(0).normal(0, 1.5, 320)
    lm = create_stub_model(tokenizer_directory, logits=dict(enumerate(logits)))
    (completion,) = lm.generate(
        [[3]], max_new_tokens=30, logprobs=True, sampler_logprobs=True, seed=0, **filters
    )
    np.testing.assert_allclose(
        completion.sampler_logprobs, np.log(exact(logits, **filters)[completion.token_ids]), atol=1e-4
    )
    np.testing.assert_allclose(completion.logprobs, np.log(exact(logits)[completion.token_ids]), atol=1e-4)


@pytest.mark.parametrize("length", [30, 300])
def test_a_shared_context_is_computed_once(tiny, length):
    context, *continuations = create_prompts([length, 3, 3, 3, 3])
    with record_calls("run_forward") as calls:
        together = tiny.score([context] * 4, continuations)
    assert count_live_tokens(calls) == length - 1 + 4 * 3
    alone = [tiny.score([context], [continuation])[0].logprob for continuation in continuations]
    assert [score.logprob for score in together] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_differentiable_form_matches_the_score_and_finite_differences(checkpoint, family):
    lm, tokens = (
        jaxgen.load(checkpoint(family), mesh={"data": 2, "tensor": 2}),
        np.array(create_prompts([40] * 3)),
    )
    name = "blocks.0.attention.qkv.weight"

    @jax.jit
    @jax.value_and_grad
    def sum_logprobs(scale, weights):
        return lm.token_logprobs(weights | {name: weights[name] * scale}, tokens, np.array([40, 7, 1])).sum()

    value, slope = sum_logprobs(1.0, lm.weights)
    assert float(value) == pytest.approx(
        sum(s.logprob for s in lm.score(tokens[:2, :1], [tokens[0, 1:], tokens[1, 1:7]])), abs=1e-2
    )
    assert float(slope) == pytest.approx(
        float(sum_logprobs(1.001, lm.weights)[0] - sum_logprobs(0.999, lm.weights)[0]) / 0.002, rel=0.03
    )


def test_an_option_that_cannot_change_a_score_is_rejected(tiny):
    with pytest.raises(jaxgen.JaxgenError, match="`temperature` has no effect"):
        tiny.score("a", " cup", temperature=0.5)


@settings(max_examples=100)
@given(st.text("ab 🦊終", min_size=8, max_size=20), st.text("ab 🦊", min_size=2, max_size=4))
def test_streamed_pieces_never_contain_part_of_a_character_or_a_stop(text, stop):
    script = create_request_builder(GPT2).tokenizer(text).input_ids
    pieces = list(create_stub_model(script=script).stream("A", stop_strings=stop, max_new_tokens=len(script)))
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == text.partition(stop)[0]


def test_text_and_completions_are_yielded_incrementally():
    digits = create_stub_model(script=range(15, 25)).stream("A", max_new_tokens=10)
    assert [piece.text for piece in digits] == ["0123", "4567", "89"]
    lm = create_stub_model(logits={13: 0})
    configs = [jaxgen.GenerationConfig(max_new_tokens=limit) for limit in (90, 2, 40)]
    assert [completion.index for completion in lm.as_completed(["A"] * 3, configs)] == [1, 2, 0]
