"""A stack of transformer blocks: a decoder or an encoder, between its embeddings and its head."""

from typing import NamedTuple

from flax import nnx

from jaxgen.cache.kinds import LayerCache, SharedPages
from jaxgen.cache.paged import Cache
from jaxgen.cache.tokens import Tokens
from jaxgen.kernels.attend import Route, route_layer, route_to_encoder
from jaxgen.kernels.operands import Normalisation
from jaxgen.models.architecture import Architecture
from jaxgen.models.attention import RelativePositions
from jaxgen.models.block import Block, ForwardContext
from jaxgen.models.layer_embeddings import LayerEmbeddings
from jaxgen.models.layers import (
    BoundMatmul,
    Embedding,
    Hidden,
    Norm,
)


class StackOutput(NamedTuple):
    hidden: Hidden  # Before `Stack.final_norm`, which the next matmul fuses.
    matmul: BoundMatmul


class Stack(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self.positions = Embedding((None, arch.context_length), arch) if arch.learned_positions else None
        self.relative = RelativePositions(arch) if arch.relative_buckets else None
        self.layer_embeddings = LayerEmbeddings(arch) if arch.layer_embeddings else None
        self.blocks = nnx.List([Block(arch, layer) for layer in arch.layers])
        self.norm = Norm(arch)  # At the end, or at the start where blocks end on a norm of their own.

    @property
    def final_norm(self) -> Normalisation | None:
        return None if self.arch.norm_position == "after_sum" else self.norm.normalisation

    def run(self, x: Hidden, tokens: Tokens, cache: Cache) -> tuple[StackOutput, Cache]:
        """An encoder keeps no keys, so all its blocks use the cache's first layer as scratch."""
        if self.positions:
            x += self.positions(tokens.positions)
        x = x if self.final_norm else self.norm.normalisation(x)

        is_decoder = self.arch.layers[0].scoring.causal
        context = ForwardContext(
            BoundMatmul(tokens.positions >= 0, cache.kernels.matmul),
            route=None,
            encoder_route=route_to_encoder(tokens, cache) if cache.encoder else None,
            rotation=None,
            relative_bias=self.relative() if self.relative else None,
            layer_embedding=None,
            mesh=cache.mesh,
            grouped_matmul=cache.kernels.grouped_matmul,
        )
        ropes = dict.fromkeys(layer.rope for layer in self.arch.layers)
        rotations = {rope: rope.compute_rotation(tokens) if rope else None for rope in ropes}
        kinds = [self.arch.get_layer_cache(layer) for layer in self.arch.layers]
        routes: dict[LayerCache, Route] = {
            kind: route_layer(tokens, cache, kind, causal=is_decoder)
            for kind in dict.fromkeys(kinds)
            if not isinstance(kind, SharedPages)
        }
        embeddings = self.layer_embeddings(x, tokens.ids, context.matmul) if self.layer_embeddings else None
        layers = list(cache.layers)
        for number, (block, layer, kind) in enumerate(zip(self.blocks, self.arch.layers, kinds, strict=True)):
            index = kind.layer if isinstance(kind, SharedPages) else number if is_decoder else 0
            layer_context = context.replace(
                route=routes[kinds[index]],
                rotation=rotations[layer.rope],
                layer_embedding=None if embeddings is None else embeddings[:, number],
            )
            x, layers[index] = block(x, layers[index], layer_context)
        return StackOutput(x, context.matmul), cache.replace(layers=tuple(layers))
