"""CPU kernels in Numba, which run inside XLA programs through `jax.ffi`.

Numba infers the types of jitted functions, and specialises them for the dtypes of their buffers.
"""
