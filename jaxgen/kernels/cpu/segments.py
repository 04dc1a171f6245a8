"""Divides a matmul's live tokens into segments: runs of tokens that share their weights and one task."""

from typing import Any

from jaxgen.kernels.cpu.compiler import jit
from jaxgen.kernels.cpu.simd import LANES

MAX_SEGMENT_TOKENS = 256
# The columns of the table of segments. Its last row starts with the segment count.
GROUP, FIRST_TOKEN, TOKEN_COUNT, FIRST_VECTOR = range(4)


def get_table_shape(token_count: int, group_count: int) -> tuple[int, int]:
    return token_count // MAX_SEGMENT_TOKENS + group_count + 1, 4


def count_max_vectors(token_count: int, group_count: int) -> int:
    """Each segment's packed tokens start a new vector."""
    return (token_count + min(group_count, token_count) * (LANES - 1)) // LANES


@jit
def fill_table(segments: Any, group_sizes: Any, token_count: int) -> int:
    """Returns the vector count. Without `group_sizes`, all `token_count` tokens are one group."""
    segment = first_token = vector = 0
    for group in range(max(len(group_sizes), 1)):
        end = first_token + (group_sizes[group] if len(group_sizes) else token_count)
        while first_token < end:
            size = min(end - first_token, MAX_SEGMENT_TOKENS)
            segments[segment, GROUP], segments[segment, FIRST_TOKEN] = group, first_token
            segments[segment, TOKEN_COUNT], segments[segment, FIRST_VECTOR] = size, vector
            segment, first_token, vector = segment + 1, first_token + size, vector - (-size // LANES)
    segments[-1, 0] = segment
    return vector


@jit
def find_segment(segments: Any, vector: int) -> int:
    segment = segments[-1, 0] - 1
    while segments[segment, FIRST_VECTOR] > vector:
        segment -= 1
    return segment
