"""The engine's programs, lowered for accelerators that are not present."""

import math
import re

import pytest
from jax.sharding import AbstractDevice

import jaxgen
from jaxgen.api.dry_run import DryRun
from jaxgen.api.model_plan import ModelPlan
from jaxgen.planning.hardware import Hardware
from jaxgen.settings.model import ModelOptions
from tests.planning.large_models import write_large_model
from tests.support import reference


def create_dry_run(directory, hardware_name, **options):
    hardware = Hardware.from_name(hardware_name)
    plan = ModelPlan(ModelOptions(model=directory, dtype="bfloat16", **options), hardware)
    device = AbstractDevice(
        device_kind=hardware.chip.device_kinds[0], num_cores=1, platform=hardware.platform
    )
    return plan, DryRun(plan, device)


@pytest.mark.parametrize("family", reference("families"))
def test_family_lowers_for_each_tpu_generation(checkpoint, family):
    directory = checkpoint(family)
    for hardware_name in ("v5e-1", "v6e-1", "tpu7x-1"):
        plan, dry_run = create_dry_run(directory, hardware_name)
        request = plan.builder.build_score_request(
            [5, 6], [7, 8], plan.builder.resolve_settings([], inherit=False).config, index=0
        )
        text = dry_run.find_scoring_programs([request])[-1].lower_for_platform("tpu").as_text()
        # The kernel takes no cross-attention, attention sinks or latent cache.
        is_supported = plan.abstract_model.spec.source_length is None and family not in (
            "gpt_oss",
            "deepseek_v3",
        )
        assert ("ragged_paged_attention_kernel" in text) == is_supported
        assert ("@gmm" in text) == any(layer.routing for layer in plan.abstract_model.arch.layers)


@pytest.mark.parametrize(
    ("hardware_name", "platform", "kernel_target"),
    [("v5e-16", "tpu", "tpu_custom_call"), ("8xh100", "cuda", "mosaic_gpu")],
)
def test_llama_70b_programs_fit_and_update_the_cache_in_place(
    tmp_path, tokenizer_directory, hardware_name, platform, kernel_target
):
    directory = write_large_model(tmp_path / "model", "llama-70b", tokenizer_directory)
    plan, dry_run = create_dry_run(directory, hardware_name)
    config = jaxgen.GenerationConfig(do_sample=True, top_p=0.9, repetition_penalty=1.1, max_new_tokens=2)
    requests = plan.builder.build_requests("a cup ", config, index=0, seed=0)
    _, decode = dry_run.find_generation_programs(requests)

    weights, state, *_ = decode.arguments
    pools = [pool for layer in state.cache.layers for pool in layer]
    weight_bytes, pool_bytes = (
        sum(2 * math.prod(array.sharding.shard_shape(array.shape)) for array in arrays)
        for arrays in (weights, pools)
    )
    hardware = plan.layout.hardware
    assert weight_bytes * plan.layout.replica_size == pytest.approx(2 * 70_553_706_496, rel=1e-3)
    assert pool_bytes * plan.layout.replica_size == 2 * sum(pool.size for pool in pools) // plan.layout.data
    assert 0.85 * hardware.device_bytes < weight_bytes + pool_bytes < hardware.device_bytes

    text = decode.lower_for_platform(platform).as_text()
    assert f"mhlo.num_partitions = {hardware.device_count}" in text and kernel_target in text
    pool_type = "x".join(map(str, pools[0].shape))
    donated = re.findall(rf"tensor<{pool_type}xbf16> {{[^%]*?(?:jax.buffer_donor|tf.aliasing_output)", text)
    assert len(donated) == len(pools)
