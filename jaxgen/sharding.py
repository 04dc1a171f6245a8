"""Sharding rules, the mesh that they give, and how logical axes map to its axes.

The user's `mesh.tensor` is the size of a replica. The rules factor it into three mesh axes, so that it can
exceed the model's key-value heads or experts while every weight is still split over the whole replica.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

_GROUP_AXES = ("expert_slice", "attention_group")
REPLICA_AXES = ("tensor", *_GROUP_AXES)

_LOGICAL_AXES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "fused": (),
    "tokens": ("data",),
    # Each attention group has pages of its own, and attends for the rows that they hold.
    "pages": ("data", *_GROUP_AXES),
    "heads": ("tensor",),
    "qkv_inputs": _GROUP_AXES,
    "out_inputs": REPLICA_AXES,
    "mlp": REPLICA_AXES,
    "vocab": (*_GROUP_AXES, "tensor"),  # In the order of "rows", so that one all-to-all converts.
    "experts": ("attention_group", "tensor"),
    "expert_mlp": ("expert_slice",),
    # Choosing a token needs a row's whole vocabulary, so there all devices split the rows instead.
    "rows": ("data", *_GROUP_AXES, "tensor"),
}


@dataclass(frozen=True)
class ShardingRules:
    """The sizes of the mesh axes. A replica is the product of the last three."""

    data: int = 1
    expert_slice: int = 1  # Slices of each expert's width, where there are more devices than experts.
    attention_group: int = 1  # Further groups, where there are more devices than key-value heads.
    tensor: int = 1  # The devices of an attention group, which split its heads.

    @property
    def abstract_mesh(self) -> AbstractMesh:
        sizes = dataclasses.asdict(self)
        return AbstractMesh(tuple(sizes.values()), tuple(sizes), (jax.sharding.AxisType.Auto,) * len(sizes))

    @property
    def group_count(self) -> int:
        """The attention groups of one replica."""
        return self.expert_slice * self.attention_group

    def create_mesh(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        """Arranges the first of `devices` so that a replica's devices are close to each other."""
        abstract, shape = self.abstract_mesh, (self.data, self.group_count * self.tensor)
        devices = (jax.devices() if devices is None else devices)[: abstract.size]
        arranged = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return Mesh(arranged.reshape(abstract.axis_sizes), abstract.axis_names)


def count_shards(mesh: Mesh | AbstractMesh, axis: str | None) -> int:
    """Returns the number of parts that a logical axis is split into."""
    return math.prod(mesh.shape[name] for name in _LOGICAL_AXES[axis])


def partition(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_LOGICAL_AXES[axis] or None for axis in axes))


def sharding(mesh: Mesh | AbstractMesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, partition(*axes))


def constrain[T](tree: T, mesh: Mesh, *axes: str | None) -> T:
    return jax.lax.with_sharding_constraint(tree, sharding(mesh, *axes))


def put[T](tree: T, mesh: Mesh | AbstractMesh, *axes: str | None) -> T:
    """Places host arrays on the mesh. Unlike `jax.device_put`, it never waits for another host."""
    if isinstance(mesh, AbstractMesh):  # A dry run has no devices, and needs only the shapes.
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, *axes)), tree
        )
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding(mesh, *axes), x.__getitem__), tree
    )


def to_host[T](tree: T, mesh: Mesh) -> T:
    """Waits for `tree` and copies it: a view of the device's memory would keep programs from reusing that."""
    if mesh.is_multi_process:
        tree = _replicate(tree, mesh)
    return jax.tree.map(np.array, jax.device_get(tree))


_replicate = jax.jit(constrain, static_argnames="mesh")
