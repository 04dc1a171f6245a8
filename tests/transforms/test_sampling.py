import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxgen
from tests.seeded import create_prompts
from tests.support import create_stub_model, get_token_ids, reference


def exact(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The filtered distribution, by sorting."""
    order = np.argsort(-logits)
    kept = np.exp((logits[order] - logits.max()) / temperature)[: top_k or None]
    kept = kept[(kept.cumsum() - kept) / kept.sum() < top_p] if top_p < 1 else kept
    kept = kept[kept >= min_p * kept[0]]
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(kept)]] = kept / kept.sum()
    return probabilities


def draws(lm, samples, **options):
    options |= {"do_sample": True, "max_new_tokens": 100, "eos_token_id": [], "seed": 0}
    return np.ravel(get_token_ids(lm.generate([[3]], num_return_sequences=samples, **options)))


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 5, 64, 65, 200, 5000]),
    top_p=st.sampled_from([0.05, 0.6, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.4]),
)
def test_frequencies_follow_the_exact_filtered_distribution(tokenizer_directory, seed, **filters):
    logits = np.random.default_rng(seed).normal(0, 1.5, 320).astype(np.float32)
    lm = create_stub_model(tokenizer_directory, logits=dict(enumerate(logits)), rows=64)
    counts = np.bincount(draws(lm, 64, **filters), minlength=320)
    expected = exact(logits.astype(float), **filters)
    assert not counts[expected == 0].any()
    low, high = stats.binom.interval(1 - 1e-7, counts.sum(), expected)
    assert ((low <= counts) & (counts <= high)).all()
    likely = expected > np.median(expected[expected > 0])
    assert stats.binomtest(counts[likely].sum(), counts.sum(), expected[likely].sum()).pvalue > 1e-5


def test_temperature_comes_before_top_p():
    assert set(draws(create_stub_model(logits={0: 0, 1: -1, 2: -3}), 2, temperature=0.25, top_p=0.9)) == {0}


@pytest.mark.parametrize(("filters", "kept"), [({"top_k": 20000}, 20000), ({"top_p": 0.5}, 19000)])
def test_filters_are_not_cut_to_a_fixed_count(filters, kept):
    drawn = draws(create_stub_model(logits={token: -token / 50000 for token in range(50257)}), 4, **filters)
    assert kept * 0.95 < drawn.max() < kept * 1.01


def test_a_sample_does_not_depend_on_its_batch(tiny):
    prompts, options = create_prompts([5, 90, 20]), {"temperature": 1.0, "top_p": 0.9, "max_new_tokens": 24}
    together = tiny.generate(prompts, seed=7, **options)
    assert tiny.generate(prompts[:1], seed=7, **options) == together[:1]
    own = [jaxgen.GenerationConfig(seed=seed, **options) for seed in (1, 2, 3)]
    assert get_token_ids(tiny.generate(prompts, own))[2:] == get_token_ids(
        tiny.generate(prompts[2:], own[2:])
    )


def test_identical_prompts_samples_and_unseeded_calls_differ(tiny):
    options = {"temperature": 1.0, "max_new_tokens": 12, "eos_token_id": [], "num_return_sequences": 2}
    first, second = tiny.generate(["tea", "tea"], **options), tiny.generate(["tea", "tea"], **options)
    assert [(completion.index, completion.sample) for completion in first] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({tuple(tokens) for tokens in get_token_ids(first + second)}) == 8


def test_greedy_and_sampled_rows_share_a_batch(tiny):
    configs = [jaxgen.GenerationConfig(max_new_tokens=12, temperature=value) for value in (0, 1)]
    assert tiny.generate(["tea", "tea"], configs)[0] == tiny.generate("tea", max_new_tokens=12)[0]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "logits", [{}, {5: 1, 4000: np.nan, 4001: 2}, {5: 1, 9: np.inf}], ids=["masked", "nan", "inf"]
)
def test_logits_that_allow_no_choice_end_the_row_as_an_error(logits, temperature):
    completion = create_stub_model(logits=logits).generate("A", temperature=temperature)[0]
    assert (completion.finish_reason, completion.token_ids) == ("error", [])


@pytest.mark.parametrize("case", reference("research")["filters"], ids=lambda case: str(case["options"]))
def test_entropy_filters_give_transformers_distribution(tokenizer_directory, case):
    logits = np.random.default_rng(0).normal(0, 1.5, 320).astype(np.float32)
    lm = create_stub_model(tokenizer_directory, logits=dict(enumerate(logits)), rows=64)
    options = {"max_new_tokens": 100, "eos_token_id": [], "seed": 0, "sampler_logprobs": True}
    completions = lm.generate([[3]], num_return_sequences=64, **options, **case["options"])
    expected, tokens = np.zeros(320), np.ravel(get_token_ids(completions))
    expected[list(map(int, case["probabilities"]))] = list(case["probabilities"].values())
    reported = np.exp([completion.sampler_logprobs for completion in completions]).ravel()
    np.testing.assert_allclose(reported, expected[tokens], rtol=1e-3)
    low, high = stats.binom.interval(1 - 1e-7, len(tokens), expected)
    counts = np.bincount(tokens, minlength=320)
    assert ((low <= counts) & (counts <= high)).all()


def test_a_sample_does_not_depend_on_another_rows_entropy_filter(tokenizer_directory):
    lm = create_stub_model(tokenizer_directory, logits={token: -token / 40 for token in range(320)})
    options = {"do_sample": True, "top_p": 0.8, "seed": 1, "max_new_tokens": 50, "eos_token_id": []}
    configs = [jaxgen.GenerationConfig(typical_p=value, **options) for value in (1, 0.3)]
    assert lm.generate([[3], [3]], configs)[0] == lm.generate([[3]], configs[:1])[0]
