"""The local devices, or those of a named machine."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
import psutil
from jax.sharding import Mesh

from jaxgen.errors import JaxgenError
from jaxgen.planning.allocator import ALLOCATOR_FRACTION
from jaxgen.planning.chips import CHIPS, Chip

_TPU_ALIASES = {"v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}


@dataclass(frozen=True)
class Hardware:
    platform: str
    device_count: int
    host_count: int
    device_bytes: int  # What JAX can allocate on each device.
    chip: Chip | None = None  # None for a CPU, or an accelerator that is not in `CHIPS`.
    compute_capability: float | None = None  # Of an NVIDIA GPU.

    @classmethod
    def detect_local(cls) -> Self:
        device = jax.local_devices()[0]
        chip = next((chip for chip in CHIPS.values() if device.device_kind in chip.device_kinds), None)
        is_nvidia = re.fullmatch(r"\d+\.\d+", capability := getattr(device, "compute_capability", ""))
        counts = jax.device_count(), jax.process_count()
        return cls(
            device.platform,
            *counts,
            get_device_memory(device),
            chip,
            float(capability) if is_nvidia else None,
        )

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parses a name such as `v5e-256` or `8xh100`."""
        chip, count = _parse_hardware_name(name)
        # A v5e or v6e slice of 8 chips is one host, though larger slices have 4 chips on each host.
        is_one_host = count <= 8 and chip.cores_per_device == 1
        host_count = 1 if is_one_host else math.ceil(count / chip.devices_per_host)
        if host_count > 1 and count % chip.devices_per_host:
            raise JaxgenError(
                f"`hardware` {name!r} has {count} devices, which do not fill hosts of "
                f"{chip.devices_per_host}."
            )
        device_bytes = int(chip.memory_gib * 2**30 * ALLOCATOR_FRACTION)
        return cls(chip.platform, count, host_count, device_bytes, chip, chip.compute_capability)

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability == 9.0

    @property
    def has_fp8(self) -> bool:
        """Whether the matrix units multiply float8_e4m3fn operands."""
        return (self.compute_capability or 0) >= 8.9 or bool(self.chip and self.chip.fp8_teraflops)

    @property
    def tpu_version(self) -> str | None:
        """As a value of Pallas's `ChipVersion`."""
        return self.chip.name.removeprefix("tpu") if self.chip and self.platform == "tpu" else None

    def __str__(self) -> str:
        kind = self.platform.upper() + (f" {self.chip.name}" if self.chip else "")
        devices = f"{self.device_count} {kind} device{'s' * (self.device_count > 1)}"
        return f"{devices} on {self.host_count} host{'s' * (self.host_count > 1)}"


def _parse_hardware_name(name: str) -> tuple[Chip, int]:
    """Returns the chip, and the number of JAX devices."""
    tpus, gpus = (
        {key: chip for key, chip in CHIPS.items() if chip.platform == platform} for platform in ("tpu", "gpu")
    )
    match = re.fullmatch(r"(?:tpu-?)?(\w+)-([1-9]\d{0,4})", name.lower())
    if match and (chip := tpus.get(_TPU_ALIASES.get(match[1], match[1]))):
        return chip, math.ceil(int(match[2]) / chip.cores_per_device)
    match = re.fullmatch(r"(?:([1-9]\d{0,4}) ?[x\u00d7*] ?)?([\w-]+)", name.lower())
    if match and (chip := gpus.get(match[2])):
        return chip, int(match[1] or 1)
    raise JaxgenError(
        f"`hardware` must be a TPU slice as in v5e-256 ({', '.join(tpus)}) or GPUs as in 8xh100 "
        f"({', '.join(gpus)}), got {name!r}."
    )


def get_device_memory(device: jax.Device) -> int:
    if device.platform != "cpu":
        return device.memory_stats()["bytes_limit"]
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    host = min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)
    # CPU devices share the host's memory with each other and with everything else.
    return int(0.8 * host) // jax.local_device_count(backend="cpu")


def get_free_memory(mesh: Mesh) -> float:
    """Returns the bytes that each device can still allocate."""
    if mesh.is_multi_process:  # Hosts that step together could disagree on it.
        return math.inf
    if mesh.devices.flat[0].platform != "cpu":
        statistics = (device.memory_stats() for device in mesh.devices.flat)
        return min(device["bytes_limit"] - device["bytes_in_use"] for device in statistics)
    # Unused pages take no memory, but they count against `ulimit -v`. Half is left for the threads' arenas.
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return (limit - process.memory_info().vms) / (2 * mesh.size) if limit > 0 else math.inf
