"""Presents the tensors of a quantised matrix as the one tensor that they stand for."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxgen.checkpoints.formats.interface import Format, Scheme
from jaxgen.checkpoints.tensors import StoredTensor
from jaxgen.errors import JaxgenError
from jaxgen.kernels.quantised import CODES_PER_WORD, PACKED_DTYPES, Quantised, unpack_words

_CHUNK_ROWS = 128  # Bounds the temporary arrays of unpacking.


@dataclass(frozen=True)
class QuantisedMatrix:
    """Reads as dequantised float32 values. `MatrixField` reads it without dequantising."""

    name: str
    scheme: Scheme
    tensors: tuple[tuple[str, StoredTensor], ...]  # By role.
    is_transposed: bool = False  # Whether to present it as [inputs, outputs].
    dtype = "F32"

    @functools.cached_property
    def matrix_shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after any axis that stacks experts. The first use checks the tensors."""
        tensors, scheme = dict(self.tensors), self.scheme
        needed = {"zero_points": scheme.has_zero_points, "group_indices": scheme.has_input_order}
        for role in (role for role, is_needed in needed.items() if is_needed and role not in tensors):
            raise JaxgenError(f"`{self.name}` has no `{role}`, which its `quantization_config` requires.")
        values = tensors["values"]
        try:
            *stack_shape, output_count, input_count = scheme.get_matrix_shape(values.shape)
        except ValueError:
            raise JaxgenError(
                f"The tensor `{values.name}` has shape {list(values.shape)}, so it is no matrix."
            ) from None
        specs = scheme.get_specs(output_count, input_count)
        for role, tensor in tensors.items():
            shape, dtypes = specs.get(role, ((), ()))
            if tensor.dtype not in dtypes or _squeeze(tensor.shape) != _squeeze((*stack_shape, *shape)):
                raise JaxgenError(
                    f"The tensor `{tensor.name}` has dtype {tensor.dtype} and shape {list(tensor.shape)}, "
                    f"but `quantization_config` requires {' or '.join(dtypes)} and {[*stack_shape, *shape]}."
                )
        if scheme.value_dtype in PACKED_DTYPES and input_count % CODES_PER_WORD:
            raise JaxgenError(f"`{self.name}` has {input_count} inputs, not a multiple of {CODES_PER_WORD}.")
        return *stack_shape, output_count, input_count

    @property
    def shape(self) -> tuple[int, ...]:
        *stack_shape, output_count, input_count = self.matrix_shape
        return (*stack_shape, input_count, output_count) if self.is_transposed else self.matrix_shape

    @property
    def byte_count(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.scheme.is_row_major and not self.is_transposed

    def transpose(self) -> Self:
        if not self.scheme.is_layout_fixed:
            raise JaxgenError(
                f"`{self.name}` is quantised and stored as [inputs, outputs], which is not supported."
            )
        return dataclasses.replace(self, is_transposed=True)

    def select(self, index: int) -> Self:
        return dataclasses.replace(
            self, tensors=tuple((role, tensor.select(index)) for role, tensor in self.tensors)
        )

    def read(self) -> np.ndarray:
        return self.read_rows(0, self.shape[0])

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) > 2:
            return np.stack([self.select(index).read() for index in range(start, stop)])
        output_count, input_count = self.matrix_shape
        outputs = (0, output_count) if self.is_transposed else (start, stop)
        group_size = math.gcd(self.scheme.group_size or 0, input_count)
        fields = {name: self.read_field(name, group_size, *outputs) for name in self.scheme.field_names}
        weight = Quantised(**fields, input_order=self.input_order, compute_dtype=np.dtype(np.float32))  # type: ignore[arg-type]
        result = np.empty(weight.shape, np.float32)
        for row in range(0, len(result), _CHUNK_ROWS):
            result[row : row + _CHUNK_ROWS] = weight[row : row + _CHUNK_ROWS]
        return result.T[start:stop] if self.is_transposed else result

    def read_field(self, name: str, group_size: int, start: int, stop: int) -> np.ndarray:
        """Returns a range of outputs of a field of `Quantised`. `group_size` divides the stored one."""
        if name == "values":
            values = self.scheme.read_values(dict(self.tensors)[name], start, stop)
            return values if (order := self.input_order) is None else _reorder_inputs(values, order)
        by_group, input_count = (
            self._read_scales() if name == "scales" else self._read_zero_points(),
            self.matrix_shape[1],
        )
        return by_group[
            start:stop, np.arange(0, input_count, group_size) // (self.scheme.group_size or input_count)
        ]

    @functools.cached_property
    def input_order(self) -> np.ndarray | None:
        """The order that makes each group's inputs adjacent, if the scheme has an activation order."""
        if (tensor := dict(self.tensors).get("group_indices")) is None:
            return None
        indices = tensor.read().ravel()
        order = np.argsort(indices, kind="stable").astype(np.int32) if self.scheme.has_input_order else None
        expected = np.arange(len(indices)) // (self.scheme.group_size or len(indices))
        if not np.array_equal(indices if order is None else indices[order], expected):
            raise JaxgenError(
                f"The tensor `{tensor.name}` does not match the group size and the activation order in "
                "`quantization_config`."
            )
        return order

    def _read_scales(self) -> np.ndarray:
        if (
            not self.scheme.has_zero_points
            and "zero_points" in dict(self.tensors)
            and self._read_zero_points().any()
        ):
            raise JaxgenError(
                f"`{self.name}` has zero points, but `quantization_config` says that it is symmetric."
            )
        scales = self.scheme.unpack_scales(self._read_whole("scales"), self.matrix_shape[0])
        return scales.astype(self.scheme.scale_dtype)

    def _read_zero_points(self) -> np.ndarray:
        return self.scheme.unpack_zero_points(self._read_whole("zero_points"), self.matrix_shape[0]).astype(
            np.int8
        )

    def _read_whole(self, role: str) -> np.ndarray:
        return dict(self.tensors)[role].read().reshape(self.scheme.get_specs(*self.matrix_shape)[role].shape)


