"""Chooses the mesh and the sharding rules for a model on some hardware."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax
from jax.sharding import Mesh

from jaxgen.errors import JaxgenError, suggest
from jaxgen.models.parameters import count_weight_bytes, list_axis_sizes
from jaxgen.models.protocol import Model
from jaxgen.planning.hardware import Hardware
from jaxgen.sharding import ShardingRules, count_shards

_USER_AXES = ("data", "tensor")
_AXIS_DESCRIPTIONS = {
    "vocab": "padded vocabulary",
    "mlp": "MLP width",
    "expert_mlp": "expert width",
    "qkv_inputs": "hidden size",
    "out_inputs": "attention width",
}

type AxisSizes = set[tuple[str, int]]


@dataclass(frozen=True)
class Layout:
    """A model's mesh over all hosts."""

    hardware: Hardware
    rules: ShardingRules

    @classmethod
    def choose(cls, model: Model, hardware: Hardware, sizes: Mapping[str, int] | None) -> Self:
        """The user's mesh, or else replicas of the smallest copy that leaves half of memory for the cache."""
        axis_sizes, device_count = list_axis_sizes(model), hardware.device_count
        host_size = device_count // hardware.host_count
        valid_sizes = [
            size
            for size in range(1, device_count + 1)
            if device_count % size == 0
            and not (size % host_size and host_size % size)
            and not _find_indivisible_axis(axis_sizes, size)
        ]
        if sizes is None:
            min_size = 2 * count_weight_bytes(model) / hardware.device_bytes
            tensor = next((size for size in valid_sizes if size >= min_size), valid_sizes[-1])
            return cls(hardware, _choose_rules(axis_sizes, device_count // tensor, tensor))

        _check_mesh_sizes(sizes, device_count)
        tensor = sizes.get("tensor", 1)
        data = sizes.get("data", device_count // tensor)
        advice = f"On {device_count} devices it can be: {', '.join(map(str, valid_sizes))}."
        if problem := _find_indivisible_axis(axis_sizes, tensor):
            raise JaxgenError(
                f"`mesh.tensor` is {tensor}, which cannot split the model's {problem}. {advice}"
            )
        if hardware.host_count > 1 and (data * tensor != device_count or tensor not in valid_sizes):
            raise JaxgenError(
                f"On several hosts `mesh` {dict(sizes)} must use all devices, and `tensor` must divide or be "
                f"a multiple of a host's {host_size}. {advice}"
            )
        return cls(hardware, _choose_rules(axis_sizes, data, tensor))

    @property
    def data(self) -> int:
        return self.rules.data

    @property
    def replica_size(self) -> int:
        """The devices of one replica: the user's `mesh.tensor`."""
        return self.rules.group_count * self.rules.tensor

    @property
    def hosts_per_replica(self) -> int:
        return max(self.replica_size * self.hardware.host_count // self.hardware.device_count, 1)

    @property
    def local_rules(self) -> ShardingRules:
        """The rules for only those replicas that this host takes part in."""
        return dataclasses.replace(
            self.rules, data=self.data * self.hosts_per_replica // self.hardware.host_count
        )

    def create_local_mesh(self) -> Mesh:
        """Returns a mesh of this host's devices, or of the hosts that share a replica with it."""
        span = self.hosts_per_replica
        return self.local_rules.create_mesh(
            [
                device
                for device in jax.devices()
                if device.process_index // span == jax.process_index() // span
            ]
        )


def _choose_rules(axis_sizes: AxisSizes, data: int, replica_size: int) -> ShardingRules:
    """Splits experts and then heads over as many of a replica's devices as their counts allow."""

    def find_common_divisor(axis: str, limit: int) -> int:
        return math.gcd(limit, *(size for name, size in axis_sizes if name == axis))

    expert_shards = find_common_divisor("experts", replica_size)
    head_shards = find_common_divisor("heads", expert_shards)
    return ShardingRules(data, replica_size // expert_shards, expert_shards // head_shards, head_shards)


def _find_indivisible_axis(axis_sizes: AxisSizes, replica_size: int) -> str | None:
    mesh = _choose_rules(axis_sizes, 1, replica_size).abstract_mesh
    indivisible = (
        f"{_AXIS_DESCRIPTIONS[axis]} of {size}"
        for axis, size in axis_sizes
        if size % count_shards(mesh, axis)
    )
    return min(indivisible, default=None)


def _check_mesh_sizes(sizes: Mapping[str, int], device_count: int) -> None:
    for axis in sizes:
        if axis not in _USER_AXES:
            raise JaxgenError(f"`mesh` has no axis `{axis}`.{suggest(axis, _USER_AXES)}")
    if (count := math.prod(sizes.values())) > device_count:
        raise JaxgenError(f"`mesh` {dict(sizes)} needs {count} devices, but there are {device_count}.")
