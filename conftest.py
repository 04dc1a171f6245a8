"""Set-up for the tests and the examples in docstrings. Commands that tests start inherit it."""

import gc
import os
import tempfile

import jax
import pytest
from hypothesis import settings

# Compiling takes most of the tests' time. The user's own cache of programs is left alone.
_programs = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _programs.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
# The test workers already use every core, and tracing makes many objects that are no garbage.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(200_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """A CPU program takes some 500 memory maps, and Linux allows a process 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def compile_quickly(request, monkeypatch):
    """Optimising a tiny model's programs takes longer than it saves. Real checkpoints run as for users."""
    is_tiny = "real" not in request.fixturenames
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_tiny))
    jax.config.update("jax_disable_most_optimizations", is_tiny)
