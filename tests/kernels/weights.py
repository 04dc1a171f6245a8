"""Random weights in each form that the kernels read, with their exact values."""

import math

import ml_dtypes
import numpy as np

from jaxgen.kernels.quantised import Quantised

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FOUR_BIT_DTYPES = ("int4", "float4_e2m1fn")


def draw_weight(generator, dtype, *shape, group_size=None, has_zero_points=None):
    """Returns a back end's operand, and its values in float64. By default only int4 has zero points."""
    normal = generator.standard_normal(shape, np.float32)
    if dtype in ("float32", "bfloat16", "float16"):
        weight = (normal * shape[-1] ** -0.5).astype(dtype)
        return weight, np.float64(weight)

    limit = {"int4": 7, "float4_e2m1fn": 6}.get(dtype, 127)
    exact = (0.5 * limit * normal).clip(-limit - (dtype == "int4"), limit).astype(dtype)
    values = exact
    if dtype in FOUR_BIT_DTYPES:
        codes = np.uint8(np.int8(exact) + 8) if dtype == "int4" else exact.view(np.uint8)
        values = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32 if dtype == "int4" else np.int32)
    default_group_size = shape[-1] // math.gcd(shape[-1], 8) if dtype == "int8" else shape[-1]
    group_size = group_size or (32 if dtype in FOUR_BIT_DTYPES else default_group_size)
    group_shape = (*shape[:-1], shape[-1] // group_size)
    scales = generator.uniform(1, 2, group_shape) / limit * shape[-1] ** -0.5
    scales = scales.astype(np.float32 if dtype == "int4" else BFLOAT16)
    has_zero_points = dtype == "int4" if has_zero_points is None else has_zero_points
    zero_points = generator.integers(-8, 8, group_shape, np.int8) if has_zero_points else None
    exact = np.float64(exact) - (zero_points.repeat(group_size, -1) if has_zero_points else 0)
    weight = Quantised(values, scales, zero_points, compute_dtype=BFLOAT16)
    return weight, exact * np.float64(scales).repeat(group_size, -1)
