"""fp8 with a scale for each block, as in DeepSeek-V3 and Qwen3-FP8, or for the whole tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxgen.cache.spec import FP8
from jaxgen.checkpoints.formats.interface import (
    SCALE_DTYPES,
    Format,
    Scheme,
    TensorSpec,
    check_size,
    compile_module_patterns,
    get_field,
    is_in_block,
)
from jaxgen.checkpoints.tensors import StoredTensor


@dataclass(frozen=True, kw_only=True)
class BlockScheme(Scheme):
    """8-bit values in the weight's own shape. Blocks at the edges may be partial."""

    block_outputs: int | None  # None stands for all.
    is_layout_fixed = False

    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        return values_shape

    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        grid = -(-output_count // (self.block_outputs or output_count)), self.count_groups(input_count)
        dtypes = ("I8",) if self.value_dtype == np.int8 else ("F8_E4M3",)
        return {
            "values": TensorSpec((output_count, input_count), dtypes),
            "scales": TensorSpec(grid, (*SCALE_DTYPES, "F8_E8M0")),
            "zero_points": TensorSpec(grid, ("I8", *dtypes)),
        }

    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        return tensor.read_rows(start, stop)

    def unpack_scales(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        return stored[np.arange(output_count) // (self.block_outputs or output_count)]

    def unpack_zero_points(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        return self.unpack_scales(stored, output_count)


class Fp8Format(Format):
    # Despite its name, `scale_inv` multiplies the values too.
    tensor_names: ClassVar = {"values": ("{weight}",), "scales": ("{weight}_scale_inv", "{weight}_scale")}

    def __init__(self, fields: Mapping[str, Any]) -> None:
        get_field(fields, "fmt", ("e4m3",), "e4m3")
        get_field(fields, "expert_dtype", ("fp8",), "fp8")
        get_field(fields, "scale_fmt", ("float", "ue8m0"), "float")
        block_size = [check_size("weight_block_size", size) for size in fields.get("weight_block_size") or ()]
        block_outputs, group_size = block_size or (None, None)
        self._scheme = BlockScheme(
            value_dtype=np.dtype(FP8), group_size=group_size, block_outputs=block_outputs
        )
        self._ignored = compile_module_patterns(
            fields.get("modules_to_not_convert") or fields.get("ignored_layers")
        )

    def get_scheme(self, module: str, class_name: str) -> Scheme:
        return self._scheme

    def is_ignored(self, module: str, class_name: str) -> bool:
        return not is_in_block(module, class_name) or bool(self._ignored.search(module))
