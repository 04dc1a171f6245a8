"""The options that checkpoints use, and beam search, against transformers on tiny checkpoints."""

import functools

import numpy as np
import pytest

import jaxgen
from jaxgen.cache.paged import NO_PAGE
from jaxgen.kernels.paged_attention import XlaPagedAttention
from tests.seeded import create_embeddings, create_prompts
from tests.support import (
    ONE_DEVICE,
    create_stub_model,
    get_token_ids,
    record_calls,
    record_logits,
    reference,
    use_xla_matmul_with,
)

SEARCH = {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 80, "min_new_tokens": 70}


@pytest.fixture(scope="module")
def load(checkpoint):
    return functools.cache(
        lambda family: jaxgen.load(checkpoint(family), mesh=ONE_DEVICE, batch_size=8, speculation=False)
    )


@pytest.mark.parametrize("family", reference("options"))
def test_each_option_gives_transformers_tokens_and_scores_in_one_mixed_call(load, family):
    cases, prompts = (
        reference("options")[family]["cases"],
        create_prompts(reference("options")[family]["prompt_lengths"]),
    )
    configs = [jaxgen.GenerationConfig(**case["options"]) for case in cases for _ in prompts]
    completions = load(family).generate(prompts * len(cases), configs)
    for number, case in enumerate(cases):
        ours = [completion for completion in completions if completion.index // len(prompts) == number]
        assert get_token_ids(ours) == case["tokens"], case["options"]
        if case["scores"]:
            np.testing.assert_allclose([completion.score for completion in ours], case["scores"], rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"mesh": {"data": 2, "tensor": 2}}),
        ("llama", {"mesh": ONE_DEVICE, "cache_tokens": 1200}),
        ("t5_v1_1", {"mesh": {"data": 2, "tensor": 2}, "batch_size": 8, "cache_tokens": 800}),
    ],
    ids=str,
)
def test_a_search_does_not_depend_on_the_mesh_or_on_waiting_for_pages(load, checkpoint, family, options):
    prompts = create_prompts([3, 65, 20, 90, 9])
    expected = get_token_ids(load(family).generate(prompts, **SEARCH))
    assert get_token_ids(jaxgen.load(checkpoint(family), **options).generate(prompts, **SEARCH)) == expected


def test_a_searchs_beams_share_their_prompts_pages(tiny):
    with record_calls("decode_chunk") as chunks:
        tiny.generate(create_prompts([200] * 2), num_beams=4, min_new_tokens=20, max_new_tokens=20)
    table, page_size = chunks[-1].table, tiny.plan.page_size
    # Apart, the eight beams would store 220 tokens each.
    assert len(np.unique(table[table != NO_PAGE])) * page_size <= 2 * (200 + 4 * page_size)


@pytest.mark.parametrize("length", [1, 64, 65, 190])
def test_a_search_that_fills_the_cache_ends_there_with_the_same_tokens(load, checkpoint, length):
    prompts, options = create_prompts([length]), {"num_beams": 4, "eos_token_id": []}
    small_cache = jaxgen.load(checkpoint("llama"), mesh=ONE_DEVICE, cache_tokens=384)
    (completion,) = small_cache.generate(prompts, max_new_tokens=500, **options)
    assert completion.finish_reason == "length"
    # The prompt's full pages are shared. The rest is stored for each beam, and a page more would not fit.
    page_size = small_cache.plan.page_size
    shared = (length - 1) // page_size * page_size
    assert 384 - 4 * page_size < shared + 4 * (length + len(completion.token_ids) - shared) <= 384
    unconstrained = load("llama").generate(prompts, max_new_tokens=len(completion.token_ids), **options)
    assert get_token_ids(unconstrained) == [completion.token_ids]


