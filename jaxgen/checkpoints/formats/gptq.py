"""GPTQ (Frantar et al., 2022), as AutoGPTQ and GPTQModel pack it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxgen.checkpoints.formats.interface import (
    SCALE_DTYPES,
    Format,
    Scheme,
    TensorSpec,
    compile_module_patterns,
    get_field,
    get_group_size,
    is_in_block,
    reject_fields,
)
from jaxgen.checkpoints.formats.words import VALUE_DTYPES, WordScheme
from jaxgen.checkpoints.tensors import StoredTensor


@dataclass(frozen=True, kw_only=True)
class GptqScheme(WordScheme):
    """`values` are [words of inputs, outputs], and `zero_points` [groups, words of outputs]."""

    is_version_1: bool = False  # It subtracted 1 from each zero point, in one operation on the whole word.
    is_row_major = False

    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        word_count, output_count = values_shape
        return output_count, word_count * self.codes_per_word

    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        group_count = self.count_groups(input_count)
        return {
            "values": TensorSpec((self.count_words(input_count), output_count), ("I32",)),
            "scales": TensorSpec((group_count, output_count), SCALE_DTYPES),
            "zero_points": TensorSpec((group_count, self.count_words(output_count)), ("I32",)),
            "group_indices": TensorSpec((input_count,), ("I32", "I64")),
        }

    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        return self.convert_words(np.ascontiguousarray(tensor.read()[:, start:stop].T))

    def unpack_scales(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        return stored.T

    def unpack_zero_points(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        ones = sum(1 << shift for shift in range(0, 32, self.bit_count)) if self.is_version_1 else 0
        return self.unpack_signed(stored.view(np.uint32) + ones).T[:output_count]


class GptqFormat(Format):
    tensor_names: ClassVar = {
        "values": ("{module}.qweight",),
        "scales": ("{module}.scales",),
        "zero_points": ("{module}.qzeros",),
        "group_indices": ("{module}.g_idx",),
    }

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._default, self._has_head = _parse_scheme(fields), fields.get("lm_head")
        # The first pattern of `dynamic` that matches a module overrides fields, or with `-:` excludes it.
        self._overrides = {
            re.compile(re.sub("^[+-]:", "", pattern)): (
                None if pattern.startswith("-:") else _parse_scheme({**fields, **changes})
            )
            for pattern, changes in (fields.get("dynamic") or {}).items()
        }
        groups = fields.get("modules_in_block_to_quantize") or [[".*"]]
        self._included = compile_module_patterns(name for group in groups for name in group)

    def get_scheme(self, module: str, class_name: str) -> Scheme | None:
        return next((scheme for key, scheme in self._overrides.items() if key.match(module)), self._default)

    def is_ignored(self, module: str, class_name: str) -> bool:
        if self.get_scheme(module, class_name) is None:
            return True
        if is_in_block(module, class_name):
            return not self._included.search(module)
        return not (class_name == "Linear" and self._has_head)


def _parse_scheme(fields: Mapping[str, Any]) -> GptqScheme:
    reject_fields(fields, "is_marlin_format", "rotation", "adapter")
    get_field(fields, "pack_dtype", ("int32",), "int32")
    versions = ("gptq", "gptq_v2")
    version = get_field(fields, "checkpoint_format", versions, get_field(fields, "format", versions, "gptq"))
    group_size = get_group_size(fields)
    return GptqScheme(
        value_dtype=VALUE_DTYPES[get_field(fields, "bits", tuple(VALUE_DTYPES))],
        group_size=group_size,
        has_zero_points=not fields.get("sym", True),
        has_input_order=bool(group_size and fields.get("desc_act") and not fields.get("static_groups")),
        is_version_1=version == "gptq",
    )
