"""MXFP4 (OCP Microscaling Formats, 2023), as gpt-oss stores its experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxgen.checkpoints.formats.interface import Format, Scheme, TensorSpec, compile_module_patterns
from jaxgen.checkpoints.tensors import StoredTensor
from jaxgen.kernels.quantised import FP4_WORDS

_GROUP_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Mxfp4Scheme(Scheme):
    """A group is 16 bytes of E2M1 codes. Its scale is a power of two, stored as the biased exponent."""

    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        *output_shape, group_count, _ = values_shape
        return *output_shape, group_count * _GROUP_SIZE

    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        grid = output_count, self.count_groups(input_count)
        return {"values": TensorSpec((*grid, _GROUP_SIZE // 2), ("U8",)), "scales": TensorSpec(grid, ("U8",))}

    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        return tensor.read_rows(start, stop).reshape(stop - start, -1).view(FP4_WORDS)

    def unpack_scales(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        return stored.view(jnp.float8_e8m0fnu)


class Mxfp4Format(Format):
    tensor_names: ClassVar = {"values": ("{weight}_blocks",), "scales": ("{weight}_scales",)}

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._ignored = compile_module_patterns(fields.get("modules_to_not_convert"))

    def get_scheme(self, module: str, class_name: str) -> Scheme:
        return Mxfp4Scheme(value_dtype=FP4_WORDS, group_size=_GROUP_SIZE, scale_dtype=np.dtype(jnp.bfloat16))

    def is_ignored(self, module: str, class_name: str) -> bool:
        return ".experts." not in module or bool(self._ignored.search(module))