@pytest.mark.parametrize("family", ["llama", "t5_v1_1"])
def test_searches_in_the_layout_of_accelerators_give_transformers_tokens(checkpoint, monkeypatch, family):
    use_xla_matmul_with(monkeypatch, XlaPagedAttention())
    lm = jaxgen.load(checkpoint(family), mesh=ONE_DEVICE, cache_tokens=2048)
    recorded = reference("options")[family]
    case = next(case for case in recorded["cases"] if case["options"].get("num_beams") == 4)
    completions = lm.generate(create_prompts(recorded["prompt_lengths"]), **case["options"])
    assert get_token_ids(completions) == case["tokens"]


def test_an_encoder_decoder_row_that_waits_for_pages_resumes(load, checkpoint):
    prompts, options = create_prompts([5, 9, 7]), {"max_new_tokens": 200, "min_new_tokens": 200}
    small_cache = jaxgen.load(checkpoint("t5_v1_1"), mesh=ONE_DEVICE, cache_tokens=320)
    assert small_cache.generate(prompts, **options) == load("t5_v1_1").generate(prompts, **options)


def test_each_beam_heals_and_stops_alone():
    lm = create_stub_model(logits={257: 0.0, 275: -0.5, 13: -1.0, 220: -9.0})  # " a", " b", "." and " ".
    options = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0, "max_new_tokens": 9}
    completions = lm.generate("x ", stop_strings=["b", "."], include_stop_string=True, **options)
    assert [(completion.text, completion.stop) for completion in completions] == [
        ("b", "b"),
        ("a b", "b"),
        ("a.", "."),
        ("a a b", "b"),
    ]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_search_with_no_finite_logits_ends_as_an_error(bad):
    completion = create_stub_model(logits={5: bad, 6: 0}).generate("A", num_beams=4)[0]
    assert (completion.finish_reason, completion.token_ids) == ("error", [])


def test_a_ban_applies_to_new_bytes_but_not_to_healed_bytes():
    lm = create_stub_model(logits={257: 2, 220: 1, 13: 0})
    completion = lm.generate("x ", bad_words_ids=[[257], [220]], max_new_tokens=1)[0]
    assert (completion.prompt_token_ids[-1], completion.token_ids) == (220, [13])


def test_sampling_drops_inherited_beams_and_is_refused_with_ones_own(checkpoint):
    lm = jaxgen.load(checkpoint(generation_config={"num_beams": 4}), mesh=ONE_DEVICE)
    assert lm.generate("tea", temperature=0.5, max_new_tokens=1)[0].score is None
    with pytest.raises(jaxgen.JaxgenError, match="sampling within beam search"):
        lm.generate("tea", temperature=0.5, num_beams=2)


def test_embeddings_alone_after_and_between_ids_give_transformers_tokens(tiny):
    vectors = create_embeddings(70)
    completions = tiny.generate(
        [vectors, [5, 6, vectors[:3]], [[5], vectors[:66], [8, 9]]], max_new_tokens=16
    )
    assert get_token_ids(completions) == reference("options")["llama"]["after_embeddings"]


def test_prompts_that_differ_only_in_embeddings_share_nothing(tiny):
    prompts = [[create_embeddings(70) * sign, 5] for sign in (1, -1)]
    alone = [tiny.generate([prompt], max_new_tokens=8)[0].token_ids for prompt in prompts]
    assert get_token_ids(tiny.generate(prompts, max_new_tokens=8)) == alone
    assert alone[0] != alone[1]


def test_embeddings_are_never_history():
    lm, prompt = (
        create_stub_model(logits=dict.fromkeys(range(50257), 2.0)),
        [5, np.ones((3, 4), np.float32), 6, 7],
    )
    logits = record_logits(lm, [prompt], repetition_penalty=2.0, prompt_ignore_length=2, max_new_tokens=1)[0][
        0
    ]
    assert np.flatnonzero(logits[:50257] != 2).tolist() == [7]


def test_embeddings_of_another_width_are_refused(tiny):
    with pytest.raises(jaxgen.JaxgenError, match=r"\[positions, 48\]"):
        tiny.generate([np.zeros((3, 5))])
