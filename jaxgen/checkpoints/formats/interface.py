"""What a quantised format implements."""

import abc
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxgen.checkpoints.tensors import FLOAT_DTYPES, StoredTensor
from jaxgen.errors import JaxgenError

SCALE_DTYPES = tuple(FLOAT_DTYPES)
_BOUNDARY = r"(?:^|$|(?<=\.)|(?=\.))"


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]  # As safetensors names them.


@dataclass(frozen=True, kw_only=True)
class Scheme(abc.ABC):
    """How one matrix is stored. The fields describe the `Quantised` that it is unpacked into.

    A matrix's tensors have the roles `values`, `scales`, `zero_points` and `group_indices`.
    """

    value_dtype: np.dtype
    group_size: int | None  # None stands for a whole row.
    scale_dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009  # It holds any stored scale exactly.
    has_zero_points: bool = False
    has_input_order: bool = False
    is_row_major: ClassVar[bool] = True  # Whether the first axis of `values` is the outputs.
    is_layout_fixed: ClassVar[bool] = (
        True  # Otherwise `values` are transposed where the unquantised weight is.
    )

    @property
    def field_names(self) -> tuple[str, ...]:
        """The fields of `Quantised` that have a row for each output."""
        return ("values", "scales", "zero_points") if self.has_zero_points else ("values", "scales")

    def count_groups(self, input_count: int) -> int:
        return -(-input_count // (self.group_size or input_count))

    @abc.abstractmethod
    def get_matrix_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the outputs and the inputs, after any axis that stacks experts."""

    @abc.abstractmethod
    def get_specs(self, output_count: int, input_count: int) -> dict[str, TensorSpec]:
        """Returns what each role's tensor must be."""

    @abc.abstractmethod
    def read_values(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        """Returns a range of outputs, as `Quantised.values`."""

    @abc.abstractmethod
    def unpack_scales(self, stored: np.ndarray, output_count: int) -> Float[np.ndarray, "outputs groups"]: ...

    def unpack_zero_points(self, stored: np.ndarray, output_count: int) -> Int[np.ndarray, "outputs groups"]:
        """Returns signed zero points, which are 0 in a symmetric scheme."""
        raise NotImplementedError


class Format(abc.ABC):
    """A parsed `quantization_config`. The constructor rejects each variant that cannot be read."""

    # Each role's possible names. `{weight}` is the unquantised tensor's name, and `{module}` its module's.
    tensor_names: ClassVar[Mapping[str, tuple[str, ...]]]
    # Tensors that reading only the weights makes redundant: the scales of activations and of the KV cache.
    redundant_names: ClassVar[re.Pattern[str]] = re.compile(
        r"[._]((input|output|activation|[qkv]|kv)_(scale|zero_point)|weight_shape)$"
    )

    @abc.abstractmethod
    def __init__(self, fields: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def get_scheme(self, module: str, class_name: str) -> Scheme | None:
        """Returns how `module` is stored if it is quantised. `class_name` is `Linear` or `Embedding`."""

    @abc.abstractmethod
    def is_ignored(self, module: str, class_name: str) -> bool:
        """Returns whether the config says that `module` is not quantised. Only planning relies on this."""


def get_field(fields: Mapping[str, Any], name: str, supported: tuple[Any, ...], default: Any = None) -> Any:
    value = default if fields.get(name) is None else fields[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise JaxgenError(
            f"The config's `quantization_config` has `{name}` {value!r}, which is not supported. "
            f"These are: {', '.join(map(repr, supported))}."
        )
    return value


def reject_fields(fields: Mapping[str, Any], *names: str) -> None:
    for name in filter(fields.get, names):
        raise JaxgenError(
            f"The config's `quantization_config` sets `{name}` to {fields[name]!r:.100}, "
            "which is not supported."
        )


def check_size(name: str, size: Any) -> int:
    if not isinstance(size, int) or size < 1:
        raise JaxgenError(
            f"The config's `quantization_config` has `{name}` {size!r}, not a positive integer."
        )
    return size


def get_group_size(fields: Mapping[str, Any]) -> int | None:
    size = fields.get("group_size", 128)
    return None if size == -1 else check_size("group_size", size)


def compile_module_patterns(patterns: Iterable[str] | None) -> re.Pattern[str]:
    """Returns a pattern that finds any of `patterns` as whole components of a module's name."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns or ()) or "(?!)"
    return re.compile(f"{_BOUNDARY}({alternatives}){_BOUNDARY}")


def is_in_block(module: str, class_name: str) -> bool:
    return class_name == "Linear" and not module.endswith("lm_head")
