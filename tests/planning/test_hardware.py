import os
import subprocess
import sys

import pytest
from jax.experimental.pallas import tpu as pltpu
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jaxgen import JaxgenError
from jaxgen.planning.allocator import set_gpu_memory_fraction
from jaxgen.planning.chips import CHIPS
from jaxgen.planning.hardware import Hardware


@pytest.mark.parametrize(
    ("name", "device_count", "host_count", "has_fp8"),
    [
        ("H100", 1, 1, True),
        ("16\u00d7h100", 16, 2, True),
        ("4xa100", 4, 1, False),
        ("l4", 1, 1, True),
        ("v5litepod-8", 8, 1, False),
        ("v6e-16", 16, 4, False),
        ("v5p-16", 8, 2, False),
        ("tpu7x-8", 8, 1, True),
        ("tpu7x-32", 32, 4, True),
    ],
)
def test_name_gives_devices_and_hosts(name, device_count, host_count, has_fp8):
    hardware = Hardware.from_name(name)
    assert (hardware.device_count, hardware.host_count, hardware.has_fp8) == (
        device_count,
        host_count,
        has_fp8,
    )


@pytest.mark.parametrize("name", ["v9-8", "0xh100", "12xh100", "v5e-10", "v5e", "v5e-" + "9" * 30, ""])
def test_invalid_name_is_rejected(name):
    with pytest.raises(JaxgenError, match=f"`hardware`.*'{name}'"):
        Hardware.from_name(name)


@pytest.mark.parametrize(
    "chip", [chip for chip in CHIPS.values() if chip.platform == "tpu"], ids=lambda chip: chip.name
)
def test_tpu_limits_match_pallas(chip):
    version, core_count = (
        pltpu.ChipVersion(Hardware.from_name(f"{chip.name}-8").tpu_version),
        chip.cores_per_device,
    )
    core = pltpu.get_tpu_info_for_chip(version, core_count)
    assert chip.memory_gib * 2**30 == pytest.approx(core.hbm_capacity_bytes * core_count, rel=0.02)
    assert chip.bf16_teraflops * 1e12 == pytest.approx(core.bf16_ops_per_second * core_count, rel=0.02)
    bandwidth = core.mem_bw_bytes_per_second * core_count
    if chip.name != "v5p":  # Google publishes 2,765 GB/s, and Pallas has 2,460.
        assert chip.gigabytes_per_second * 1e9 == pytest.approx(bandwidth, rel=0.03)


def get_clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("XLA_") or "CLIENT" not in name
    }


def test_import_raises_gpu_memory_fraction_and_starts_no_back_end():
    program = (
        "import jaxgen, jax._src.xla_bridge as bridge, jaxlib.xla_client as client\n"
        "fraction = client.generate_pjrt_gpu_plugin_options()['memory_fraction']\n"
        "jaxgen.load\n"
        "print(bridge.backends_are_initialized(), fraction)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=get_clean_environment(), text=True)
    is_started, fraction = output.split()
    assert is_started == "False" and 0.9 < float(fraction) < 1


@pytest.mark.parametrize(
    "variable",
    [
        {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"},
        {"XLA_CLIENT_MEM_FRACTION": "0.3"},
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
    ],
)
def test_user_allocator_settings_are_kept(monkeypatch, variable):
    monkeypatch.setattr(os, "environ", get_clean_environment() | variable)
    expected = generate_pjrt_gpu_plugin_options()
    set_gpu_memory_fraction()
    assert generate_pjrt_gpu_plugin_options() == expected
