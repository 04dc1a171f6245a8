"""GRPO in which rollout, reward and update are one jitted step. The model learns to write numbers.

python examples/grpo.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgen

PROMPTS = ["The answer is", "It costs about"]
GROUP, NEW_TOKENS = 8, 6


def train(lm, steps, learning_rate=3e-4):
    """Yields the mean reward of each step, and leaves the trained weights in `lm`."""
    options = {"temperature": 1.0, "num_return_sequences": GROUP, "max_new_tokens": NEW_TOKENS}
    inputs = lm.prepare(PROMPTS, **options).inputs
    has_digit = np.isin(lm.token_table.pieces, list(b"0123456789")).any(axis=1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, optimizer_state, inputs, key):
        generated = jaxgen.generate(weights, inputs, key)
        reward = (jnp.asarray(has_digit)[generated.tokens] * generated.is_new).sum(axis=1) / NEW_TOKENS
        groups = reward.reshape(-1, GROUP)
        advantage = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)

        def loss(weights):
            # With one update for each rollout this ratio is 1, so it needs no clipping.
            ratio = jnp.exp(
                lm.token_logprobs(weights, generated.tokens, generated.length) - generated.logprobs
            )
            return -jnp.mean(ratio * advantage.reshape(-1, 1), where=generated.is_new)

        updates, optimizer_state = optimizer.update(jax.grad(loss)(weights), optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state, reward.mean()

    weights = jax.tree.map(jnp.copy, lm.weights)
    optimizer_state = optimizer.init(weights)
    for key in jax.random.split(jax.random.key(0), steps):
        weights, optimizer_state, reward = step(weights, optimizer_state, inputs, key)
        yield float(reward)
    lm.weights = weights


if __name__ == "__main__":
    lm = jaxgen.load("distilbert/distilgpt2", dtype="float32")
    for number, reward in enumerate(train(lm, steps=12), 1):
        print(f"step {number:2}  reward {reward:.2f}  {'#' * round(40 * reward)}")
    print(lm.generate(PROMPTS[0], max_new_tokens=NEW_TOKENS)[0].text)
