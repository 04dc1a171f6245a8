"""The few sizes that programs are compiled for."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.quantised import list_quantised_weights
from jaxgen.models.protocol import Model

MIN_CASCADE_TOKENS = 512  # Cascade attention adds a second kernel, which a short shared prefix cannot repay.
MIN_PREFILL_ROWS = 64
_MIN_BUFFER_LENGTH, _BUFFER_GROWTH = 1024, 8


@dataclass(frozen=True, kw_only=True)
class Buckets:
    batch_sizes: tuple[int, ...]  # The first is the one that speculates. Larger batches double the last.
    prefill_sizes: tuple[int, ...]
    shrinks_batches: bool = True  # Whether the last rows of a call move to a smaller batch.
    compiler_options: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)

    def divide(self, group_count: int) -> "Buckets":
        """Returns the sizes for each of a replica's attention groups, whose tokens share its matmuls."""
        return dataclasses.replace(
            self,
            batch_sizes=tuple(sorted({max(size // group_count, 1) for size in self.batch_sizes})),
            prefill_sizes=tuple(sorted({max(size // group_count, 64) for size in self.prefill_sizes})),
        )

    def get_batch_size(self, row_count: int) -> int:
        return _round_up_to_bucket(row_count, self.batch_sizes)

    def get_prefill_size(self, token_count: int) -> int:
        """Returns the next chunk's size. Past half of a large chunk, padding beats several small ones."""
        smallest, largest = self.prefill_sizes[0], self.prefill_sizes[-1]
        return smallest if 2 * token_count <= largest else largest

    def get_encoder_size(self, token_count: int) -> int:
        """Returns the size of a chunk whose tokens must run together."""
        return _round_up_to_bucket(token_count, self.prefill_sizes)


def _round_up_to_bucket(count: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= count), 1 << (count - 1).bit_length())


def get_buffer_length(token_count: int, limit: int) -> int:
    """Rounds a row's length up. The result also sets the block table's width."""
    length = _MIN_BUFFER_LENGTH
    while length < token_count:
        length *= _BUFFER_GROWTH
    return min(length, limit)


def count_prefill_rows(chunk_size: int) -> int:
    """Returns the most rows in one chunk."""
    return max(chunk_size // 32, MIN_PREFILL_ROWS)


_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_CPU_KERNELS = Buckets(
    batch_sizes=(8, 64, 256), prefill_sizes=(512,), shrinks_batches=False, compiler_options=_CPU_OPTIONS
)
# XLA's matmuls compute every padded token.
_CPU_XLA = Buckets(
    batch_sizes=(2, 8, 16, 32, 64, 128, 256), prefill_sizes=(64, 512), compiler_options=_CPU_OPTIONS
)
_ACCELERATOR = Buckets(batch_sizes=(8, 64, 128, 256, 512, 1024, 2048), prefill_sizes=(512, 4096))


def choose_buckets(model: Model, platform: str, kernels: Kernels) -> Buckets:
    if platform == "cpu":
        return _CPU_KERNELS if kernels.matmul.skips_padding else _CPU_XLA
    if platform != "gpu":
        return _ACCELERATOR
    # cuBLAS is as fast as Triton and compiles sooner, but only Triton fuses dequantisation. Merging two
    # matmuls would copy their weights in every step.
    is_dequantised = any(not weight.quantises_inputs for weight in list_quantised_weights(model))
    options = {"xla_gpu_enable_triton_gemm": is_dequantised, "xla_gpu_dot_merger_threshold_mb": 0}
    return dataclasses.replace(_ACCELERATOR, compiler_options=options)
