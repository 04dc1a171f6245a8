"""The reference `grouped_matmul`, in plain XLA, and the base of the accelerators' back ends."""

import abc
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen.kernels.grouped_matmul_interface import STORAGE_DTYPES, ExpertGroups, ExpertWeight, GroupedMatmul
from jaxgen.kernels.matmul import project
from jaxgen.kernels.operands import ACTIVATIONS, Projection

_MIN_TILE_SIZE, _MAX_TILE_SIZE = 8, 256


@dataclass(frozen=True)
class UnfusedGroupedMatmul(GroupedMatmul):
    """Leaves the gather and the activation to XLA."""

    @abc.abstractmethod
    def multiply(
        self, rows: Float[Array, "rows inputs"], weight: ExpertWeight, groups: ExpertGroups
    ) -> Float[Array, "rows outputs"]: ...

    def __call__(
        self,
        inputs: Float[Array, "tokens_or_rows inputs"],
        weight: ExpertWeight,
        groups: ExpertGroups,
        *,
        gate: ExpertWeight | None = None,
        activation: str = "silu",
        is_sorted: bool = False,
    ) -> Float[Array, "rows outputs"]:
        if weight.dtype == jnp.bfloat16:  # Halves the gather's traffic. float16 would overflow.
            inputs = inputs.astype(jnp.bfloat16)
        rows = inputs if is_sorted else groups.gather(inputs)
        outputs = self.multiply(rows, weight, groups).astype(jnp.float32)
        if gate is None:
            return outputs
        return ACTIVATIONS[activation](self.multiply(rows, gate, groups).astype(jnp.float32)) * outputs


@dataclass(frozen=True)
class XlaGroupedMatmul(UnfusedGroupedMatmul):
    """Loops over the used tiles. Except on a TPU, `lax.ragged_dot` multiplies by every expert."""

    name = "XLA"
    storage_dtypes = STORAGE_DTYPES

    def plan(self, chosen: Int[Array, "tokens chosen"], expert_count: int) -> ExpertGroups:
        mean_group_size = min(chosen.size // expert_count, len(chosen) - 1)
        tile_size = min(max(1 << mean_group_size.bit_length(), _MIN_TILE_SIZE), _MAX_TILE_SIZE)
        return ExpertGroups.from_choices(chosen, expert_count, tile_size)

    def multiply(
        self, rows: Float[Array, "rows inputs"], weight: ExpertWeight, groups: ExpertGroups
    ) -> Float[Array, "rows outputs"]:
        tiles = rows.reshape(-1, groups.tile_size, rows.shape[1])
        return _multiply_used_tiles(tiles, weight, groups.find_tile_experts()).reshape(len(rows), -1)


def _multiply_tiles(
    tiles: Float[Array, "tiles size inputs"],
    weight: ExpertWeight,
    tile_experts: Int[Array, "tiles"],
    tile_count: int | Int[Array, ""],
) -> Float[Array, "tiles size outputs"]:
    def multiply_tile(tile: Int[Array, ""], outputs: Array) -> Array:
        return outputs.at[tile].set(project(tiles[tile], Projection(weight[tile_experts[tile]])))

    outputs = jnp.zeros((*tiles.shape[:2], weight.shape[1]), jnp.float32)
    return jax.lax.fori_loop(0, tile_count, multiply_tile, outputs)


@jax.custom_jvp
def _multiply_used_tiles(tiles: Array, weight: ExpertWeight, tile_experts: Array) -> Array:
    return _multiply_tiles(tiles, weight, tile_experts, (tile_experts >= 0).sum())


@_multiply_used_tiles.defjvp
def _differentiate_all_tiles(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Reverse mode needs a static trip count."""
    tiles, weight, tile_experts = primals
    multiply = functools.partial(_multiply_tiles, tile_experts=tile_experts, tile_count=len(tiles))
    return jax.jvp(multiply, (tiles, weight), tangents[:2])
