"""Accelerators' published limits. Each figure is for one JAX device, and FLOP/s are without sparsity."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    platform: str
    device_kinds: tuple[str, ...]  # Values of `jax.Device.device_kind`.
    memory_gib: float
    gigabytes_per_second: float
    bf16_teraflops: float
    fp8_teraflops: float | None = None  # With float8_e4m3fn operands.
    compute_capability: float | None = None
    cores_per_device: int = 1  # What the number in a TPU slice's name counts.
    devices_per_host: int = 8  # In a cluster of several hosts.


# A GPU's memory is what its driver reports, which is less than the nominal size.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("l4", "gpu", ("NVIDIA L4",), 22, 300, 121, 242, 8.9),
        Chip("l40s", "gpu", ("NVIDIA L40S",), 44, 864, 362, 733, 8.9),
        Chip("a100-40gb", "gpu", ("NVIDIA A100-SXM4-40GB",), 39, 1555, 312, None, 8.0),
        Chip("a100", "gpu", ("NVIDIA A100-SXM4-80GB",), 79, 2039, 312, None, 8.0),
        Chip("h100", "gpu", ("NVIDIA H100 80GB HBM3",), 79, 3350, 989, 1979, 9.0),
        Chip("h200", "gpu", ("NVIDIA H200 141GB HBM3e", "NVIDIA H200"), 139, 4800, 989, 1979, 9.0),
        Chip("b200", "gpu", ("NVIDIA B200",), 178, 8000, 2250, 4500, 10.0),
        # JAX joins the two cores of a v4 or v5p chip into one device.
        Chip("v4", "tpu", ("TPU v4",), 32, 1200, 275, cores_per_device=2, devices_per_host=4),
        Chip("v5e", "tpu", ("TPU v5 lite", "TPU v5e"), 16, 819, 197, devices_per_host=4),
        Chip("v5p", "tpu", ("TPU v5", "TPU v5p"), 95, 2765, 459, cores_per_device=2, devices_per_host=4),
        Chip("v6e", "tpu", ("TPU v6 lite", "TPU v6e"), 32, 1638, 918, devices_per_host=4),
        # Each of a chip's two cores is a device, with half of its memory, bandwidth and FLOP/s.
        Chip("tpu7x", "tpu", ("TPU7x",), 192 / 2, 7380 / 2, 2307 / 2, 4614 / 2),
    )
}
