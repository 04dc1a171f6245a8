"""Checksums of device arrays, computed on their devices and independent of their sharding."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


def compute_checksum(tree: Any) -> str:
    """Returns a digest of the shapes, dtypes and values of the arrays in `tree`.

    Every host that holds a shard of the arrays must call it. Only 8 bytes of each array reach the host.
    """
    arrays = [
        jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        for leaf in jax.tree.leaves(tree)
    ]
    sums = jax.device_get([_sum_hashes(array) for array in arrays])
    types = [(array.shape, str(array.dtype)) for array in arrays]
    return hashlib.sha256(repr((types, np.array(sums).tolist())).encode()).hexdigest()[:16]


@jax.jit
def _sum_hashes(array: Array) -> tuple[UInt32[Array, ""], UInt32[Array, ""]]:
    """Sums two hashes of each (index, bits) pair. Integer sums are exact in any reduction order."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        array = array.astype(jnp.float32)
    if array.dtype.itemsize < 4:
        bits = array.astype(jnp.uint32)
    else:
        bits = jax.lax.bitcast_convert_type(array, jnp.uint32)
    index = jnp.uint32(1)
    for axis in range(bits.ndim):  # Flattening a sharded array would gather it.
        stride = np.uint32(math.prod(bits.shape[axis + 1 :]) % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * stride
    hashes = _mix_bits(bits ^ _mix_bits(index))
    # One variadic reduction fuses with the hashing. Two sums would materialise `hashes`.
    return jax.lax.reduce(
        (hashes, _mix_bits(hashes + index)),
        (np.uint32(0), np.uint32(0)),
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
        tuple(range(bits.ndim)),
    )


def _mix_bits(value: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The 32-bit finaliser of MurmurHash3, which is a bijection."""
    value = (value ^ (value >> 16)) * np.uint32(0x85EBCA6B)
    value = (value ^ (value >> 13)) * np.uint32(0xC2B2AE35)
    return value ^ (value >> 16)
