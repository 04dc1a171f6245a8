"""The pure function gives the engine's tokens, inside any JAX transformation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgen
from examples.custom_transform import Sentences
from tests.seeded import create_embeddings, create_prompts
from tests.support import ONE_DEVICE, get_token_ids

PROMPTS = ["a cup of ", "the tea is in the green pot " * 9, "I"]
OPTIONS = {
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "stop_strings": ["e", "<"],
    "max_new_tokens": 20,
}
KEY = jax.random.key(3)


@pytest.fixture(scope="module")
def batch(tiny):
    return tiny.prepare(PROMPTS, **OPTIONS)


def each(batch, stacked):
    return [
        batch.completions(jax.tree.map(lambda leaf, n=n: leaf[n], stacked))
        for n in range(len(stacked.length))
    ]


def test_under_jit(tiny, batch):
    generated = jax.jit(lambda weights, key: jaxgen.generate(weights, batch.inputs, key))(tiny.weights, KEY)
    expected = tiny.generate(PROMPTS, seed=3, **OPTIONS)
    assert batch.completions(generated) == expected
    assert "stop" in {completion.finish_reason for completion in expected}
    np.testing.assert_allclose(
        generated.logprobs,
        tiny.token_logprobs(tiny.weights, generated.tokens, generated.length) * generated.is_new,
        atol=1e-4,
    )


def test_under_scan_and_under_vmap_over_keys(tiny, batch):
    keys, expected = (
        jax.vmap(jax.random.key)(jnp.arange(2)),
        [tiny.generate(PROMPTS, seed=n, **OPTIONS) for n in range(2)],
    )
    _, scanned = jax.lax.scan(
        lambda _, key: (None, jaxgen.generate(tiny.weights, batch.inputs, key)), None, keys
    )
    assert each(batch, scanned) == expected
    assert (
        each(batch, jax.vmap(jaxgen.generate, (None, None, 0))(tiny.weights, batch.inputs, keys)) == expected
    )


def test_under_vmap_over_options(tiny, batch):
    def at(temperature):
        return jaxgen.generate(tiny.weights, batch.inputs.with_options(temperature=temperature), KEY)

    expected = [tiny.generate(PROMPTS, seed=3, **OPTIONS | {"temperature": value}) for value in (0, 2)]
    assert each(batch, jax.vmap(at)(jnp.array([0.0, 2.0]))) == expected
    with pytest.raises(jaxgen.JaxgenError, match="`presence_penalty` cannot be replaced"):
        batch.inputs.with_options(presence_penalty=1.0)


def test_under_vmap_over_weights(tiny, tiny_directory, batch):
    other = jaxgen.load(tiny_directory, mesh=ONE_DEVICE)
    other.weights = jax.tree.map(lambda weight: weight * 1.3, tiny.weights)
    both = jax.tree.map(lambda *pair: jnp.stack(pair), tiny.weights, other.weights)
    expected = [lm.generate(PROMPTS, seed=3, **OPTIONS) for lm in (tiny, other)]
    assert each(batch, jax.vmap(jaxgen.generate, (0, None, None))(both, batch.inputs, KEY)) == expected
    assert expected[0] != expected[1]


def test_with_traced_prompts(tiny):
    batch = tiny.prepare([[1]] * 3, prompt_length=9, **OPTIONS)
    tokens = np.array(create_prompts([9] * 3))
    generated = jax.jit(
        lambda ids: jaxgen.generate(tiny.weights, batch.inputs.with_prompts(ids, [9, 1, 4]), KEY)
    )(tokens)
    assert batch.completions(generated) == tiny.generate(
        [tokens[0], tokens[1, :1], tokens[2, :4]], seed=3, **OPTIONS
    )


@pytest.mark.parametrize(
    ("family", "prompts", "options"),
    [
        ("llama", [*PROMPTS, [5, create_embeddings(3)]], OPTIONS | {"num_return_sequences": 2}),
        ("t5_v1_1", PROMPTS, {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 12}),
        ("llama", [*PROMPTS, [5, create_embeddings(3)]], {"num_beams": 3, "max_new_tokens": 40}),
    ],
    ids=["samples and embeddings", "an encoder and beams", "beams and embeddings"],
)
def test_sharded(checkpoint, family, prompts, options):
    lm = jaxgen.load(checkpoint(family), mesh={"data": 2, "tensor": 2})
    batch = lm.prepare(prompts, **options)
    ours, expected = (
        batch.completions(jaxgen.generate(lm.weights, batch.inputs, KEY)),
        lm.generate(prompts, seed=3, **options),
    )
    assert [dataclasses.replace(completion, score=0) for completion in ours] == [
        dataclasses.replace(completion, score=0) for completion in expected
    ]


@pytest.mark.parametrize(
    "options", [{"temperature": 1.0}, {"num_beams": 4, "num_return_sequences": 4}], ids=str
)
def test_a_users_transform_works_in_the_engine_the_pure_function_and_a_search(tiny, options):
    options = options | {
        "transforms": [Sentences(np.arange(384) % 3 == 0, 2)],
        "max_new_tokens": 40,
        "eos_token_id": [],
    }
    completions, batch = tiny.generate(PROMPTS, seed=3, **options), tiny.prepare(PROMPTS, **options)
    assert get_token_ids(
        batch.completions(jaxgen.generate(tiny.weights, batch.inputs, KEY))
    ) == get_token_ids(completions)
    for ids in get_token_ids(completions):
        assert ids[-1] % 3 == 0 and sum(token % 3 == 0 for token in ids) == 2


def test_built_in_transforms_work_alone(tiny):
    history = jaxgen.History.from_prompts(jnp.array([[0, 1, 0]]), jnp.array([2]), tiny.token_table)
    penalty = jaxgen.transforms.RepetitionPenalty()
    state = penalty.start(
        {"repetition_penalty": jnp.array([2.0]), "prompt_ignore_length": jnp.array([1])}, history
    )
    assert penalty.apply(state, jnp.ones((1, 384)), history)[0, :3].tolist() == [1, 0.5, 1]

    stops, state, history = tiny.prepare("a", stop_strings="ea").inputs.start(jaxgen.transforms.StopStrings)
    tea = jnp.array([tiny.tokenizer.convert_tokens_to_ids("▁tea")])
    assert stops.finished(stops.update(state, tea, history), history.append_token(tea)).tolist() == [True]
