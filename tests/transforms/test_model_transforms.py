"""Transforms that run a second model, or the same one on another prompt."""

import gc
import weakref

import jax
import numpy as np
import pytest
from flax import struct

import jaxgen
from jaxgen.engine import kv_cache
from jaxgen.engine.scheduler import Scheduler
from jaxgen.transforms import ContrastiveDecoding
from tests.seeded import create_embeddings, create_prompts, write_checkpoint
from tests.support import (
    GPT2,
    ONE_DEVICE,
    count_live_tokens,
    create_request_builder,
    create_stub_model,
    get_token_ids,
    read_records,
    record_calls,
    reference,
    write_rows,
)

RECORDED = reference("research")
PROMPTS = create_prompts(RECORDED["prompt_lengths"])
GUIDED_PROMPTS = PROMPTS * len(RECORDED["guidance"])
GUIDED_CONFIGS = [
    jaxgen.GenerationConfig(**case["options"]) for case in RECORDED["guidance"] for _ in PROMPTS
]
GUIDED_TOKENS = [tokens for case in RECORDED["guidance"] for tokens in case["tokens"]]


@pytest.fixture(scope="module")
def amateur(checkpoint):
    return jaxgen.load(checkpoint("gpt2"), mesh=ONE_DEVICE)


def generate_purely(lm, prepared, inputs=None):
    return prepared.completions(jaxgen.generate(lm.weights, inputs or prepared.inputs, jax.random.key(0)))


def test_guidance_gives_transformers_tokens_in_one_mixed_call(tiny):
    with record_calls("prefill") as prefills:
        assert get_token_ids(tiny.generate(GUIDED_PROMPTS, GUIDED_CONFIGS)) == GUIDED_TOKENS
    # Each distinct prompt runs once, and that includes the negative one.
    assert count_live_tokens(prefills) <= sum(map(len, PROMPTS)) + len(GUIDED_CONFIGS[-1].negative_prompt)


