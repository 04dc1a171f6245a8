"""Self-attention and cross-attention.

Each fuses the `norm` before it into its first matmul. `Block` applies its last projection, `out`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxgen.cache.kinds import SharedPages
from jaxgen.cache.paged import Pages
from jaxgen.kernels.attend import Route, compute_attention
from jaxgen.kernels.dense_attention import DenseRoute
from jaxgen.kernels.operands import Heads, Normalisation, RelativeBias, Rotation, Scoring
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.layers import FUSED, BoundMatmul, Hidden, Linear, Norm, Weight, create_parameter

type Projected = Float[Array, "tokens kv_heads parts head_dim"]


class RelativePositions(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        self.buckets = arch.relative_buckets
        self.weight = create_parameter(arch.dtype, ("heads", arch.heads), (None, max(self.buckets) + 1))

    def __call__(self) -> RelativeBias:
        return self.weight[...][:, np.array(self.buckets)].astype(jnp.float32)


class ProjectionNorm(nnx.Module):
    """Normalises a token's queries as one vector, and its keys as another."""

    def __init__(self, arch: Architecture) -> None:
        self.query, self.key = (
            Norm(arch, arch.heads * arch.head_dim),
            Norm(arch, arch.kv_heads * arch.head_dim),
        )

    def __call__(self, projected: Projected) -> Projected:
        queries, keys, values = (projected[:, :, part].astype(jnp.float32) for part in np.s_[:-2, -2:-1, -1:])
        queries = self.query.normalisation(queries.reshape(len(queries), -1)).reshape(queries.shape)
        keys = self.key.normalisation(keys.reshape(len(keys), -1)).reshape(keys.shape)
        return jnp.concatenate([queries, keys, values], axis=2).astype(projected.dtype)


def _create_head_projection(arch: Architecture, part_count: int) -> Linear:
    """A head's parts are adjacent, so one matmul computes them all and shards by head."""
    by_head = ("heads", arch.kv_heads), (FUSED, part_count), (None, arch.head_dim)
    return Linear(("qkv_inputs", arch.embed), *by_head, bias=arch.qkv_bias, dtype=arch.dtype)


def _create_output_projection(arch: Architecture) -> Linear:
    return Linear(
        ("out_inputs", arch.heads * arch.head_dim), (None, arch.embed), bias=arch.out_bias, dtype=arch.dtype
    )


class Attention(nnx.Module):
    def __init__(self, arch: Architecture, layer: Layer) -> None:
        self.scoring, self.is_gated = layer.scoring, arch.attention_gate
        self.shares_pages = any(isinstance(other.cache, SharedPages) for other in arch.layers)
        self.value_norm_epsilon = arch.norm_epsilon if arch.value_norm else None
        has_keys = not isinstance(layer.cache, SharedPages)
        has_values = has_keys and not layer.values_from_keys
        query_count = (1 + self.is_gated) * arch.heads // arch.kv_heads
        # A layer has one of these three, named for the parts that it projects.
        self.qkv = _create_head_projection(arch, query_count + 2) if has_values else None
        self.qk = _create_head_projection(arch, query_count + 1) if has_keys and not has_values else None
        self.q = None if has_keys else _create_head_projection(arch, query_count)
        self.query_norm = Norm(arch, arch.head_dim) if arch.head_norm else None
        self.key_norm = Norm(arch, arch.head_dim) if arch.head_norm and has_keys else None
        self.projection_norm = ProjectionNorm(arch) if arch.projection_norm else None
        self.sinks = Weight(arch.dtype, ("heads", arch.heads)) if arch.attention_sinks else None
        self.out = _create_output_projection(arch)

    def __call__(
        self,
        x: Hidden,
        norm: Normalisation | None,
        matmul: BoundMatmul,
        pages: Pages,
        route: Route,
        rotation: Rotation | None,
        relative_bias: RelativeBias,
    ) -> tuple[Float[Array, "tokens heads*head_dim"], Pages]:
        linear = self.qkv or self.qk or self.q
        assert linear
        projected = matmul(x, linear.projection, norm=norm)
        if self.is_gated:
            gate = jax.nn.sigmoid(projected[:, :, 1:-2:2].astype(jnp.float32))
            projected = jnp.concatenate([projected[:, :, :-2:2], projected[:, :, -2:]], axis=2)
        heads = self._create_heads(projected, rotation)
        if self.shares_pages and isinstance(route, DenseRoute):
            heads, pages = _share_dense_keys(heads, pages)
        attended, pages = compute_attention(heads, pages, route, self.scoring, relative_bias)
        return (attended * gate if self.is_gated else attended).reshape(len(x), -1), pages

    def _create_heads(self, projected: Projected, rotation: Rotation | None) -> Heads:
        if self.qk:
            projected = jnp.concatenate([projected, projected[:, :, -1:]], axis=2)
        if self.projection_norm:
            projected = self.projection_norm(projected)
        if self.value_norm_epsilon is not None and not self.q:
            value_norm = Normalisation(jnp.ones(()), None, self.value_norm_epsilon)
            projected = jnp.concatenate([projected[:, :, :-1], value_norm(projected[:, :, -1:])], axis=2)
        norms = None
        if self.query_norm:
            norms = self.query_norm.normalisation, (self.key_norm or self.query_norm).normalisation
        sinks = self.sinks().reshape(projected.shape[1], -1) if self.sinks else None
        return Heads(projected, rotation, norms, sinks=sinks, has_keys=not self.q)


def _share_dense_keys(heads: Heads, pages: tuple[Any, ...]) -> tuple[Heads, tuple[Any, ...]]:
    """A dense route stores nothing, so a layer's `heads` reach the layers that read its keys in `pages`."""
    if heads.has_keys:
        return heads, (*pages, heads)
    source = pages[-1]
    projected = jnp.concatenate([heads.projected, source.projected[:, :, -2:]], axis=2)
    norms = heads.norms and (heads.norms[0], source.norms[1])
    return heads.replace(projected=projected, norms=norms, has_keys=True), pages


class CrossAttention(nnx.Module):
    def __init__(self, arch: Architecture, scoring: Scoring) -> None:
        self.scoring = Scoring(scoring.scale, causal=False)
        self.query, self.key_value = _create_head_projection(arch, 1), _create_head_projection(arch, 2)
        self.out = _create_output_projection(arch)

    def store_encoder_output(self, encoded: Hidden, matmul: BoundMatmul, pages: Pages, route: Route) -> Pages:
        return compute_attention(
            Heads(matmul(encoded, self.key_value.projection)), pages, route, self.scoring
        )[1]

    def __call__(
        self, x: Hidden, norm: Normalisation | None, matmul: BoundMatmul, pages: Pages, route: Route
    ) -> tuple[Float[Array, "tokens heads*head_dim"], Pages]:
        heads = Heads(matmul(x, self.query.projection, norm=norm), has_keys=False)
        attended, pages = compute_attention(heads, pages, route, self.scoring)
        return attended.reshape(len(x), -1), pages
