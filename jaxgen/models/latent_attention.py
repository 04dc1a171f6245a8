"""Multi-head latent attention (MLA; DeepSeek-AI, 2024), in its absorbed form.

The cache holds one compressed vector for each token, with its rotary key. A head's up-projections apply to
its query and its output instead of to the cache, so all heads read that vector as both key and value.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxgen.cache.paged import Pages
from jaxgen.kernels.attend import Route, compute_attention
from jaxgen.kernels.matmul import contract
from jaxgen.kernels.operands import Heads, Normalisation, RelativeBias, Rotation
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.layers import BoundMatmul, Hidden, Linear, Norm

_NORM_EPSILON = 1e-6  # The norms of the compressed vectors ignore the config's `rms_norm_eps`.


class LatentAttention(nnx.Module):
    def __init__(self, arch: Architecture, layer: Layer) -> None:
        assert arch.latent
        self.sizes = sizes = arch.latent
        self.scoring, self.head_count = layer.scoring, arch.heads
        arch, query_rank = dataclasses.replace(arch, norm_epsilon=_NORM_EPSILON), sizes.query_rank

        def create_compression(width: int) -> Linear:
            return Linear(("qkv_inputs", arch.embed), (None, width), bias=arch.qkv_bias, dtype=arch.dtype)

        def create_expansion(rank: int, head_dim: int) -> Linear:
            return Linear((None, rank), ("out_inputs", arch.heads * head_dim), bias=False, dtype=arch.dtype)

        self.query_down = create_compression(query_rank) if query_rank else None
        self.query_norm = Norm(arch, query_rank) if query_rank else None
        self.query_up = create_expansion(query_rank or arch.embed, sizes.key_dim + sizes.rope_dim)
        self.latent_down = create_compression(sizes.rank + sizes.rope_dim)
        self.latent_norm = Norm(arch, sizes.rank)
        self.latent_up = create_expansion(sizes.rank, sizes.key_dim + sizes.value_dim)
        inputs = "out_inputs", arch.heads * sizes.value_dim
        self.out = Linear(inputs, (None, arch.embed), bias=arch.out_bias, dtype=arch.dtype)

    def __call__(
        self,
        x: Hidden,
        norm: Normalisation | None,
        matmul: BoundMatmul,
        pages: Pages,
        route: Route,
        rotation: Rotation | None,
        relative_bias: RelativeBias,
    ) -> tuple[Float[Array, "tokens heads*value_dim"], Pages]:
        assert rotation
        sizes = self.sizes
        up = self.latent_up.weight.get_value()[...].reshape(self.head_count, -1, sizes.rank)
        key_up, value_up = jnp.split(up, [sizes.key_dim], axis=1)

        queries, rotary_queries = jnp.split(self._project_queries(x, norm, matmul), [sizes.key_dim], axis=2)
        queries = contract("thk,hkr->thr", queries, key_up)
        queries = jnp.concatenate([queries, self._rotate(rotary_queries, rotation)], axis=2)
        compressed = matmul(x, self.latent_down.projection, norm=norm)[:, None]
        latent, rotary_key = jnp.split(compressed, [sizes.rank], axis=2)
        latent = self.latent_norm.normalisation(latent)
        latent = jnp.concatenate([latent, self._rotate(rotary_key, rotation)], axis=2)

        heads = Heads(jnp.concatenate([queries, latent, latent], axis=1)[:, None], is_latent=True)
        attended, pages = compute_attention(heads, pages, route, self.scoring, relative_bias)
        return contract("thr,hvr->thv", attended[:, 0, :, : sizes.rank], value_up).reshape(len(x), -1), pages

    def _project_queries(
        self, x: Hidden, norm: Normalisation | None, matmul: BoundMatmul
    ) -> Float[Array, "tokens heads key_dim+rope_dim"]:
        if self.query_down and self.query_norm:
            x, norm = matmul(x, self.query_down.projection, norm=norm), self.query_norm.normalisation
        return matmul(x, self.query_up.projection, norm=norm).reshape(len(x), self.head_count, -1)

    def _rotate(self, vectors: Float[Array, "tokens heads rope_dim"], rotation: Rotation) -> Array:
        if self.sizes.is_rope_interleaved:  # Scores do not depend on the order of the dimensions.
            vectors = jnp.concatenate([vectors[..., ::2], vectors[..., 1::2]], axis=2)
        return rotation(vectors[:, None])[:, 0]
