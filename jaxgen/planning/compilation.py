"""Compiles for a GPU that is not present, and inspects the optimised HLO."""

import collections
import importlib.util
import math
import mmap
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
from jax.experimental import topologies

from jaxgen.errors import JaxgenError
from jaxgen.planning.chips import CHIPS, Chip
from jaxgen.planning.hardware import Hardware

_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?\S+ = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<rest>.*)", re.MULTILINE
)
_COPY_OPCODES = ("copy", "copy-start", "transpose")
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?")


def get_compile_only_devices(hardware: Hardware, device_count: int) -> Sequence[jax.Device]:
    """Returns devices that XLA can compile for, though nothing can run on them."""
    chip = hardware.chip
    if chip is None or chip.platform != "gpu":
        raise JaxgenError(f"`--compile` needs `--hardware` to name GPUs, or to be omitted, got {hardware}.")
    # With no allocator to ask, XLA assumes 80% of the described memory, and rematerialises to fit in it.
    target_config = re.sub(
        r"device_memory_size: \d+",
        f"device_memory_size: {hardware.device_bytes * 5 // 4}",
        _read_target_config(chip),
    )
    host_size = min(device_count, chip.devices_per_host)
    topology = f"1x{device_count // host_size}x{host_size}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=target_config, topology=topology
    ).devices


def _read_target_config(chip: Chip) -> str:
    """XLA's CUDA plugin embeds the descriptions of several GPUs as C strings, with no API to read them."""
    package = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec("jax_plugins.xla_cuda13")
    if not package or not package.origin:
        raise JaxgenError(
            f"`--compile` for {chip.name} needs XLA's CUDA compiler, though no GPU. Install it with "
            "`pip install 'jax[cuda13]'` (5 GB)."
        )
    with (
        Path(package.origin).with_name("xla_cuda_plugin.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):

        def find_description(chip: Chip) -> int:
            return library.find(f'device_description_str: "{chip.device_kinds[0]}"'.encode(), 0)

        if (offset := find_description(chip)) < 0:
            known = [name for name, other in CHIPS.items() if find_description(other) >= 0]
            raise JaxgenError(
                f"`--compile` has no description of {chip.name}. XLA's plugin describes: {', '.join(known)}."
            )
        return library[library.rfind(b"gpu_device_info {", 0, offset) : library.find(b"\0", offset)].decode()


@dataclass(frozen=True)
class ProgramAnalysis:
    """Counts are of instructions in the HLO. Bytes are for one device."""

    kernel_counts: dict[str, int]
    collective_counts: dict[str, int]
    cache_copy_counts: dict[str, int]  # By opcode.
    argument_bytes: int
    temporary_bytes: int
    output_bytes: int  # Of outputs that do not reuse a donated argument.

    @classmethod
    def from_compiled(cls, compiled: jax.stages.Compiled, pool_sizes: Collection[int]) -> Self:
        """`pool_sizes` are the element counts of one device's KV cache arrays."""
        kernels, collectives, copies = (collections.Counter[str]() for _ in range(3))
        for instruction in _INSTRUCTION.finditer(compiled.as_text() or ""):
            opcode = instruction["opcode"]
            if opcode == "custom-call":
                kernels[_get_kernel_name(instruction["rest"])] += 1
            elif collective := _COLLECTIVE.fullmatch(opcode):
                collectives[collective[1]] += 1
            elif opcode in _COPY_OPCODES and _count_elements(instruction["type"]) in pool_sizes:
                copies[opcode] += 1
        memory = compiled.memory_analysis()
        assert memory
        return cls(
            dict(kernels),
            dict(collectives),
            dict(copies),
            memory.argument_size_in_bytes,
            memory.temp_size_in_bytes,
            memory.output_size_in_bytes - memory.alias_size_in_bytes,
        )

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.temporary_bytes + self.output_bytes


def _get_kernel_name(attributes: str) -> str:
    """Every Pallas kernel has the same call target. Its own name is the operation's innermost scope."""
    target = attributes.partition('custom_call_target="')[2].partition('"')[0]
    scope = re.search(r'op_name="[^"]*?(\w+)/\w+"', attributes) if target.startswith("mosaic") else None
    return f"{scope[1]} ({target})" if scope else target


def _count_elements(array_type: str) -> int:
    """Takes a type such as `bf16[8,64]{1,0}`. Of a tuple, it reads the first array."""
    return math.prod(map(int, re.findall(r"\d+", array_type.partition("[")[2].partition("]")[0])))
