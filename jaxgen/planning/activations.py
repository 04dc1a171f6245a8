"""Bounds the temporary memory of a forward pass."""

import math

import jax

from jaxgen.kernels.quantised import list_quantised_weights
from jaxgen.models.protocol import Model
from jaxgen.models.transformer import Transformer
from jaxgen.planning.mesh import Layout


def count_activations(model: Model, layout: Layout) -> int:
    """Returns a bound on the values that one device holds at once for each token of a prefill chunk."""
    spec = model.spec
    attention_width = max((layer.heads or layer.kv_heads) * layer.head_dim for layer in spec.layer_specs)
    hidden_size = spec.embed or attention_width
    mlp_values = 3 * 4 * hidden_size // layout.replica_size  # The usual width, for a user's model.
    for part in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Transformer)):
        if isinstance(part, Transformer):
            hidden_size, layers = part.arch.embed, part.arch.layers
            # Any device may be sent all of a token's experts.
            mlp_values = max(
                layer.routing.chosen * 2 * (hidden_size + layer.routing.mlp)
                if layer.routing
                else 3 * (layer.mlp or part.arch.mlp) // layout.replica_size
                for layer in layers
            )
            break  # A draft model follows its target, and is smaller.
    return 4 * hidden_size + max(mlp_values, 4 * attention_width // layout.rules.tensor)


def count_dequantised_bytes(model: Model, layout: Layout) -> int:
    """XLA does not always fuse dequantisation, and then holds one weight's shard in 16 bits."""
    weights = [*jax.tree.leaves(model), *list_quantised_weights(model)]
    return 2 * max(math.prod(weight.shape) for weight in weights) // layout.replica_size
