"""The limits of JAX's ragged paged attention kernel, and the block sizes that keep within them.

The kernel takes any page size. `RaggedPagedAttention` pads heads to a multiple of `LANES`.
"""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk

from jaxgen.cache.kinds import Latent
from jaxgen.cache.paged import get_table_width, round_up
from jaxgen.cache.spec import ModelSpec

LANES = 128
QUERIES_PER_BLOCK = 32
_KEYS_PER_BLOCK = (1024, 512, 256, 128)
_MIN_GENERATION = 4
_MAX_VMEM_LIMIT_BYTES = 48 * 2**20  # XLA prefetches other operations' operands into the rest.


def get_tpu_info(version: str | None) -> pltpu.TpuInfo:
    """`version` is a value of `pltpu.ChipVersion`, or None for the local TPU."""
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), 1) if version else pltpu.get_tpu_info()


def get_vmem_limit(tpu: pltpu.TpuInfo) -> int:
    return min(tpu.vmem_capacity_bytes * 3 // 4, _MAX_VMEM_LIMIT_BYTES)


def get_max_table_entries(tpu: pltpu.TpuInfo) -> int:
    """The block table may fill half of scalar memory (SMEM). The rows' lengths and spills share the rest."""
    return tpu.smem_capacity_bytes // 2 // 4


def find_unsupported_feature(spec: ModelSpec, tensor: int, page_size: int, tpu: pltpu.TpuInfo) -> str | None:
    """Returns why the kernel cannot run `spec`, with its heads split over `tensor` devices."""
    if tpu.generation < _MIN_GENERATION:
        return f"the kernel needs TPU v{_MIN_GENERATION} or later, not v{tpu.generation}"
    if spec.storage_dtype != jnp.bfloat16:
        return f"the kernel needs a bfloat16 cache, not {spec.storage_dtype}"
    if spec.source_length:
        return "the kernel has no cross-attention"
    if spec.has_relative_bias:
        return "the kernel takes no relative position bias"
    if spec.has_sinks:
        return "the kernel takes no attention sinks"
    if any(isinstance(kind, Latent) for kind in spec.layer_caches):
        return "the kernel takes no latent cache"
    if spec.heads is None:
        return "the kernel's blocks are sized from `heads`, which the model's spec omits"
    heads, kv_heads, head_dim = spec.heads // tensor, spec.kv_heads // tensor, round_up(spec.head_dim, LANES)
    if kv_heads not in (1, 2, 4) and kv_heads % 8:
        return f"the kernel needs 1, 2, 4 or a multiple of 8 key-value heads on a device, not {kv_heads}"
    max_width = get_max_table_entries(tpu)
    if get_table_width(spec.context_length, page_size) > max_width:
        return (
            f"scalar memory holds a block table of {max_width * page_size:,} tokens, less than the "
            f"`context_length` of {spec.context_length:,}"
        )
    needed, limit = count_vmem_bytes(heads, kv_heads, head_dim, _KEYS_PER_BLOCK[-1]), get_vmem_limit(tpu)
    if needed > limit:
        return (
            f"the kernel needs {needed / 2**20:.0f} MiB of VMEM for {heads} heads of {head_dim}, and the "
            f"limit is {limit / 2**20:.0f} MiB"
        )
    return None


def choose_keys_per_block(heads: int, kv_heads: int, head_dim: int, vmem_limit_bytes: int) -> int:
    """Returns the largest block that fits. `find_unsupported_feature` has checked that the smallest does."""
    sizes = (
        size
        for size in _KEYS_PER_BLOCK
        if count_vmem_bytes(heads, kv_heads, head_dim, size) <= vmem_limit_bytes
    )
    return next(sizes, _KEYS_PER_BLOCK[-1])


def count_vmem_bytes(heads: int, kv_heads: int, head_dim: int, keys_per_block: int) -> int:
    """Returns the size of the buffers that the kernel declares, plus an allowance for its temporaries."""
    block_heads, block_key_and_value_heads = get_min_heads_per_blk(
        heads, 2 * kv_heads, jnp.bfloat16, jnp.bfloat16
    )
    keys_and_values = 2 * keys_per_block * block_key_and_value_heads * head_dim * 2  # Double-buffered.
    query_elements = QUERIES_PER_BLOCK * round_up(block_heads, 16) * head_dim  # A bfloat16 tile has 16 rows.
    queries_and_outputs = query_elements * (2 * 2 + 2 * 2 + 4)  # Both double-buffered, and the accumulator.
    softmax_state = 2 * QUERIES_PER_BLOCK * block_heads * LANES * 4
    # Four float32 arrays the size of one head's scores, and four the size of its keys.
    temporaries = 4 * 4 * keys_per_block * (QUERIES_PER_BLOCK * heads // kv_heads + head_dim)
    return keys_and_values + queries_and_outputs + softmax_state + temporaries
