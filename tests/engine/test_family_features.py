"""Every feature works on every family, or is refused by name.

A feature meets a family only through the kinds of cache that its layers declare. So it is compiled and run
for one family of each kind. Every family is saved, and traced through the pure function with beams.
"""

import functools
import itertools
import typing

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxgen
from jaxgen.cache.kinds import LayerCache
from jaxgen.engine.scheduler import Scheduler
from jaxgen.planning import buckets
from tests.seeded import create_prompts, write_checkpoint
from tests.support import ONE_DEVICE, count_live_tokens, record_calls, reference

RECORDED = reference("families") | reference("recurrent_families")
# With two tokens to choose from, rows repeat themselves, so n-gram drafts are both accepted and rejected.
OPTIONS = {"suppress_tokens": list(range(5, 320)) + list(range(3)), "logprobs": True, "max_new_tokens": 40}
SAMPLING = OPTIONS | {"temperature": 2.0, "seed": 0}
BEAMS = {
    "num_beams": 3,
    "num_return_sequences": 3,
    "logprobs": True,
    "max_new_tokens": 40,
    "eos_token_id": [],
}
(SHARED, *TAILS), MAX_LENGTH = create_prompts([130, 1, 2, 40]), 256
PROMPTS = [SHARED + TAILS[0], SHARED + TAILS[2], SHARED[:64] + TAILS[1], TAILS[0]]
ORACLE_ROWS = 8


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {
        family: write_checkpoint(tmp_path_factory.mktemp(family), recorded["config"], recorded["shapes"])
        for family, recorded in RECORDED.items()
    }


@pytest.fixture(scope="module")
def load_family(directories, tokenizer_directory):
    @functools.cache
    def load(family, is_sharded=False):
        mesh = {"data": 2, "tensor": 2} if is_sharded else ONE_DEVICE
        return jaxgen.load(directories[family], tokenizer=tokenizer_directory, mesh=mesh, batch_size=8)

    return load


@functools.cache
def get_oracle(lm):
    return jax.jit(lm.token_logprobs)


def compute_logprobs(lm, pairs):
    """Returns the log-probabilities of each prompt's continuation, from a forward pass with no cache."""
    tokens = np.zeros((ORACLE_ROWS, MAX_LENGTH), np.int32)
    lengths = np.zeros(ORACLE_ROWS, np.int32)
    for row, (prompt, continuation) in enumerate(pairs):
        lengths[row] = len(prompt + continuation)
        tokens[row, : lengths[row]] = prompt + continuation
    logprobs = np.asarray(get_oracle(lm)(lm.weights, tokens, lengths))
    return np.concatenate(
        [logprobs[row, len(prompt) : lengths[row]] for row, (prompt, _) in enumerate(pairs)]
    )


def check_completions(lm, completions):
    assert {len(completion.token_ids) for completion in completions} == {40}
    expected = compute_logprobs(
        lm, [(completion.prompt_token_ids, completion.token_ids) for completion in completions]
    )
    np.testing.assert_allclose(
        np.concatenate([completion.logprobs for completion in completions]), expected, atol=5e-4
    )


def check_prefix_caching(load, family):
    with record_calls("prefill") as prefills:
        check_completions(load(family), load(family).generate(PROMPTS, **SAMPLING))
    assert count_live_tokens(prefills) <= 130 + (2 + 39) + 1


def check_samples(load, family):
    with record_calls("prefill") as prefills:
        completions = load(family).generate([SHARED], num_return_sequences=4, **SAMPLING)
    check_completions(load(family), completions)
    assert count_live_tokens(prefills) == 129
    assert len({tuple(completion.token_ids) for completion in completions}) > 1


def check_preemption(load, family):
    schedule = Scheduler.schedule
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "schedule", lambda self: (self.preempt_all(), schedule(self)))
        completions = load(family).generate(PROMPTS, **SAMPLING)
    check_completions(load(family), completions)


def check_speculation(load, family):
    with record_calls("decode_chunk") as chunks:
        streams = [list(load(family).stream([SHARED[:50]], **SAMPLING | {"seed": seed})) for seed in range(4)]
    check_completions(load(family), [pieces[-1].completion for pieces in streams])
    # A stream's chunk ends after four tokens, unless its last step accepted a draft token.
    assert len(chunks) < len(streams) * 40 // 4


def check_beams(load, family):
    check_completions(load(family), load(family).generate(PROMPTS[:2], **BEAMS))


def check_scoring(load, family):
    lm, recorded = load(family), RECORDED[family]
    pairs = list(zip(create_prompts(recorded["prompt_lengths"]), recorded["tokens"], strict=True))
    scores = lm.score(*zip(*pairs, strict=True))
    assert all(score.is_greedy for score in scores)
    actual = np.concatenate([score.token_logprobs for score in scores])
    np.testing.assert_allclose(actual, compute_logprobs(lm, pairs), atol=5e-4)


def check_pure_function(load, family):
    lm = load(family)
    prepared = lm.prepare([SHARED, SHARED[:60]], **BEAMS)
    generated = jaxgen.generate(lm.weights, prepared.inputs, jax.random.key(0))
    check_completions(lm, prepared.completions(generated))


def check_sharding(load, family):
    check_completions(load(family), load(family, True).generate(PROMPTS, num_return_sequences=2, **SAMPLING))


CHECKS = [
    check_prefix_caching,
    check_samples,
    check_preemption,
    check_speculation,
    check_beams,
    check_scoring,
    check_pure_function,
]
FAMILIES = ["gemma4", "qwen3_5_text", "deepseek_v3"]


# tests/models/test_families.py shards every family that has no recurrent state.
@pytest.mark.parametrize(
    ("family", "check"), [*itertools.product(FAMILIES, CHECKS), ("qwen3_5_text", check_sharding)]
)
def test_feature_gives_the_logprobs_of_a_forward_pass_without_cache(load_family, family, check):
    check(load_family, family)


def test_every_kind_of_cache_has_a_family_that_runs_every_feature(load_family):
    kinds = {type(kind) for family in FAMILIES for kind in load_family(family).model.spec.layer_caches}
    assert kinds == set(typing.get_args(LayerCache.__value__))


@pytest.mark.parametrize("family", RECORDED)
def test_family_traces_the_pure_function_and_saves(load_family, directories, tmp_path, family):
    lm = load_family(family)
    if lm.model.spec.short_context:
        with pytest.raises(jaxgen.JaxgenError, match="rope changes"):
            lm.prepare([TAILS[0]], max_new_tokens=lm.model.spec.short_context + 8)
    prepared = lm.prepare([SHARED], **BEAMS)
    generated = jax.eval_shape(jaxgen.generate, lm.weights, prepared.inputs, jax.random.key(0))
    assert generated.length.shape == (3,)

    lm.save(tmp_path)
    np.testing.assert_equal(
        *(load_file(path / "model.safetensors") for path in (tmp_path, directories[family]))
    )


def test_search_that_outgrows_its_buffer_recomputes_its_prompt(load_family, monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BUFFER_LENGTH", 160)
    lm = load_family("qwen3_5_text")
    with record_calls("decode_chunk") as chunks:
        check_completions(lm, lm.generate([SHARED], **BEAMS))
    assert len({call.table.shape[1] for call in chunks}) == 2
