"""Saves weights with Orbax, and restores them straight onto a model's devices.

python examples/orbax_weights.py DIRECTORY
"""

import sys
from pathlib import Path

import jax
import orbax.checkpoint as ocp

import jaxgen


def save(lm, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(directory).resolve(), lm.weights)


def restore(lm, directory):
    """The mesh may differ from the one that saved them."""
    target = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), lm.weights)
    with ocp.StandardCheckpointer() as checkpointer:
        lm.weights = checkpointer.restore(Path(directory).resolve(), target)


if __name__ == "__main__":
    lm = jaxgen.load("distilbert/distilgpt2")
    save(lm, sys.argv[1])
    restore(lm, sys.argv[1])
    print(lm.generate("Restored, the model says", max_new_tokens=12)[0].text)