@dataclass(frozen=True)
class MatrixField:
    """The `values`, `scales` or `zero_points` of a `Quantised`, as a tensor whose rows are outputs."""

    matrix: QuantisedMatrix
    name: str
    group_size: int
    column_count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.matrix_shape[0], self.column_count

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.matrix.scheme.value_dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        return self.name == "values" and self.matrix.scheme.is_row_major

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.matrix.read_field(self.name, self.group_size, start, stop)


type Tensor = StoredTensor | QuantisedMatrix


def find_matrices(tensors: Mapping[str, StoredTensor], format: Format | None) -> dict[str, Tensor]:
    """Returns the tensors of the unquantised checkpoint: a `QuantisedMatrix` replaces each one's parts."""
    if format is None:
        return dict(tensors)
    result: dict[str, Tensor] = {
        name: tensor for name, tensor in tensors.items() if not format.redundant_names.search(name)
    }
    for template in format.tensor_names["scales"]:
        field, _, suffix = template.partition("}")
        for stem in (name.removesuffix(suffix) for name in tensors if name.endswith(suffix)):
            weight = f"{stem}.weight" if field == "{module" else stem
            module = weight.removesuffix(".weight")
            found = {
                role: tensors[name]
                for role, templates in format.tensor_names.items()
                for name in (
                    template.format(weight=weight, module=module) for template in reversed(templates)
                )
                if name in tensors
            }
            scheme = format.get_scheme(module, "Linear") or format.get_scheme(module, "Embedding")
            if scheme and "values" in found:
                for tensor in found.values():
                    result.pop(tensor.name, None)
                result[weight] = QuantisedMatrix(weight, scheme, tuple(found.items()))
    return result


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    """A single scale is stored with no, one or two axes."""
    return [size for size in shape if size != 1]


def _reorder_inputs(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    if values.dtype not in PACKED_DTYPES:
        return values[:, order]
    result = np.empty(values.shape, values.dtype)
    for row in range(0, len(values), _CHUNK_ROWS):
        codes = unpack_words(values[row : row + _CHUNK_ROWS], 4).astype(np.uint8).take(order, axis=1)
        result[row : row + _CHUNK_ROWS].view(np.uint8)[:] = codes[:, ::2] | codes[:, 1::2] << 4
    return result
