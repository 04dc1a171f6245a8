"""The one model that every family is an instance of: a decoder, with an encoder if the family has one."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen.cache.paged import Cache
from jaxgen.cache.spec import ModelSpec
from jaxgen.cache.tokens import Tokens
from jaxgen.kernels.attend import create_dense_cache, route
from jaxgen.kernels.operands import Projection, apply_softcap
from jaxgen.models.architecture import Architecture
from jaxgen.models.audio import AudioEmbedding
from jaxgen.models.layers import BoundMatmul, Embedding, Hidden, Linear, get_vocab_axis
from jaxgen.models.stack import Stack, StackOutput
from jaxgen.sharding import count_shards


class Transformer(Stack):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        vocab = get_vocab_axis(arch)
        self.embedding = Embedding(vocab, arch)
        self.head = None if arch.tied_head else Embedding(vocab, arch)
        self.head_bias = Linear((None, 1), vocab, bias=False, dtype=arch.dtype) if arch.head_bias else None
        encoder = arch.encoder and dataclasses.replace(arch.encoder, dtype=arch.dtype)
        self.encoder = Stack(encoder) if encoder else None
        self.audio = AudioEmbedding(encoder, encoder.mel_bins) if encoder and encoder.mel_bins else None

    @property
    def spec(self) -> ModelSpec:
        arch, rope = self.arch, next((layer.rope for layer in self.arch.layers if layer.rope), None)
        return ModelSpec(
            vocab_size=arch.vocab_size,
            padding=self.embedding.weight.shape[0] - arch.vocab_size,
            context_length=arch.context_length,
            layers=len(arch.layers),
            layer_caches=tuple(map(arch.get_layer_cache, arch.layers)),
            kv_heads=arch.kv_heads,
            heads=arch.heads,
            head_dim=arch.head_dim,
            has_relative_bias=bool(arch.relative_buckets),
            has_sinks=arch.attention_sinks,
            # Keys and values can pass float16's range too.
            cache_dtype=jnp.float32 if jnp.dtype(arch.dtype) == jnp.float32 else jnp.bfloat16,
            int8_cache=arch.int8_cache,
            fp8_cache=arch.fp8_cache,
            embed=None if arch.encoder else arch.embed,
            source_length=arch.encoder.context_length if arch.encoder else None,
            short_context=rope.short_context if rope else None,
        )

    def __call__(self, tokens: Tokens, cache: Cache) -> tuple[StackOutput, Cache]:
        return self.run(self._embed(tokens), tokens, cache)

    def logits(self, hidden: StackOutput) -> Float[Array, "tokens vocab"]:
        bias = self.head_bias.weight[...][:, 0] if self.head_bias else None
        head = Projection((self.head or self.embedding).weight.get_value(), bias)
        logits = hidden.matmul(hidden.hidden, head, norm=self.final_norm)
        return apply_softcap(logits * self.arch.logit_scale, self.arch.logit_softcap)

    def encode(self, tokens: Tokens, cache: Cache) -> Cache:
        encoder, mesh = self.encoder, cache.mesh
        assert encoder
        matmul = BoundMatmul(tokens.positions >= 0, cache.kernels.matmul)
        x = self.audio(tokens.embeddings, tokens.positions, matmul) if self.audio else self._embed(tokens)  # type: ignore[arg-type]
        if encoder.arch.heads == self.arch.heads:
            (encoded, _), cache = encoder.run(x, tokens, cache)
        else:  # The encoder's keys do not fit the pages.
            dense = create_dense_cache(
                1, self.spec.cache_dtype, mesh, matmul.backend, count_shards(mesh, "pages")
            )
            (encoded, _), _ = encoder.run(x, tokens, dense)
        encoded = encoder.final_norm(encoded) if encoder.final_norm else encoded

        store_route, layers = route(tokens, cache, causal=False), zip(self.blocks, cache.layers, strict=True)
        filled = (
            block.cross.store_encoder_output(encoded, matmul, pages, store_route)
            for block, pages in layers
            if block.cross
        )
        return cache.replace(layers=tuple(filled))

    def _embed(self, tokens: Tokens) -> Hidden:
        x = self.embedding(tokens.ids) * self.arch.token_scale
        if tokens.embeddings is not None:
            x = jnp.where(tokens.ids[:, None] < 0, tokens.embeddings, x)
        return x * self.arch.input_scale
