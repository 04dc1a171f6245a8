"""Integer codes packed into 32-bit words, which AWQ, GPTQ and compressed-tensors have in common."""

from dataclasses import dataclass

import numpy as np

from jaxgen.checkpoints.formats.interface import Scheme
from jaxgen.kernels.quantised import INT4_WORDS, unpack_words

VALUE_DTYPES: dict[int, np.dtype] = {4: INT4_WORDS, 8: np.dtype(np.int8)}  # By the bits of a code.


@dataclass(frozen=True, kw_only=True)
class WordScheme(Scheme):
    """A code is its signed value plus half of its range."""

    @property
    def bit_count(self) -> int:
        return 4 if self.value_dtype == INT4_WORDS else 8

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bit_count

    def count_words(self, code_count: int) -> int:
        return -(-code_count // self.codes_per_word)

    def convert_words(self, words: np.ndarray) -> np.ndarray:
        """Returns `Quantised.values` for words of consecutive inputs."""
        return words.view(INT4_WORDS) if self.bit_count == 4 else (words.view(np.uint8) ^ 0x80).view(np.int8)

    def unpack_signed(self, words: np.ndarray) -> np.ndarray:
        return unpack_words(words.view(np.int32), self.bit_count) - 2 ** (self.bit_count - 1)
