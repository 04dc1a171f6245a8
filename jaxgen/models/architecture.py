"""The shape of a transformer, in the terms of the shared layers."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

from jax.typing import DTypeLike

from jaxgen.cache.kinds import FullPages, Latent, LayerCache, SlidingWindow
from jaxgen.kernels.operands import Scoring
from jaxgen.models.rope import Rope


class GroupLimit(NamedTuple):
    """DeepSeek-V3's routing: biased sigmoid scores choose groups, and then experts within those."""

    groups: int
    chosen: int


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation."""

    limit: float
    alpha: float  # The slope of the sigmoid.


@dataclass(frozen=True, kw_only=True)
class ExpertRouting:
    """A mixture of experts."""

    experts: int
    chosen: int
    mlp: int
    renormalise: bool  # The chosen experts' weights sum to one, before `scale`.
    scale: float = 1.0
    group_limit: GroupLimit | None = None  # By default, the scores are a softmax over all experts.
    clamp: ClampedSwiglu | None = None  # Replaces the activation. The experts and the router have biases.
    shared_mlp: int = 0  # The width of a shared expert, which takes every token.
    shared_gate: bool = False  # A sigmoid weights the shared expert's output.
    # As in Gemma 4, the router and both kinds of expert have their own norms, and each expert a scale.
    separate_norms: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentSizes:
    """Multi-head latent attention. `Architecture.head_dim` is then `rank + rope_dim`."""

    query_rank: int | None  # None: one matrix projects the queries.
    rank: int  # Of the compressed keys and values.
    key_dim: int  # Of a head's key, without `rope_dim`.
    rope_dim: int
    value_dim: int
    is_rope_interleaved: bool  # RoPE rotates adjacent pairs, instead of the two halves.


class LayerEmbeddingSizes(NamedTuple):
    """Gemma 4's per-layer embeddings."""

    width: int
    placeholder_id: int  # The token id for a position that is given as an embedding.


class Mixer(Protocol):
    """The sizes of a sublayer that replaces attention."""

    def create_module(self, arch: "Architecture") -> Any:
        """Returns a module with `__call__(x, norm, matmul, pages, route) -> (inner, pages)`, and `out`."""


@dataclass(frozen=True)
class Layer:
    scoring: Scoring
    rope: Rope | None = None
    routing: ExpertRouting | None = None
    cache: LayerCache | None = None  # By default, keys and values as far back as `scoring` reads.
    mixer: Mixer | None = None
    values_from_keys: bool = False  # One projection gives both.
    # These override the architecture's sizes.
    kv_heads: int | None = None
    head_dim: int | None = None
    mlp: int | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    context_length: int
    embed: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[Layer, ...]
    activation: str
    gated: bool
    tied_head: bool

    norm: Literal["rms", "rms_plus_one", "layer"]
    norm_epsilon: float
    norm_position: Literal["before", "after", "around", "after_sum"] = "before"  # Of each branch of a block.
    head_norm: bool = False  # Queries and keys are normalised, head by head.
    projection_norm: bool = False  # They are normalised over all heads together.
    attention_gate: bool = False  # Each query is followed by the logits of a gate on its head's output.
    value_norm: bool = False  # Values are normalised, head by head, with no weight.
    attention_sinks: bool = False
    latent: LatentSizes | None = None
    layer_embeddings: LayerEmbeddingSizes | None = None

    learned_positions: bool = False
    relative_buckets: tuple[int, ...] = ()  # The bucket of each distance, from -reach to reach.

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False

    token_scale: float = 1.0  # On the embeddings of token ids.
    input_scale: float = 1.0  # On all embeddings, given ones too.
    branch_scale: float = 1.0
    learned_block_scale: bool = False  # On each block's output.
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    encoder: "Architecture | None" = None
    mel_bins: int | None = None  # Of an encoder that takes audio.
    dtype: DTypeLike = "float32"
    int8_cache: bool = False
    fp8_cache: bool = False

    def apply_layer_sizes(self, layer: Layer) -> Self:
        sizes: dict[str, Any] = {"kv_heads": layer.kv_heads, "head_dim": layer.head_dim, "mlp": layer.mlp}
        return replace(self, **{name: size for name, size in sizes.items() if size})

    def get_layer_cache(self, layer: Layer) -> LayerCache:
        if layer.cache:
            return layer.cache
        if self.latent:
            return Latent(width=self.head_dim, heads=self.heads)
        kv_heads, head_dim = layer.kv_heads or self.kv_heads, layer.head_dim or self.head_dim
        if (window := layer.scoring.window) and window < self.context_length:
            return SlidingWindow(kv_heads=kv_heads, head_dim=head_dim, heads=self.heads, window=window)
        return FullPages(kv_heads=kv_heads, head_dim=head_dim, heads=self.heads)
