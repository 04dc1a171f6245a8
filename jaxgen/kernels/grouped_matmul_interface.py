"""What a back end of `grouped_matmul` implements, and the sorting of tokens by expert that it takes."""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxgen.kernels.quantised import Quantised

type ExpertWeight = Float[Array, "experts outputs inputs"] | Quantised

STORAGE_DTYPES = ("bfloat16", "float32", "float16", "int8", "float8_e4m3fn", "int4", "float4_e2m1fn")


class ExpertShape(NamedTuple):
    """One expert's share of one device."""

    embed: int
    width: int
    storage_dtype: jnp.dtype
    group_size: int | None = None  # This and the rest describe quantised weights.
    has_zero_points: bool = False
    quantises_inputs: bool = False

    @classmethod
    def from_weight(cls, up: ExpertWeight) -> Self:
        _, width, embed = up.shape
        if not isinstance(up, Quantised):
            return cls(embed, width, up.dtype)
        return cls(
            embed, width, up.code_dtype, up.group_size, up.zero_points is not None, up.quantises_inputs
        )


class ExpertGroups(struct.PyTreeNode):
    """A row for each pair of a token and an expert that it chose, sorted by expert.

    Each expert's group of rows starts at a multiple of `tile_size`. The other rows are padding.
    """

    sizes: Int[Array, "experts"]
    token_indices: Int[Array, "rows"]  # Past the tokens for a padding row.
    row_indices: Int[Array, "tokens chosen"]  # Past the rows for a choice that is in no group.
    tile_size: int = struct.field(pytree_node=False)

    @classmethod
    def from_choices(cls, chosen: Int[Array, "tokens chosen"], expert_count: int, tile_size: int) -> Self:
        """A token chooses distinct experts. A choice outside `range(expert_count)` gets no row."""
        token_count, choice_count = chosen.shape
        max_live_rows = token_count * min(choice_count, expert_count)
        max_padding_rows = min(expert_count, max_live_rows) * (tile_size - 1)
        row_count = (max_live_rows + max_padding_rows) // tile_size * tile_size

        experts = jnp.where((chosen >= 0) & (chosen < expert_count), chosen, expert_count).ravel()
        sizes = jnp.bincount(experts, length=expert_count).astype(jnp.int32)
        indices = jnp.arange(len(experts))
        sorted_experts, order = jax.lax.sort_key_val(experts, indices)
        padding = -sizes % tile_size
        offsets = jnp.append(padding.cumsum() - padding, row_count)
        rows = indices + offsets[sorted_experts]
        token_indices = jnp.full(row_count, token_count).at[rows].set(order // choice_count, mode="drop")
        row_indices = indices.at[order].set(rows, unique_indices=True).reshape(chosen.shape)
        return cls(sizes, token_indices, row_indices, tile_size)

    def find_tile_experts(self) -> Int[Array, "tiles"]:
        """Returns each tile's expert. Unused tiles come last, and get -1."""
        tile_ends = (-(-self.sizes // self.tile_size)).cumsum()
        tiles = jnp.arange(len(self.token_indices) // self.tile_size)
        return jnp.where(tiles < tile_ends[-1], (tiles[:, None] >= tile_ends).sum(axis=1), -1)

    def gather(self, by_token: Float[Array, "tokens width"]) -> Float[Array, "rows width"]:
        return by_token.at[self.token_indices].get(mode="fill", fill_value=0)

    def scatter(self, by_row: Float[Array, "rows width"]) -> Float[Array, "tokens chosen width"]:
        """A choice that is in no group gets zeros."""
        return by_row.at[self.row_indices].get(mode="fill", fill_value=0)


@dataclass(frozen=True)
class GroupedMatmul(abc.ABC):
    """Multiplies each group of rows by its expert's weights. The methods see one device's experts."""

    name: ClassVar[str]
    storage_dtypes: ClassVar[tuple[str, ...]]
    width_multiple: ClassVar[int] = 1

    def find_unsupported_feature(self, shape: ExpertShape) -> str | None:
        """Returns why this back end cannot run experts of `shape`, or None if it can."""
        if shape.storage_dtype.name not in self.storage_dtypes:
            return f"the kernel needs {' or '.join(self.storage_dtypes)} weights, not {shape.storage_dtype}"
        if shape.embed % self.width_multiple or shape.width % self.width_multiple:
            return (
                "the kernel needs `hidden_size` and an expert's width on a device to be multiples of "
                f"{self.width_multiple}, not {shape.embed} and {shape.width}"
            )
        return None

    def plan(self, chosen: Int[Array, "tokens chosen"], expert_count: int) -> ExpertGroups:
        """Sorts the choices into this back end's layout, once for all matmuls of a layer."""
        return ExpertGroups.from_choices(chosen, expert_count, tile_size=1)

    @abc.abstractmethod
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
        """Returns `weight[expert] @ x` for each row, times `activation(gate[expert] @ x)` if `gate` is given.

        x is the row's token in `inputs`, or the row itself if `is_sorted`. Padding rows are undefined.
        """
