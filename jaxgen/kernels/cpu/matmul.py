"""The CPU back ends of `matmul` and `grouped_matmul`. They share one kernel."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.paged import round_up
from jaxgen.kernels.cpu import four_bit, int8, segments
from jaxgen.kernels.cpu import matmul_kernel as kernel
from jaxgen.kernels.cpu.compiler import HAS_AVX2, HAS_AVX512, HAS_BF16_DOT
from jaxgen.kernels.cpu.elementwise import ACTIVATION_IDS
from jaxgen.kernels.cpu.ffi import call_kernel
from jaxgen.kernels.cpu.logsumexp_kernel import LogsumexpBuffers, run_logsumexp
from jaxgen.kernels.cpu.simd import LANES
from jaxgen.kernels.cpu.thread_pool import THREAD_COUNT
from jaxgen.kernels.grouped_matmul_interface import (
    STORAGE_DTYPES,
    ExpertGroups,
    ExpertShape,
    ExpertWeight,
    GroupedMatmul,
)
from jaxgen.kernels.interface import Matmul
from jaxgen.kernels.matmul import compose_matmul, project
from jaxgen.kernels.operands import Normalisation, Projection
from jaxgen.kernels.quantised import Quantised, split_input_order

_INSTRUCTION_SET = "AVX-512" if HAS_AVX512 else "AVX2" if HAS_AVX2 else "portable vectors"
BACKEND_NAME = f"Numba ({_INSTRUCTION_SET}{' with bf16' * HAS_BF16_DOT})"
_NO_INDICES = np.zeros(0, np.int32)

type Matrix = Array | np.ndarray


@dataclass(frozen=True)
class NumbaMatmul(Matmul):
    """For weights on a single device."""

    name = BACKEND_NAME
    skips_padding = True

    def __call__(
        self,
        inputs: Float[Array, "tokens inputs"],
        projection: Projection,
        is_live: Bool[Array, "tokens"],
        *,
        norm: Normalisation | None = None,
        gate: Projection | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *outputs"] | None = None,
    ) -> Float[Array, "tokens *outputs"]:
        projections = [projection, gate] if gate else [projection]
        if _can_fuse(projections) and not any(find_unsupported_weight(weight) for weight, _ in projections):
            outputs = _run_kernel(inputs, projection, is_live, gate, activation, norm=norm, residual=residual)
            return outputs.reshape(len(inputs), *projection.weight.shape[:-1])

        def project_unfused(inputs: Array, projection: Projection) -> Array:
            if find_unsupported_weight(projection.weight):
                return project(inputs, projection)
            inputs, weight = split_input_order(inputs, projection.weight)
            return self(inputs, Projection(weight, projection.bias), is_live)

        return compose_matmul(project_unfused, inputs, projection, norm, gate, activation, residual)

    def compute_logsumexp(
        self, logits: Float[Array, "tokens vocab"], is_live: Bool[Array, "tokens"]
    ) -> Float[Array, "tokens"]:
        buffers = LogsumexpBuffers(logits, is_live, jax.ShapeDtypeStruct(is_live.shape, jnp.float32))
        return call_kernel(run_logsumexp, buffers).outputs


@dataclass(frozen=True)
class NumbaGroupedMatmul(GroupedMatmul):
    """Fuses the gather, the gate and the activation. Groups have no padding between them."""

    name = BACKEND_NAME
    storage_dtypes = STORAGE_DTYPES

    def find_unsupported_feature(self, shape: ExpertShape) -> str | None:
        if shape.quantises_inputs:
            return "the Numba kernel takes no fp8 activations"
        # The groups of the down projection also end where a device's share of the width does.
        group_size = math.gcd(shape.group_size or 0, shape.width)
        return _find_unsupported_groups(shape.storage_dtype, group_size, shape.has_zero_points)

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
        return _run_kernel(
            inputs,
            Projection(weight),
            jnp.arange(len(groups.token_indices)) < groups.sizes.sum(),
            *((None, None) if gate is None else (Projection(gate), activation)),
            input_indices=_NO_INDICES if is_sorted else groups.token_indices,
            group_sizes=groups.sizes,
        )


def _run_kernel(
    inputs: Float[Array, "input_rows inputs"],
    projection: Projection,
    is_live: Bool[Array, "tokens"],
    gate: Projection | None,
    activation: str | None,
    *,
    norm: Normalisation | None = None,
    residual: Float[Array, "tokens *outputs"] | None = None,
    input_indices: Int[Array, "tokens"] | np.ndarray = _NO_INDICES,
    group_sizes: Int[Array, "groups"] | np.ndarray = _NO_INDICES,
) -> Float[Array, "tokens outputs"]:
    token_count, group_count, dtype = len(is_live), max(len(group_sizes), 1), projection.weight.dtype
    matrices = _flatten_weight(projection.weight)
    gate_matrices: tuple[Matrix, Matrix, Matrix] = (
        _flatten_weight(gate.weight) if gate else jax.tree.map(_create_empty, matrices)
    )
    is_packed = isinstance(projection.weight, Quantised) and projection.weight.is_packed
    row_size = four_bit.count_row_floats(inputs.shape[1]) if is_packed else inputs.shape[1]
    operand_dtype, padded_depth = choose_operand_dtype(dtype), round_up(row_size, 2 * LANES)
    packed_dtype = jnp.int32 if _can_use_fixed_point(projection.weight) else operand_dtype
    vector_count = segments.count_max_vectors(token_count, group_count)
    buffers = kernel.Buffers(
        inputs.astype(jnp.float32),
        is_live,
        input_indices,
        group_sizes,
        *matrices,
        *gate_matrices,
        bias=flatten_optional(projection.bias, dtype),
        gate_bias=flatten_optional(gate.bias if gate else None, dtype),
        norm_weight=flatten_optional(norm.weight if norm else None, dtype),
        norm_bias=flatten_optional(norm.bias if norm else None, dtype),
        norm_options=get_norm_options(norm),
        activation_id=np.array([ACTIVATION_IDS[activation]], np.int32),
        residual=np.zeros((0, 0), np.float32) if residual is None else residual.reshape(token_count, -1),
        outputs=jax.ShapeDtypeStruct((token_count, len(matrices[0]) // group_count), jnp.float32),
        live_tokens=jax.ShapeDtypeStruct((token_count + 1,), jnp.int32),
        segments=jax.ShapeDtypeStruct(segments.get_table_shape(token_count, group_count), jnp.int32),
        packed=jax.ShapeDtypeStruct((vector_count, padded_depth * LANES), packed_dtype),
        normalised=describe_scratch(padded_depth),
        staged=describe_scratch(LANES, padded_depth, dtype=operand_dtype),
        panel=describe_scratch(kernel.CHUNK_OUTPUTS, kernel.PANEL_STRIDE, dtype=operand_dtype),
        transposed_results=describe_scratch(kernel.CHUNK_OUTPUTS, segments.MAX_SEGMENT_TOKENS + LANES),
        results=describe_scratch(2, segments.MAX_SEGMENT_TOKENS, kernel.CHUNK_OUTPUTS),
    )
    return call_kernel(kernel.run_matmul, buffers).outputs


def choose_operand_dtype(stored_dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype in which activations are multiplied with an operand of `stored_dtype`."""
    return jnp.bfloat16 if HAS_BF16_DOT and stored_dtype == jnp.bfloat16 else jnp.float32


