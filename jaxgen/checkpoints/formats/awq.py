"""AWQ (Lin et al., 2023), as AutoAWQ packs it for its GEMM kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxgen.checkpoints.formats.gptq import GptqFormat, GptqScheme
from jaxgen.checkpoints.formats.interface import (
    Format,
    Scheme,
    TensorSpec,
    compile_module_patterns,
    get_field,
    get_group_size,
    is_in_block,
    reject_fields,
)
from jaxgen.checkpoints.tensors import StoredTensor
from jaxgen.kernels.quantised import CODES_PER_WORD, INT4_WORDS

_CODE_INDICES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where a word holds each of eight consecutive outputs.


@dataclass(frozen=True, kw_only=True)
class AwqScheme(GptqScheme):
    """As GPTQ, but `values` are [inputs, words of outputs], and a word's outputs are interleaved."""

    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        input_count, word_count = values_shape
        return word_count * CODES_PER_WORD, input_count

    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        values = TensorSpec((input_count, self.count_words(output_count)), ("I32",))
        return super().get_specs(output_count, input_count) | {"values": values}

    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        # Eight words of consecutive inputs are a square of codes. Swapping its blocks transposes it.
        stored = tensor.read().view(INT4_WORDS)
        words = [stored[index::CODES_PER_WORD].copy() for index in range(CODES_PER_WORD)]
        for distance, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            for index in (index for index in range(CODES_PER_WORD) if not index & distance):
                difference = (words[index] >> 4 * distance ^ words[index + distance]) & mask
                words[index] ^= difference << 4 * distance
                words[index + distance] ^= difference
        by_output = np.stack([words[index].T for index in _CODE_INDICES], axis=1)
        return by_output.reshape(-1, by_output.shape[-1])[start:stop]

    def unpack_zero_points(self, stored: np.ndarray, output_count: int) -> np.ndarray:
        by_word = self.unpack_signed(stored).reshape(*stored.shape, CODES_PER_WORD)
        return by_word[..., _CODE_INDICES].reshape(len(stored), -1).T


class AwqFormat(Format):
    tensor_names: ClassVar = GptqFormat.tensor_names

    def __init__(self, fields: Mapping[str, Any]) -> None:
        get_field(fields, "bits", (4,), 4)
        get_field(fields, "zero_point", (True,), True)
        for name in "version", "format", "checkpoint_format":
            get_field(fields, name, ("gemm",), "gemm")
        if fields.get("backend") == "llm-awq":  # It packs in another order.
            reject_fields(fields, "backend")
        self._scheme = AwqScheme(
            value_dtype=INT4_WORDS, group_size=get_group_size(fields), has_zero_points=True
        )
        self._ignored = compile_module_patterns(fields.get("modules_to_not_convert"))

    def get_scheme(self, module: str, class_name: str) -> Scheme:
        return self._scheme

    def is_ignored(self, module: str, class_name: str) -> bool:
        return not is_in_block(module, class_name) or bool(self._ignored.search(module))
