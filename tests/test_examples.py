"""The programs in `examples/`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgen
from examples import copying, grpo, orbax_weights, own_model
from tests.seeded import create_prompts
from tests.support import GPT2, ONE_DEVICE

SHARDED = {"data": 2, "tensor": 2}


def test_orbax_restores_onto_another_mesh(tiny, tiny_directory, tmp_path):
    lm = jaxgen.load(tiny_directory, mesh=SHARDED)
    lm.weights = {name: np.zeros(weight.shape) for name, weight in lm.weights.items()}
    orbax_weights.save(tiny, tmp_path / "weights")
    orbax_weights.restore(lm, tmp_path / "weights")
    jax.tree.map(np.testing.assert_array_equal, lm.weights, tiny.weights)


@pytest.mark.parametrize(
    "create_model",
    [lambda: own_model.InNnx(320, nnx.Rngs(0)), lambda: own_model.in_linen(320)],
    ids=["nnx", "linen"],
)
def test_custom_model_matches_a_numpy_forward(tokenizer_directory, create_model):
    lm = jaxgen.from_model(create_model(), tokenizer_directory, mesh={"data": 2})
    weights = {".".join(name.split(".")[-2:]): np.asarray(weight) for name, weight in lm.weights.items()}

    def compute_next_token(ids):
        x = weights["embed.embedding"][ids]
        queries, keys, values = (x @ weights["qkv.kernel"]).reshape(len(ids), 3, 2, 16).swapaxes(0, 1)
        attended = np.einsum(
            "hk,khd->hd", jax.nn.softmax(np.einsum("hd,khd->hk", queries[-1], keys) / 4), values
        )
        return ((x[-1] + attended.ravel()) @ weights["head.kernel"]).argmax()

    for completion in lm.generate(create_prompts([2, 70]), max_new_tokens=6, eos_token_id=[]):
        assert completion.token_ids == [
            compute_next_token(completion.prompt_token_ids + completion.token_ids[:count])
            for count in range(6)
        ]


def test_grpo_raises_the_reward(checkpoint):
    rewards = list(grpo.train(jaxgen.load(checkpoint(), mesh=ONE_DEVICE), steps=30, learning_rate=3e-3))
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3


def test_prompt_ignore_length_preserves_copying_under_a_strong_penalty(real, tmp_path):
    shares = copying.copied_share(real(GPT2), [3.0], lists=4)
    assert shares[0][0] < 0.1 and shares["all"][0] > 0.6
    copying.plot([3.0], shares, tmp_path / "plot.svg")
    assert "prompt_ignore_length: all" in (tmp_path / "plot.svg").read_text()