def test_guidance_gives_transformers_tokens_on_a_mesh_whose_cache_forces_preemption(checkpoint, monkeypatch):
    options = {"mesh": {"data": 1, "tensor": 4}, "cache_tokens": 384, "batch_size": 8}
    lm, preempted, preempt = jaxgen.load(checkpoint(), **options), [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    assert get_token_ids(lm.generate(GUIDED_PROMPTS * 2, GUIDED_CONFIGS * 2)) == GUIDED_TOKENS * 2
    assert preempted


def test_guidance_starts_in_the_middle_of_a_call_with_a_draft_model(checkpoint):
    lm = jaxgen.load(checkpoint(), draft_model=checkpoint(num_hidden_layers=1), mesh=ONE_DEVICE, batch_size=2)
    assert get_token_ids(lm.generate(GUIDED_PROMPTS[4:], GUIDED_CONFIGS[4:])) == GUIDED_TOKENS[4:]


def test_guidance_in_the_pure_function_gives_transformers_tokens_and_takes_another_scale(tiny):
    prepared = tiny.prepare(GUIDED_PROMPTS, GUIDED_CONFIGS)
    assert get_token_ids(generate_purely(tiny, prepared)) == GUIDED_TOKENS
    rescaled = generate_purely(tiny, prepared, prepared.inputs.with_options(guidance_scale=3.0))
    assert get_token_ids(rescaled)[:8] == GUIDED_TOKENS[:4] * 2
    with pytest.raises(jaxgen.JaxgenError, match="Call `prepare` with the new prompts"):
        prepared.inputs.with_prompts(np.ones((12, 2), int), 2)


@pytest.mark.parametrize("case", RECORDED["contrastive"], ids=["greedy", "beams"])
def test_contrastive_decoding_gives_the_reference_tokens(tiny, amateur, case):
    completions = tiny.generate(PROMPTS, transforms=[ContrastiveDecoding(model=amateur)], **case["options"])
    assert get_token_ids(completions) == case["tokens"]


def test_contrastive_beam_search_in_the_pure_function_gives_the_reference_tokens(tiny, amateur):
    case = RECORDED["contrastive"][1]
    prepared = tiny.prepare(PROMPTS, transforms=[ContrastiveDecoding(model=amateur)], **case["options"])
    assert get_token_ids(generate_purely(tiny, prepared)) == case["tokens"]


def test_a_call_on_the_second_model_may_preempt_an_open_stream(tiny, checkpoint):
    amateur, case = jaxgen.load(checkpoint("gpt2"), mesh=ONE_DEVICE), RECORDED["contrastive"][0]
    completions = []
    for piece in tiny.stream(PROMPTS, transforms=[ContrastiveDecoding(model=amateur)], **case["options"]):
        completions += filter(None, [piece.completion])
        for scheduler in amateur._kv_cache._schedulers:
            scheduler.preempt_all()
    assert get_token_ids(sorted(completions, key=lambda completion: completion.index)) == case["tokens"]
    released = weakref.ref(amateur)
    del amateur
    gc.collect()
    assert released() is None  # No compiled program keeps its weights.


class AddLogprobs(jaxgen.ModelTransform):
    """Adds the log-probabilities after `prompt`, with a weight."""

    weight: float
    prompt: tuple = struct.field(pytree_node=False)

    def get_prompt(self, request):
        return self.prompt

    def combine_logits(self, state, logits, other_logits, history):
        return logits + self.weight * jax.nn.log_softmax(other_logits)


@pytest.mark.parametrize("beams", [1, 3])
def test_windows_and_recurrent_states_match_a_forward_pass_without_cache(
    tmp_path_factory, tokenizer_directory, beams
):
    recorded = reference("recurrent_families")["qwen3_5_text"], reference("families")["gemma3_text"]
    own, second = (
        jaxgen.load(
            write_checkpoint(tmp_path_factory.mktemp("model"), family["config"], family["shapes"]),
            tokenizer=tokenizer_directory,
            mesh=ONE_DEVICE,
            batch_size=8,
        )
        for family in recorded
    )
    prompt, longer, shorter = create_prompts([40, 75, 9])
    transforms = [AddLogprobs(0.5, tuple(shorter), model=second), AddLogprobs(2.0, tuple(longer))]
    # With two tokens to choose from, draft tokens are both accepted and rejected.
    options = {"suppress_tokens": [*range(3), *range(5, 320)], "max_new_tokens": 36, "transforms": transforms}
    options |= (
        {"num_beams": beams, "length_penalty": 0}
        if beams > 1
        else {"temperature": 9.0, "seed": 0, "sampler_logprobs": True}
    )
    (completion,) = own.generate([prompt], **options)

    def compute_logprobs(lm, context):
        """Returns [position, 2]: each new token's log-probability, and then that of the other token."""
        ids = completion.token_ids
        rows = [
            context + ids,
            *(context + ids[:index] + [7 - ids[index]] + ids[index + 1 :] for index in range(36)),
        ]
        logprobs = jax.jit(lm.token_logprobs)(lm.weights, np.array(rows), np.full(len(rows), len(rows[0])))
        logprobs = np.asarray(logprobs)[:, len(context) :]
        return np.stack([logprobs[0], logprobs[1:].diagonal()], axis=1)

    total = (
        compute_logprobs(own, prompt)
        + 0.5 * compute_logprobs(second, shorter)
        + 2 * compute_logprobs(own, longer)
    )
    if beams > 1:
        assert completion.score == pytest.approx(total[:, 0].sum(), rel=1e-4)
    else:
        np.testing.assert_allclose(
            completion.sampler_logprobs, jax.nn.log_softmax(total / 9)[:, 0], atol=1e-3
        )


def test_healing_can_choose_a_token_that_contrastive_decoding_finds_implausible():
    expert, amateur = (create_stub_model(logits={13: 9.0, 257: score, 275: 1.0}) for score in (2.0, 8.0))
    (completion,) = expert.generate("x ", transforms=[ContrastiveDecoding(model=amateur)], max_new_tokens=1)
    assert completion.text == "a"


def test_contrastive_decoding_can_choose_a_token_that_the_amateur_lacks():
    expert, amateur = create_stub_model(logits={13: 1.0, 257: 2.0}), create_stub_model(logits={13: 0.0})
    (completion,) = expert.generate("x ", transforms=[ContrastiveDecoding(model=amateur)], max_new_tokens=2)
    assert completion.text == "a a"


@pytest.mark.parametrize(
    ("prompt", "negative_prompt", "expected"),
    [
        ("a b", None, " b"),
        ("a", "", "<|endoftext|>"),
        ("a", "no ", "no "),
        ("a ", "no ", "no"),
        ("a", [64], "a"),
    ],
)
def test_negative_prompt_is_healed_only_with_its_row(prompt, negative_prompt, expected):
    builder = create_request_builder(GPT2)
    config = jaxgen.GenerationConfig(guidance_scale=2, negative_prompt=negative_prompt, bos_token_id=50256)
    (auxiliary,) = builder.build_requests(prompt, config, index=0, seed=0)[0].auxiliary_prompts.values()
    assert builder.tokenizer.decode(auxiliary.token_ids) == expected


def test_negative_prompt_of_a_chat_is_plain_text_or_messages(tiny):
    chat, requests = [{"role": "user", "content": "tea"}], []
    for negative_prompt in ("a cup", [{"role": "user", "content": "a cup"}]):
        config = jaxgen.GenerationConfig(
            guidance_scale=2, negative_prompt=negative_prompt, system="Be brief."
        )
        requests += tiny.builder.build_requests(chat, config, index=0, seed=0)
    plain, templated = (
        tiny.tokenizer.decode(*(prompt.token_ids for prompt in request.auxiliary_prompts.values()))
        for request in requests
    )
    assert "[user]" not in plain and "Be brief." in templated and templated.endswith("[assistant]\n")


def test_row_ends_where_its_longest_sequence_fills_the_context():
    options = {"guidance_scale": 2, "negative_prompt": [5] * 120, "max_new_tokens": 50}
    (completion,) = create_stub_model(logits={7: 0.0}).generate([[5]], **options)
    assert (completion.finish_reason, len(completion.token_ids)) == ("length", 128 - 120)


def test_caches_of_two_models_divide_the_free_memory(tiny, amateur, monkeypatch):
    caches = [tiny._kv_cache, amateur._kv_cache]
    free_bytes = sum(cache.plan.working_bytes for cache in caches) + 10**6
    monkeypatch.setattr(kv_cache, "get_free_memory", lambda mesh: free_bytes)
    limits = kv_cache.divide_free_memory(caches)
    pages = [
        (limit - cache.plan.working_bytes) / cache.plan.page_bytes
        for limit, cache in zip(limits, caches, strict=True)
    ]
    assert sum(limits) == pytest.approx(free_bytes) and pages[0] == pytest.approx(pages[1])


def test_invalid_models_and_prompts_are_refused_by_name(tiny, amateur, checkpoint):
    sharded = jaxgen.load(checkpoint(), mesh={"data": 2})
    for options, message in [
        ({"transforms": [ContrastiveDecoding(amateur)]}, "needs a second `model`"),
        ({"transforms": [ContrastiveDecoding(model=amateur, alpha=2)]}, "`alpha` from 0 to 1"),
        ({"transforms": [ContrastiveDecoding(model="gpt2")]}, "must come from `jaxgen.load`"),
        ({"transforms": [ContrastiveDecoding(model=create_stub_model())]}, "another vocabulary"),
        ({"transforms": [ContrastiveDecoding(model=sharded)]}, "has the mesh"),
        (
            {"guidance_scale": 2, "negative_prompt": [5] * 9000},
            "Prompt 0: The prompt of Guidance.*9,000 tokens",
        ),
    ]:
        with pytest.raises(jaxgen.JaxgenError, match=message):
            tiny.generate("tea", **options)
    with pytest.raises(jaxgen.JaxgenError, match="it has embeddings"):
        tiny.generate([create_embeddings(3)], guidance_scale=2)
    with pytest.raises(jaxgen.JaxgenError, match="decoder-only"):
        jaxgen.load(checkpoint("t5_v1_1"), mesh=ONE_DEVICE).generate("tea", guidance_scale=2)


def test_job_runs_a_second_model_and_resumes_only_with_the_same_one(tiny, amateur, checkpoint, tmp_path):
    case = RECORDED["contrastive"][0]
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    config = {
        "input": rows,
        "output": tmp_path / "out.jsonl",
        "token_ids": True,
        "chat": False,
        "generation": case["options"],
    }
    for model in (amateur, jaxgen.load(checkpoint("gpt2"), mesh=ONE_DEVICE)):
        jaxgen.run(config, lm=tiny, transforms=[ContrastiveDecoding(model=model)])
    assert [record["token_ids"] for record in read_records(config["output"])] == case["tokens"]
    with pytest.raises(jaxgen.JaxgenError, match="transform_fields"):
        jaxgen.run(config, lm=tiny, transforms=[ContrastiveDecoding(model=tiny)])
