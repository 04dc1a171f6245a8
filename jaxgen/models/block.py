"""A transformer block: attention and a feed-forward layer, with their norms and residual sums."""

import jax
from flax import nnx, struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxgen.cache.paged import Pages
from jaxgen.kernels.attend import Route
from jaxgen.kernels.grouped_matmul_interface import GroupedMatmul
from jaxgen.kernels.operands import Normalisation, RelativeBias, Rotation
from jaxgen.models.architecture import Architecture, Layer
from jaxgen.models.attention import Attention, CrossAttention
from jaxgen.models.experts import Experts, SharedExpert
from jaxgen.models.latent_attention import LatentAttention
from jaxgen.models.layer_embeddings import LayerEmbeddingBranch
from jaxgen.models.layers import MLP, BoundMatmul, Hidden, Linear, Norm, Weight
from jaxgen.sharding import constrain


class ForwardContext(struct.PyTreeNode):
    """What a block needs besides its input and its pages."""

    matmul: BoundMatmul
    route: Route | None
    encoder_route: Route | None
    rotation: Rotation | None
    relative_bias: RelativeBias
    layer_embedding: Float[Array, "tokens width"] | None
    mesh: Mesh = struct.field(pytree_node=False)
    grouped_matmul: GroupedMatmul | None = struct.field(pytree_node=False)


class Block(nnx.Module):
    def __init__(self, arch: Architecture, layer: Layer) -> None:
        arch, routing = arch.apply_layer_sizes(layer), layer.routing
        self.is_post_norm, self.branch_scale = arch.norm_position == "after_sum", arch.branch_scale
        has_norms, has_output_norms = arch.norm_position != "after", arch.norm_position in ("after", "around")
        self.attention_norm = Norm(arch) if has_norms else None
        attention_class = LatentAttention if arch.latent else Attention
        self.attention = None if layer.mixer else attention_class(arch, layer)
        self.mixer = layer.mixer.create_module(arch) if layer.mixer else None
        self.attention_out_norm = Norm(arch) if has_output_norms else None
        self.cross_norm = Norm(arch) if arch.encoder else None
        self.cross = CrossAttention(arch, layer.scoring) if arch.encoder else None
        self.mlp_norm = Norm(arch) if has_norms else None
        self.mlp = None if routing else MLP(arch)
        self.experts = Experts(arch, routing) if routing else None
        self.shared_mlp = SharedExpert(arch, routing) if routing and routing.shared_mlp else None
        self.mlp_out_norm = Norm(arch) if has_output_norms else None
        self.layer_embedding = LayerEmbeddingBranch(arch) if arch.layer_embeddings else None
        self.output_scale = Weight(arch.dtype, (None, 1)) if arch.learned_block_scale else None

    @jax.jit  # Layers are unrolled, so that no weight is sliced out of a stack; this traces them once.
    def __call__(self, x: Hidden, pages: Pages, context: ForwardContext) -> tuple[Hidden, Pages]:
        # Every device of a replica holds the residual stream whole. Splitting it would add collectives.
        x = constrain(x, context.mesh, "tokens")
        matmul, norm = context.matmul, self.attention_norm
        sublayer = self.mixer or self.attention
        assert sublayer and context.route
        positional = () if self.mixer else (context.rotation, context.relative_bias)
        attended, pages = sublayer(x, self._get_pre_norm(norm), matmul, pages, context.route, *positional)
        x = self._add_branch(x, attended, sublayer.out, matmul, norm, self.attention_out_norm)
        if self.cross and self.cross_norm and context.encoder_route:
            attended, pages = self.cross(
                x, self._get_pre_norm(self.cross_norm), matmul, pages, context.encoder_route
            )
            x = self._add_branch(x, attended, self.cross.out, matmul, self.cross_norm)
        x = self._add_feed_forward(x, context)
        if self.layer_embedding and context.layer_embedding is not None:
            x += self.layer_embedding(x, context.layer_embedding, matmul)
        return x * self.output_scale() if self.output_scale else x, pages

    def _add_feed_forward(self, x: Hidden, context: ForwardContext) -> Hidden:
        matmul, norm = context.matmul, self._get_pre_norm(self.mlp_norm)
        if self.mlp:
            inner = self.mlp(x, norm, matmul)
            return self._add_branch(x, inner, self.mlp.down, matmul, self.mlp_norm, self.mlp_out_norm)
        assert self.experts
        branch = self.experts(x, matmul.is_live, context.mesh, context.grouped_matmul, norm=norm)
        if self.shared_mlp:
            branch += self.shared_mlp.compute_output(x, norm, matmul)
        return x + (self.mlp_out_norm.normalisation(branch) if self.mlp_out_norm else branch)

    def _get_pre_norm(self, norm: Norm | None) -> Normalisation | None:
        return norm.normalisation if norm and not self.is_post_norm else None

    def _add_branch(
        self,
        x: Hidden,
        inner: jax.Array,
        out: Linear,
        matmul: BoundMatmul,
        norm: Norm | None,
        out_norm: Norm | None = None,
    ) -> Hidden:
        """Applies a sublayer's last projection, and adds the result to the residual stream."""
        if out_norm or self.branch_scale != 1:
            branch = matmul(inner, out.projection)
            x += self.branch_scale * (out_norm.normalisation(branch) if out_norm else branch)
        else:
            x = matmul(inner, out.projection, residual=x)
        return norm.normalisation(x) if norm and self.is_post_norm else x
