"""A model of your own, in NNX and in Linen. It needs a `spec`, one forward, and `logits`.

python examples/own_model.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import jaxgen

HEADS, HEAD_DIM = 2, 16
EMBED = HEADS * HEAD_DIM


def create_spec(vocab_size):
    return jaxgen.ModelSpec(
        vocab_size=vocab_size,
        context_length=256,
        layers=1,
        kv_heads=HEADS,
        head_dim=HEAD_DIM,
        cache_dtype=jnp.float32,
    )


def self_attention(qkv, tokens, cache):
    """Tokens of all rows come packed along one axis. `attend` keeps each to its own row."""
    queries, keys, values = jnp.unstack(qkv.reshape(-1, 3, HEADS, HEAD_DIM), axis=1)
    route, scoring = jaxgen.route(tokens, cache), jaxgen.Scoring(scale=HEAD_DIM**-0.5)
    attended, pages = jaxgen.attend(queries[:, :, None], keys, values, cache.layers[0], route, scoring)
    return attended.reshape(-1, EMBED), cache.replace(layers=(pages,))


class InNnx(nnx.Module):
    def __init__(self, vocab_size, rngs):
        self.spec = create_spec(vocab_size)
        self.embed = nnx.Embed(vocab_size, EMBED, rngs=rngs)
        self.qkv = nnx.Linear(EMBED, 3 * EMBED, rngs=rngs)
        self.head = nnx.Linear(EMBED, vocab_size, rngs=rngs)

    def __call__(self, tokens, cache):
        x = self.embed(tokens.ids)
        attended, cache = self_attention(self.qkv(x), tokens, cache)
        return x + attended, cache

    def logits(self, hidden):
        return self.head(hidden)


class InLinen(nn.Module):
    vocab_size: int

    def setup(self):
        self.embed = nn.Embed(self.vocab_size, EMBED)
        self.qkv = nn.Dense(3 * EMBED)
        self.head = nn.Dense(self.vocab_size)

    def __call__(self, tokens, cache):
        x = self.embed(tokens.ids)
        attended, cache = self_attention(self.qkv(x), tokens, cache)
        return x + attended, cache

    def logits(self, hidden):
        return self.head(hidden)

    def every_layer(self, ids):
        return self.qkv(self.embed(ids)), self.head(self.embed(ids))


def in_linen(vocab_size):
    module = InLinen(vocab_size)
    variables = module.init(jax.random.key(0), jnp.zeros(1, int), method="every_layer")
    return jaxgen.LinenModel(module, variables, create_spec(vocab_size))


if __name__ == "__main__":
    for model in (InNnx(50257, nnx.Rngs(0)), in_linen(50257)):
        lm = jaxgen.from_model(model, tokenizer="openai-community/gpt2")
        print(repr(lm.generate("Untrained, it says", max_new_tokens=6)[0].text))
