"""Fast batch text generation from Hugging Face checkpoints, in JAX and Flax."""

import lazy_loader

from jaxgen.planning.allocator import set_gpu_memory_fraction as _set_gpu_memory_fraction

_set_gpu_memory_fraction()  # Now, since the user's program may start JAX's back end before `load`.

# __init__.pyi lists the public names. Each is imported on first use, so that the command can set up its
# signal handling before JAX is imported.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
