"""The CPU's page layout, and the buffers of its attention kernel.

A page holds, for each head, its keys as [tiles, head_dim / p, TILE_WIDTH, p] and its values as
[slots / p, head_dim, p], where p elements fill a 32-bit word. Both are then right operands of the
outer-product microkernel, and the empty slots of a page are at the end of both, where nothing reads them.
A latent's page holds only the values, which a task transposes into keys as it reads them.
"""

from typing import Any, NamedTuple

from jaxgen.kernels.cpu.compiler import jit
from jaxgen.kernels.cpu.simd import LANES

PAGE_SIZE = 32
TILE_WIDTH = 2 * LANES
KEYS, VALUES = 0, 1


@jit
def get_key_offset(slot: int, column: int, width: int, packing: int) -> int:
    """Returns the index of an element of a head's keys. `column` is a multiple of `packing`."""
    lane = slot % TILE_WIDTH
    return (slot - lane) * width + column * TILE_WIDTH + lane * packing


class Buffers(NamedTuple):
    """An optional operand that is absent has size 0. `width` is `head_dim`, padded to whole tiles."""

    heads: Any  # [tokens, kv_heads, parts, head_dim]
    old_pages: Any  # [pages, kv_heads, 2 or 1, PAGE_SIZE * width]
    old_scales: Any  # [pages, kv_heads, 2 or 1, PAGE_SIZE], for an int8 cache.
    positions: Any
    key_counts: Any
    rows: Any
    table: Any
    cos: Any
    sin: Any
    query_norm: Any
    key_norm: Any
    norm_options: Any
    relative_bias: Any
    scale: Any
    softcap: Any
    window: Any
    sinks: Any  # [kv_heads, group]

    outputs: Any  # [tokens, kv_heads, group, head_dim]
    pages: Any  # These two alias the old ones.
    scales: Any
    live_tokens: Any  # [tokens + 1]
    # Scratch, with a leading axis for the threads. A tile has up to `queries` rows.
    vectors: Any  # [2, width]
    converted: Any  # [2, width], in the pages' dtype.
    latent_keys: Any  # [PAGE_SIZE, width], in the pages' dtype. It has one axis less if it is absent.
    queries: Any  # [queries, width], in the dtype of the multiplication.
    scores: Any  # [queries, keys of a block]
    weights: Any  # [queries, keys of a block], in the dtype of the multiplication.
    sums: Any  # [queries, width]
    totals: Any  # [queries, LANES]
    max_scores: Any  # [queries]
    runs: Any  # [queries * pages of a block, 5]
