"""What a layer keeps in the cache. A model declares one of these values for each layer."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Retention(NamedTuple):
    """Which of a row's pages a layer still reads, if not all. Equal values share a block table."""

    history: int  # A token reads the pages of this many earlier tokens.
    # A page holds one state, as of the last token that was written to it, and no entry for each token.
    is_cumulative: bool = False

    def get_first_column(self, position: int, page_size: int) -> int:
        """Returns the first column of a block table that the token at `position` reads."""
        return max(position - self.history, 0) // page_size

    def count_scratch_pages(self, chunk_size: int, page_size: int) -> int:
        """Returns the most pages that a prefill chunk uses and no later step does."""
        return 1 if self.is_cumulative else math.ceil((self.history + chunk_size) / page_size) + 2


@dataclass(frozen=True, kw_only=True)
class FullPages:
    """A key and a value for each token and key-value head."""

    kv_heads: int
    head_dim: int
    heads: int | None = None  # Query heads.


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(FullPages):
    """Keys and values of a row's last `window` tokens. Older pages are freed."""

    window: int


@dataclass(frozen=True, kw_only=True)
class Latent:
    """One vector for each token, which all heads read as both key and value (DeepSeek-AI, 2024)."""

    width: int  # `kv_lora_rank + qk_rope_head_dim`.
    heads: int | None = None


@dataclass(frozen=True, kw_only=True)
class RecurrentState:
    """float32 arrays of a fixed size for each row. Devices split their heads."""

    heads: int
    shapes: tuple[tuple[int, ...], ...]  # Of one head's share of each array.


@dataclass(frozen=True)
class SharedPages:
    """Nothing: the layer reads an earlier layer's pages, as far back as that layer keeps them."""

    layer: int


type LayerCache = FullPages | SlidingWindow | Latent | RecurrentState | SharedPages


def get_retention(kind: LayerCache) -> Retention | None:
    """Returns None for a layer that keeps all of a row's pages, or has none."""
    match kind:
        case SlidingWindow(window=window):
            return Retention(window - 1)
        case RecurrentState():
            return Retention(1, is_cumulative=True)
    return None
