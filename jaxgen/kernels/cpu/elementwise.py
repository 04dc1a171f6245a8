"""The elementwise work that the kernels fuse."""

import math
from typing import Any

from jaxgen.kernels.cpu.compiler import jit
from jaxgen.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    exp,
    keep_lanes,
    load,
    maximum,
    reduce_sum,
    select_less,
    splat,
    store,
)

ACTIVATION_IDS = {None: 0, "silu": 1, "relu": 2, "gelu": 3, "gelu_tanh": 4}
_SILU, _RELU, _GELU = (ACTIVATION_IDS[name] for name in ("silu", "relu", "gelu"))
_GELU_TANH_SCALE = math.sqrt(2 / math.pi)


@jit
def index_live_tokens(indices: Any, flags: Any, min_flag: int) -> int:
    """Writes the indices of the tokens whose flag is at least `min_flag`, and their count at the end."""
    count = 0
    for token in range(len(flags)):
        if flags[token] >= min_flag:
            indices[count] = token
            count += 1
    indices[-1] = count
    return count


@jit
def normalise(
    target: Pointer, source: Pointer, width: int, weight: Pointer, bias: Pointer, has_bias: bool, options: Any
) -> None:
    """RMSNorm, or LayerNorm if `has_bias`. `options` is the epsilon and the weight offset."""
    mean = splat(0)
    if has_bias:
        for index in range(0, width, LANES):
            mean += load(source + index, width - index)
        mean = splat(reduce_sum(mean) / width)
    squares = splat(0)
    for index in range(0, width, LANES):
        centred = keep_lanes(load(source + index, width - index) - mean, 0, width - index, 0)
        squares += centred * centred
    scale = splat(1 / math.sqrt(reduce_sum(squares) / width + options[0]))
    offset = splat(options[1])
    for index in range(0, width, LANES):
        count = width - index
        values = (load(source + index, count) - mean) * scale * (load(weight + index, count) + offset)
        store(target + index, values + load(bias + index, count) if has_bias else values, count)


@jit
def activate(values: Vector, activation_id: int) -> Vector:
    if activation_id == _RELU:
        return maximum(values, 0)
    if activation_id == _GELU:
        # erfc by Abramowitz and Stegun, formula 7.1.26, whose error is below 1.5e-7.
        argument = absolute(values) * 0.5**0.5
        t = 1 / (1 + 0.3275911 * argument)
        series = t * (
            0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
        )
        tail = 0.5 * series * exp(0 - argument * argument)
        return values * select_less(values, 0, tail, 1 - tail)
    # (1 + tanh(x)) / 2 is sigmoid(2 * x), so both other activations are a product with a sigmoid.
    logit = (
        values
        if activation_id == _SILU
        else values * (1 + 0.044715 * values * values) * (2 * _GELU_TANH_SCALE)
    )
    return values / (1 + exp(0 - logit))


@jit
def compute_tanh(values: Vector) -> Vector:
    square = values * values
    # Near 0 the closed form cancels, and a soft cap multiplies its error.
    series = values * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    )
    return select_less(square, 0.06, series, 1 - 2 / (1 + exp(values + values)))
