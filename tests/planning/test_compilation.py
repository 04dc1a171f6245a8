import importlib.util

import jax
import jax.numpy as jnp
import pytest

import jaxgen
from jaxgen.api.dry_run import DryRun
from jaxgen.api.model_plan import ModelPlan
from jaxgen.planning.compilation import ProgramAnalysis, get_compile_only_devices
from jaxgen.planning.hardware import Hardware
from jaxgen.settings.model import ModelOptions
from tests.support import record_calls


def test_dry_run_finds_the_program_that_the_engine_runs(tiny_directory):
    options = ModelOptions(model=tiny_directory, mesh={"tensor": 4}, int8_weights=True, speculation=False)
    plan, config = (
        ModelPlan(options),
        jaxgen.GenerationConfig(presence_penalty=0.5, regex="[a-z]+", max_new_tokens=2),
    )
    requests = plan.builder.build_requests("a cup ", config, index=0, seed=0)
    *_, program = DryRun(plan, None).find_generation_programs(requests)
    with record_calls("decode_chunk") as calls:
        list(plan.language_model.run(requests))

    def describe_arrays(tree):
        return [
            (
                leaf.shape,
                leaf.dtype,
                leaf.sharding.shard_shape(leaf.shape) if hasattr(leaf, "sharding") else None,
            )
            for leaf in jax.tree.leaves(tree)
        ]

    assert describe_arrays(program.arguments) == describe_arrays((calls[0].weights, *calls[0].arguments))
    assert program.pool_sizes == {pool.size // 4 for pool in calls[0].arguments[0].cache.layers[0]}


@pytest.mark.parametrize(
    ("function", "donate", "has_copy"),
    [
        (lambda pool: pool.at[3].set(1), True, False),
        (lambda pool: pool.at[3].set(1), False, True),
        (lambda pool: pool.swapaxes(0, 1), True, True),
    ],
    ids=["in place", "not donated", "transposed"],
)
def test_analysis_finds_copies_of_the_pool(function, donate, has_copy):
    pool = jax.ShapeDtypeStruct((32, 32, 8), jnp.float32)
    compiled = jax.jit(function, donate_argnums=(0,) * donate).lower(pool).compile()
    analysis = ProgramAnalysis.from_compiled(compiled, {pool.size})
    assert bool(analysis.cache_copy_counts) == has_copy
    assert analysis.argument_bytes == 4 * pool.size


def test_missing_cuda_plugin_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jaxgen.JaxgenError, match=r"pip install 'jax\[cuda13\]'"):
        get_compile_only_devices(Hardware.from_name("h100"), 1)


def test_absent_tpu_is_rejected():
    with pytest.raises(jaxgen.JaxgenError, match="needs `--hardware` to name GPUs"):
        get_compile_only_devices(Hardware.from_name("v5e-8"), 8)
