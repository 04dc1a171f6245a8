"""The sizes of a model that decoding and the KV cache depend on."""

import functools
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgen.cache.kinds import FullPages, Latent, LayerCache, RecurrentState, Retention, get_retention

FP8 = jnp.float8_e4m3fn
UNLIMITED = 2**24  # The context length of a model with no limit on positions.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    context_length: int
    layers: int
    kv_heads: int
    head_dim: int
    cache_dtype: DTypeLike
    heads: int | None = None  # Query heads. The Hopper kernel sizes its tiles from them.
    padding: int = 0  # Logits that the head adds after the vocabulary's. They are never chosen.
    embed: int | None = None  # The width of a prompt given as embeddings. None: the model takes none.
    source_length: int | None = None  # The encoder's context length. None: there is no encoder.
    short_context: int | None = None  # A row that grows past this is recomputed, as under longrope.
    has_relative_bias: bool = False  # Attention adds a learned bias for each distance, as in T5.
    has_sinks: bool = False  # Each head's softmax has a learned logit with no value, as in gpt-oss.
    int8_cache: bool = False
    fp8_cache: bool = False
    # One for each layer, which finds its pages with `route_layer`. By default, full pages of the sizes above.
    layer_caches: tuple[LayerCache, ...] = ()
    draft: "ModelSpec | None" = None  # Its layers follow the target model's in the cache.

    @property
    def logit_count(self) -> int:
        return self.vocab_size + self.padding

    @functools.cached_property
    def layer_specs(self) -> list["ModelSpec"]:
        """For each layer of the cache, a spec of that layer alone, with its head counts and sizes."""
        default = FullPages(kv_heads=self.kv_heads, head_dim=self.head_dim, heads=self.heads)
        own = [self._describe_layer(kind) for kind in self.layer_caches or (default,) * self.layers]
        return own + (self.draft.layer_specs if self.draft else [])

    @property
    def attention_specs(self) -> list["ModelSpec"]:
        """The distinct `layer_specs` whose pages the attention back end lays out."""
        specs = dict.fromkeys(self.layer_specs)
        return [spec for spec in specs if isinstance(spec.layer_caches[0], FullPages | Latent)]

    @functools.cached_property
    def retentions(self) -> tuple[Retention | None, ...]:
        """One for each layer of the cache."""
        return tuple(get_retention(spec.layer_caches[0]) for spec in self.layer_specs)

    @property
    def storage_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.int8 if self.int8_cache else FP8 if self.fp8_cache else self.cache_dtype)

    def _describe_layer(self, kind: LayerCache) -> "ModelSpec":
        spec = replace(self, layers=1, layer_caches=(kind,), draft=None)
        match kind:
            case FullPages():
                return replace(spec, kv_heads=kind.kv_heads, head_dim=kind.head_dim, heads=kind.heads)
            case Latent():
                return replace(spec, kv_heads=1, head_dim=kind.width, heads=kind.heads)
            case RecurrentState():
                return replace(spec, kv_heads=kind.heads, heads=kind.heads)
        return spec
