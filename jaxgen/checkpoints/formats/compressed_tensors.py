"""compressed-tensors, which llm-compressor writes: fp8, int8 and int4 weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxgen.cache.spec import FP8
from jaxgen.checkpoints.formats.fp8 import BlockScheme
from jaxgen.checkpoints.formats.interface import (
    Format,
    Scheme,
    TensorSpec,
    check_size,
    get_field,
    reject_fields,
)
from jaxgen.checkpoints.formats.words import VALUE_DTYPES, WordScheme
from jaxgen.checkpoints.tensors import StoredTensor

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True, kw_only=True)
class PackedScheme(WordScheme, BlockScheme):
    """`values` are [outputs, words of inputs]. A row's own `zero_points` are [words of outputs, groups]."""

    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        output_count, word_count = values_shape
        return output_count, word_count * self.codes_per_word

    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        specs = super().get_specs(output_count, input_count)
        specs["values"] = TensorSpec((output_count, self.count_words(input_count)), ("I32",))
        specs["group_indices"] = TensorSpec((input_count,), ("I32", "I64"))
        if self._packs_zero_points:
            specs["zero_points"] = TensorSpec(
                (self.count_words(output_count), self.count_groups(input_count)), ("I32",)
            )
        return specs

    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        return self.convert_words(tensor.read_rows(start, stop))

    def unpack_zero_points(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        if self._packs_zero_points:
            return self.unpack_signed(stored.T).T[:output_count]
        return super().unpack_zero_points(stored, output_count)

    @property
    def _packs_zero_points(self) -> bool:
        return self.has_zero_points and self.block_outputs == 1


class CompressedTensorsFormat(Format):
    tensor_names: ClassVar = {
        "values": ("{weight}_packed", "{weight}"),
        "scales": ("{weight}_scale",),
        "zero_points": ("{weight}_zero_point",),
        "group_indices": ("{weight}_g_idx",),
    }

    def __init__(self, fields: Mapping[str, Any]) -> None:
        reject_fields(fields, "transform_config", "moe_sparsity_config")
        if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
            reject_fields(fields, "sparsity_config")
        schemes: dict[str, Scheme] = {}
        for group in (fields.get("config_groups") or {}).values():
            if group.get("weights"):
                scheme = _parse_scheme(
                    group["weights"], get_field(group, "format", _FORMATS, fields.get("format"))
                )
                schemes |= dict.fromkeys(group.get("targets"), scheme)
        # The library prefers a module's name to a pattern, and that to a class.
        targets = sorted(
            schemes, key=lambda key: (key in ("Linear", "Embedding"), key.startswith("re:"), key)
        )
        self._schemes = [(_compile_target(target), schemes[target]) for target in targets]
        self._ignored = list(map(_compile_target, fields.get("ignore") or ()))

    def get_scheme(self, module: str, class_name: str) -> Scheme | None:
        return next(
            (scheme for target, scheme in self._schemes if _is_match(target, module, class_name)), None
        )

    def is_ignored(self, module: str, class_name: str) -> bool:
        return any(_is_match(target, module, class_name) for target in self._ignored)


def _compile_target(target: str) -> re.Pattern[str] | str:
    return re.compile(target.removeprefix("re:")) if target.startswith("re:") else target


def _is_match(target: re.Pattern[str] | str, module: str, class_name: str) -> bool:
    return target in (module, class_name) if isinstance(target, str) else bool(target.match(module))


def _parse_scheme(weights: Mapping[str, Any], format_name: str) -> Scheme:
    reject_fields(weights, "dynamic", "sub_block_structure", "scale_block_structure")
    is_packed = format_name == "pack-quantized"
    is_integer = get_field(weights, "type", ("int",) if is_packed else ("int", "float"), "int") == "int"
    bit_count = get_field(weights, "num_bits", (4, 8) if is_integer else (8,), 8)
    is_symmetric = get_field(weights, "symmetric", (True, False) if is_integer else (True,), True)
    block_outputs = group_size = None
    match get_field(weights, "strategy", ("tensor", "channel", "group", "block")):
        case "channel":
            block_outputs = 1
        case "group":
            block_outputs, group_size = 1, check_size("group_size", weights.get("group_size"))
        case "block":
            block_outputs, group_size = (
                check_size("block_structure", size) for size in weights.get("block_structure", ())
            )
    # The other activation orders only change the order of quantising.
    orders = (None, False, "weight", "static", *((True, "group", "dynamic") if is_packed else ()))
    return (PackedScheme if is_packed else BlockScheme)(
        value_dtype=VALUE_DTYPES[bit_count] if is_packed else np.dtype(np.int8 if is_integer else FP8),
        group_size=group_size,
        block_outputs=block_outputs,
        has_zero_points=not is_symmetric,
        has_input_order=get_field(weights, "actorder", orders) in (True, "group", "dynamic"),
    )
