"""Meshes whose replicas have more devices than the model has key-value heads or experts."""

import json
import re
import subprocess
import sys

import jax
import numpy as np

import jaxgen
from tests.seeded import create_prompts
from tests.support import ONE_DEVICE, get_token_ids, record_calls, reference

FOUR_DEVICES = {"tensor": 4}
RUN_ON_EIGHT_DEVICES = """
import json, sys, jax, jaxgen
jax.config.update("jax_num_cpu_devices", 8)
for directory, prompts in json.load(sys.stdin):
    lm = jaxgen.load(directory, mesh={"tensor": 8}, speculation=False)
    weights = [weight for name, weight in lm.weights.items() if name.startswith("blocks")]
    share = sum(w.addressable_shards[0].data.size for w in weights) / sum(w.size for w in weights)
    completions = lm.generate(prompts, max_new_tokens=32)
    print(json.dumps([share, [completion.token_ids for completion in completions]]))
"""


def test_eight_devices_split_two_heads_weights_and_give_transformers_tokens(checkpoint):
    families = {name: reference("families")[name] for name in ("llama", "qwen3_moe")}
    assert {recorded["config"]["num_key_value_heads"] for recorded in families.values()} == {2}
    jobs = [(str(checkpoint(name)), create_prompts(one["prompt_lengths"])) for name, one in families.items()]
    output = subprocess.check_output(
        [sys.executable, "-c", RUN_ON_EIGHT_DEVICES], input=json.dumps(jobs), text=True
    )
    for line, recorded in zip(output.splitlines(), families.values(), strict=True):
        share, tokens = json.loads(line)
        assert tokens == recorded["tokens"]
        assert share <= 0.15


def test_attention_groups_copy_no_weight_and_no_page(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=FOUR_DEVICES, speculation=False)
    with record_calls("decode_chunk") as calls:
        lm.generate(create_prompts([5, 9]), max_new_tokens=2)
    pool = calls[0].arguments[0].cache.layers[0][0]
    assert 4 * np.prod(pool.sharding.shard_shape(pool.shape)) == pool.size

    text = calls[0].trace().lower().compile().as_text()
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:all-gather|all-reduce|all-to-all|collective-permute)", text)
    assert shapes
    assert len(re.findall(r" all-(?:gather|reduce)\(.*jit\(__call__\)", text)) == 2 * 4  # In the two blocks.
    for shape in shapes:  # Activations have at most 8 rows. Every weight and pool is larger in two axes.
        assert sorted([1, *map(int, shape.split(","))])[-2] <= 8, shape


def test_attention_groups_keep_beams_scores_and_the_pure_function(tiny, tiny_directory):
    lm, prompts = jaxgen.load(tiny_directory, mesh=FOUR_DEVICES), create_prompts([40, 7, 70])
    options = {"max_new_tokens": 6, "num_beams": 2}
    expected = get_token_ids(tiny.generate(prompts, **options))
    assert get_token_ids(lm.generate(prompts, **options)) == expected
    batch = lm.prepare(prompts, **options)
    assert (
        get_token_ids(batch.completions(jaxgen.generate(lm.weights, batch.inputs, jax.random.key(0))))
        == expected
    )
    actual, exact = ([score.logprob for score in model.score(prompts, expected)] for model in (lm, tiny))
    np.testing.assert_allclose(actual, exact, atol=1e-3)


def test_a_draft_model_with_fewer_heads_shares_the_targets_mesh(checkpoint):
    target, draft = checkpoint("gpt2"), checkpoint("llama")
    prompts = create_prompts([12, 30])
    actual, expected = (
        get_token_ids(jaxgen.load(target, **options).generate(prompts, max_new_tokens=6))
        for options in ({"mesh": FOUR_DEVICES, "draft_model": draft}, {"mesh": ONE_DEVICE})
    )
    assert actual == expected
