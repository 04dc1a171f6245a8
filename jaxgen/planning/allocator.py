"""The share of an accelerator's memory that JAX's allocator takes. This module does not import JAX."""

import os

# The rest is for the CUDA context, program code and NCCL, or for the TPU runtime.
ALLOCATOR_FRACTION = 0.95
_ALLOCATOR_VARIABLES = (
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def set_gpu_memory_fraction() -> None:
    """Raises JAX's default of 75%. JAX reads the variable once, when its GPU back end starts."""
    if not any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(ALLOCATOR_FRACTION)
