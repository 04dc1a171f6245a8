"""A rule of your own, with state: end each answer after a number of sentences.

python examples/custom_transform.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgen


class Sentences(jaxgen.Transform):
    ends_one: jax.Array  # For each token id. Fields are shared by all rows, and are not compiled in.
    sentence_count: int

    def start(self, options, history):
        return jnp.zeros_like(history.length)

    def update(self, count, token, history):
        return count + self.ends_one[token]

    def finished(self, count, history):
        return count >= self.sentence_count


def sentences(lm, sentence_count):
    return Sentences((np.asarray(lm.token_table.pieces) == ord(".")).any(axis=1), sentence_count)


if __name__ == "__main__":
    lm = jaxgen.load("distilbert/distilgpt2")
    for completion in lm.generate(["The harbour was", "She said that"], transforms=[sentences(lm, 2)]):
        print(repr(completion.text))
