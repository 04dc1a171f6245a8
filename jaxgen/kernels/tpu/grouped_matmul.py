"""The TPU back end of `grouped_matmul`: JAX's megablox kernel (MegaBlocks, Gale et al., 2022)."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jaxtyping import Array, Float, Int

from jaxgen.kernels.grouped_matmul import UnfusedGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertGroups, ExpertWeight

_LANES = 128
# Two copies of each operand's tile and the accumulator take 7 MiB, of the 16 MiB that a kernel has on v5e.
_MAX_TILE_ROWS, _MAX_TILE_WIDTH = 256, 1024


@dataclass(frozen=True)
class MegabloxGroupedMatmul(UnfusedGroupedMatmul):
    """Groups need no padding: the kernel visits a tile once for each group in it."""

    name = "megablox"
    # It also takes float32, but has no option for the precision that the reference asks for.
    storage_dtypes = ("bfloat16",)
    interpret: bool = False

    def plan(self, chosen: Int[Array, "tokens chosen"], expert_count: int) -> ExpertGroups:
        """The kernel needs a whole number of tiles. Added rows belong to no group."""
        groups = super().plan(chosen, expert_count)
        row_count = len(groups.token_indices)
        padding = -row_count % _choose_tile_rows(row_count, expert_count)
        return groups.replace(
            token_indices=jnp.pad(groups.token_indices, (0, padding), constant_values=len(chosen)),
            row_indices=jnp.where(groups.row_indices < row_count, groups.row_indices, row_count + padding),
        )

    def multiply(
        self, rows: Float[Array, "rows inputs"], weight: ExpertWeight, groups: ExpertGroups
    ) -> Float[Array, "rows outputs"]:
        expert_count, output_count, depth = weight.shape
        tile_rows = _choose_tile_rows(len(rows), expert_count)
        kernel = functools.partial(
            megablox.gmm,
            preferred_element_type=jnp.bfloat16,
            tiling=(tile_rows, _choose_tile_width(depth), _choose_tile_width(output_count)),
            transpose_rhs=True,
            interpret=self.interpret,
        )
        # The grid's size is the number of visits. Keep it above 0 when no token chose this device's experts.
        sizes = groups.sizes.at[0].add(groups.sizes.sum() == 0)
        return jax.custom_batching.sequential_vmap(lambda *operands: kernel(*operands))(rows, weight, sizes)


def _choose_tile_rows(row_count: int, expert_count: int) -> int:
    """Padding `row_count` to a multiple of the result leaves the result as it is."""
    return _MAX_TILE_ROWS if row_count > (_MAX_TILE_ROWS * expert_count - _LANES) else _LANES


def _choose_tile_width(width: int) -> int:
    """A block must span its axis, or be a multiple of `_LANES`. The kernel masks a last, partial tile."""
    tile_count = -(-width // _MAX_TILE_WIDTH)
    return width if tile_count == 1 else -(-width // (tile_count * _LANES)) * _LANES
