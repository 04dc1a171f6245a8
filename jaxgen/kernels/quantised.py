"""Quantised weights, in the one form that every kernel reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

# A 32-bit word holds eight 4-bit codes, the first in its lowest bits. Its dtype says how to decode them.
CODES_PER_WORD = 8
INT4_WORDS, FP4_WORDS = np.dtype(np.uint32), np.dtype(np.int32)
PACKED_DTYPES = INT4_WORDS, FP4_WORDS
INT4_OFFSET = 8  # An int4 code is its signed value plus this.
_CODE_DTYPES: dict[np.dtype, np.dtype] = {
    INT4_WORDS: np.dtype(jnp.int4),
    FP4_WORDS: np.dtype(jnp.float4_e2m1fn),
}


class Quantised(struct.PyTreeNode):
    """Weights equal to `(value - zero_point) * scale`, with one scale for each group of adjacent inputs.

    Values are int8, fp8, int4 or fp4. Indexing the output axes dequantises.
    """

    values: Shaped[Array, "*outputs inputs_or_words"]
    scales: Float[Array, "*outputs groups"]
    zero_points: Int[Array, "*outputs groups"] | None = None
    # The input that each column multiplies, if GPTQ's activation order makes groups of scattered inputs.
    input_order: Int[Array, "inputs"] | None = None
    compute_dtype: np.dtype | None = struct.field(pytree_node=False, default=None)  # None is the scales'.
    # Whether inputs are rounded to fp8 too. This needs fp8 values, and one group on each device.
    quantises_inputs: bool = struct.field(pytree_node=False, default=False)

    @property
    def is_packed(self) -> bool:
        return self.values.dtype in PACKED_DTYPES

    @property
    def code_dtype(self) -> np.dtype:
        return _CODE_DTYPES.get(self.values.dtype, self.values.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *output_shape, column_count = self.values.shape
        return *output_shape, column_count * (CODES_PER_WORD if self.is_packed else 1)

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.scales.dtype if self.compute_dtype is None else self.compute_dtype

    def __getitem__(self, index: Any) -> Array:
        """Takes NumPy arrays too, and then returns one."""
        values, scales = _decode_values(self.values[index]), self.scales[index]
        grouped = values.reshape(*scales.shape, -1)
        if self.zero_points is not None:
            grouped = grouped - self.zero_points[index][..., None].astype(np.float32)
        weight = (grouped * scales[..., None].astype(np.float32)).astype(self.dtype).reshape(values.shape)
        return weight if self.input_order is None else weight[..., self.input_order.argsort()]


def _decode_values(values: Array) -> Float[Array, "*outputs inputs"]:
    if values.dtype not in PACKED_DTYPES:
        return values.astype(np.float32)
    codes = unpack_words(values, 4)
    if values.dtype == INT4_WORDS:
        return codes.astype(np.float32) - INT4_OFFSET
    # E2M1 has a sign, 2 bits of exponent and 1 of mantissa. Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    exponent, mantissa = (codes >> 1) & 3, codes & 1
    quarters = ((mantissa + 2) << exponent) - (exponent == 0) * (2 - mantissa)
    return (quarters * (1 - (codes >> 3) * 2)).astype(np.float32) / 4


def unpack_words(words: Any, bit_count: int) -> Any:
    """Splits each 32-bit word of the last axis into unsigned codes, from its lowest bits up."""
    codes = (words[..., None] >> np.arange(0, 32, bit_count, dtype=words.dtype)) & (2**bit_count - 1)
    return codes.reshape(*words.shape[:-1], -1)


def list_quantised_weights(model: object) -> list[Quantised]:
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Quantised))
    return [leaf for leaf in leaves if isinstance(leaf, Quantised)]


def split_input_order(
    inputs: Float[Array, "tokens inputs"], weight: Array | Quantised
) -> tuple[Float[Array, "tokens inputs"], Array | Quantised]:
    """Returns operands with the same matmul and no `input_order`. Reordering the inputs is cheaper."""
    if not isinstance(weight, Quantised) or weight.input_order is None:
        return inputs, weight
    return inputs[:, weight.input_order], weight.replace(input_order=None)


def quantise(array: Array, dtype: DTypeLike, scale_dtype: DTypeLike = jnp.float32) -> tuple[Array, Array]:
    """Returns int8 or fp8 values, and the scale that they share along the last axis."""
    array, is_integer = array.astype(jnp.float32), jnp.issubdtype(dtype, jnp.integer)
    limit = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    scale = (jnp.abs(array).max(axis=-1, keepdims=True) / limit).astype(scale_dtype)
    scaled = (array / jnp.where(scale > 0, scale, 1)).clip(-limit, limit)
    return (jnp.round(scaled) if is_integer else scaled).astype(dtype), scale
