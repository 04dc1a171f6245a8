"""Gemma 4's per-layer embeddings (PLE): each block gates a small embedding of the token into its output."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models.architecture import Architecture
from jaxgen.models.layers import (
    BoundMatmul,
    Embedding,
    Hidden,
    Linear,
    Norm,
    get_vocab_axis,
    resolve_activation,
)


class LayerEmbeddings(nnx.Module):
    """Adds a table's entry for the token to a projection of its main embedding."""

    def __init__(self, arch: Architecture) -> None:
        assert arch.layer_embeddings
        self.width, self.placeholder_id = arch.layer_embeddings
        total_width = len(arch.layers) * self.width
        self.table = Embedding(get_vocab_axis(arch), arch, total_width)
        self.context = Linear((None, arch.embed), (None, total_width), bias=False, dtype=arch.dtype)
        self.norm = Norm(arch, self.width)

    def __call__(
        self, x: Hidden, ids: Int[Array, "tokens"], matmul: BoundMatmul
    ) -> Float[Array, "tokens layers width"]:
        shape = len(x), -1, self.width
        entries = self.table(jnp.where(ids < 0, self.placeholder_id, ids)).reshape(shape) * self.width**0.5
        projected = matmul(x, self.context.projection).reshape(shape) * x.shape[1] ** -0.5
        return (entries + self.norm.normalisation(projected)) * 0.5**0.5


class LayerEmbeddingBranch(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        assert arch.layer_embeddings
        self.activation = resolve_activation(arch)
        embed, inner = (None, arch.embed), (None, arch.layer_embeddings.width)
        self.gate = Linear(embed, inner, bias=False, dtype=arch.dtype)
        self.out = Linear(inner, embed, bias=False, dtype=arch.dtype)
        self.norm = Norm(arch)

    def __call__(self, x: Hidden, embedding: Float[Array, "tokens width"], matmul: BoundMatmul) -> Hidden:
        gate = matmul(x, self.gate.projection, activation=self.activation)
        return self.norm.normalisation(matmul(gate * embedding, self.out.projection))
