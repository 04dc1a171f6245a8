"""The engine's compiled programs: a bounded cache in memory, and JAX's cache on disk."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from jaxgen.planning.buckets import Buckets

_MAX_PROGRAM_COUNT = 48  # A CPU program holds hundreds of memory maps, and Linux allows a process 65,530.


class Programs:
    """Runs functions of the form `function(model, *arguments)`, for one structure of model.

    Flattening a model takes milliseconds, so a program takes its leaves.
    """

    def __init__(self, structure: Any, buckets: Buckets) -> None:
        self._structure, self._compiler_options = structure, dict(buckets.compiler_options)

    def run(self, function: Callable, weights: list[jax.Array], *arguments: Any, donate: bool = True) -> Any:
        """If `donate`, the first of `arguments` is updated in place."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, tuple(map(np.shape, leaves))
        return _get_program(self, function, donate, signature)(weights, *arguments)

    def jit(self, function: Callable, donate: bool) -> Any:
        def run_on_weights(weights: list[jax.Array], *arguments: Any) -> Any:
            return function(self._structure.unflatten(weights), *arguments)

        run_on_weights.__name__ = function.__name__
        return jax.jit(run_on_weights, donate_argnums=(1,) * donate, compiler_options=self._compiler_options)


get_programs = functools.lru_cache(_MAX_PROGRAM_COUNT)(Programs)


@functools.lru_cache(_MAX_PROGRAM_COUNT)
def _get_program(programs: Programs, function: Callable, donate: bool, signature: Hashable) -> Any:
    """Each signature has a jitted function of its own, so that evicting it frees its executable."""
    return programs.jit(function, donate)


def enable_persistent_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up already."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("jaxgen") / "programs")
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()  # JAX decides at its first compilation, which may be past.
