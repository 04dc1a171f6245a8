"""The Hopper back end of `grouped_matmul`, in Pallas Mosaic GPU.

A block multiplies one tile of an expert's rows by one block of its outputs. TMA copies run several steps
ahead of `wgmma`. An unused tile reads nothing.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen.kernels.gpu.attention_kernel import WGMMA_ROWS
from jaxgen.kernels.grouped_matmul import UnfusedGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertGroups, ExpertWeight
from jaxgen.kernels.quantised import Quantised, quantise

_SWIZZLE_BYTES = 128  # A row of shared memory, which is also the depth of one step.
_BLOCK_OUTPUTS = 128
_STAGE_COUNT = 4
_MAX_BAND_TILES = 8


@dataclass(frozen=True)
class HopperGroupedMatmul(UnfusedGroupedMatmul):
    name = "Pallas Mosaic GPU (Hopper)"
    storage_dtypes = ("bfloat16",)
    width_multiple = _SWIZZLE_BYTES // 2
    interpret: bool = False

    def plan(self, chosen: Int[Array, "tokens chosen"], expert_count: int) -> ExpertGroups:
        return ExpertGroups.from_choices(chosen, expert_count, WGMMA_ROWS)

    def multiply(
        self, rows: Float[Array, "rows inputs"], weight: ExpertWeight, groups: ExpertGroups
    ) -> Float[Array, "rows outputs"]:
        kernel = functools.partial(_multiply_tiles, interpret=self.interpret)
        return jax.custom_batching.sequential_vmap(kernel)(rows, weight, groups.find_tile_experts())


@dataclass(frozen=True)
class HopperFp8GroupedMatmul(HopperGroupedMatmul):
    """Each row and each output has one scale, so both apply after the kernel."""

    name = "Pallas Mosaic GPU (Hopper, fp8)"
    storage_dtypes = ("float8_e4m3fn",)
    width_multiple = _SWIZZLE_BYTES

    def multiply(
        self, rows: Float[Array, "rows inputs"], weight: ExpertWeight, groups: ExpertGroups
    ) -> Float[Array, "rows outputs"]:
        assert isinstance(weight, Quantised)
        values, row_scales = quantise(rows, weight.values.dtype)
        outputs = super().multiply(values, weight.values, groups) * row_scales
        output_scales = weight.scales.squeeze(2)[groups.find_tile_experts()]
        return outputs * output_scales.repeat(WGMMA_ROWS, axis=0)


def _multiply_tiles(
    rows: Float[Array, "rows inputs"],
    weight: Float[Array, "experts outputs inputs"],
    tile_experts: Int[Array, "tiles"],
    *,
    interpret: bool,
) -> Float[Array, "rows outputs"]:
    expert_count, output_count, depth = weight.shape
    step_depth = _SWIZZLE_BYTES // weight.dtype.itemsize
    step_count = depth // step_depth
    block_outputs = _BLOCK_OUTPUTS // 2 if output_count % _BLOCK_OUTPUTS else _BLOCK_OUTPUTS
    # The tiles of a band run together, so those of one expert share its weights through the L2 cache.
    band_tiles = min(max(len(tile_experts) // expert_count, 1), _MAX_BAND_TILES)
    tile_experts = jnp.pad(tile_experts, (0, -len(tile_experts) % band_tiles), constant_values=-1)

    def run_grouped_matmul_block(
        row_ref: Any, weight_ref: Any, expert_ref: Any, output_ref: Any, *scratch: Any
    ) -> None:
        row_smem, weight_smem, output_smem, barriers = scratch
        band, block, tile_in_band = map(jax.lax.axis_index, ("band", "block", "tile"))
        tile = band * band_tiles + tile_in_band
        expert = expert_ref[tile]
        tile_rows, outputs = pl.ds(tile * WGMMA_ROWS, WGMMA_ROWS), pl.ds(block * block_outputs, block_outputs)

        def start_copies(step: Any, stage: Any) -> None:
            inputs, barrier = pl.ds(step * step_depth, step_depth), barriers.at[stage]
            plgpu.copy_gmem_to_smem(row_ref.at[tile_rows, inputs], row_smem.at[stage], barrier)
            plgpu.copy_gmem_to_smem(weight_ref.at[expert, outputs, inputs], weight_smem.at[stage], barrier)

        def run_step(accumulator: Any, step: Any) -> None:
            stage, refill_step = jax.lax.rem(step, jnp.int32(_STAGE_COUNT)), step + _STAGE_COUNT
            plgpu.barrier_wait(barriers.at[stage])
            plgpu.wgmma(accumulator, row_smem.at[stage], weight_smem.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)  # The stage is free only after this.
            pl.when(refill_step < step_count)(lambda: start_copies(refill_step, stage))

        def run_pipeline(accumulator: Any) -> Array:
            for step in range(min(_STAGE_COUNT, step_count)):
                start_copies(step, step)
            pl.loop(0, step_count)(lambda step: run_step(accumulator, step))
            return accumulator[...]

        @pl.when(expert >= 0)
        def _() -> None:
            sums = pl.run_scoped(run_pipeline, plgpu.ACC((WGMMA_ROWS, block_outputs), jnp.float32))
            output_smem[...] = sums.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(output_smem, output_ref.at[tile_rows, outputs])
            plgpu.wait_smem_to_gmem(0)

    def allocate_smem(dtype: DTypeLike, *shape: int) -> Any:
        tiling = plgpu.TilingTransform((8, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
        return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(_SWIZZLE_BYTES)))  # type: ignore[abstract]

    return plgpu.kernel(
        run_grouped_matmul_block,
        out_type=jax.ShapeDtypeStruct((len(rows), output_count), jnp.bfloat16),
        scratch_types=[
            allocate_smem(rows.dtype, _STAGE_COUNT, WGMMA_ROWS, step_depth),
            allocate_smem(weight.dtype, _STAGE_COUNT, block_outputs, step_depth),
            allocate_smem(jnp.bfloat16, WGMMA_ROWS, block_outputs),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGE_COUNT),
        ],
        grid=(len(tile_experts) // band_tiles, output_count // block_outputs, band_tiles),
        grid_names=("band", "block", "tile"),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(rows, weight, tile_experts)