def _can_use_fixed_point(weight: Array | Quantised) -> bool:
    if not HAS_AVX2 or HAS_AVX512 or weight.dtype != jnp.bfloat16:
        return False
    if isinstance(weight, Quantised) and weight.code_dtype == jnp.int8:
        return weight.group_size % int8.GROUP_MULTIPLE == 0
    return True


def describe_scratch(*shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((THREAD_COUNT, *shape), dtype)


def flatten_optional(array: Array | None, dtype: DTypeLike) -> Array | np.ndarray:
    return np.zeros(0, dtype) if array is None else array.astype(dtype).ravel()


def get_norm_options(norm: Normalisation | None) -> np.ndarray:
    return np.array([norm.epsilon, norm.weight_offset] if norm else [0, 0], np.float32)


def find_unsupported_weight(weight: Array | Quantised) -> str | None:
    """Returns why the kernel cannot read `weight`, or None if it can."""
    if not isinstance(weight, Quantised):
        return None
    if weight.quantises_inputs:
        return "the Numba kernel does not round its inputs to fp8"
    return _find_unsupported_groups(weight.code_dtype, weight.group_size, weight.zero_points is not None)


def _find_unsupported_groups(code_dtype: np.dtype, group_size: int, has_zero_points: bool) -> str | None:
    if jax.dtypes.itemsize_bits(code_dtype) != 4:
        return f"the Numba kernel takes no zero points for {code_dtype} weights" if has_zero_points else None
    if group_size % (multiple := four_bit.GROUP_MULTIPLE):
        return f"the Numba kernel needs 4-bit groups of a multiple of {multiple}, not {group_size}"
    return None


def _can_fuse(projections: list[Projection]) -> bool:
    """The kernel packs one copy of the inputs, for one order, one dtype and one group size."""
    if any(getattr(weight, "input_order", None) is not None for weight, _ in projections):
        return False
    return (
        len(
            {tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(weight)) for weight, _ in projections}
        )
        == 1
    )


def _create_empty(matrix: Matrix) -> Matrix:
    return np.zeros((0, 0), matrix.dtype)


def _flatten_weight(weight: Array | Quantised) -> tuple[Matrix, Matrix, Matrix]:
    """Returns the values, the scales and the zero points, as matrices."""
    absent = np.zeros((0, 0), weight.dtype)
    if not isinstance(weight, Quantised):
        return jax.lax.collapse(weight, 0, -1), absent, absent
    matrices = jax.tree.map(lambda array: jax.lax.collapse(array, 0, -1), weight)
    return matrices.values, matrices.scales, absent if matrices.zero_points is None else matrices.zero_points
