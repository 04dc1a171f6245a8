"""A constraint in the form that the decode step reads: one array of words, and shared token masks.

Offsets are relative to the start of the array. Its records are:

- a state, with the fields of `StateField`;
- an edge: the lowest symbol, the highest, and the target state;
- a list of token ids, for a state that allows few;
- a mask set, with the fields of `MaskSetField`, for the others;
- a guard: the minimum of each counter, then the maximum of each.

A mask has a bit for each token: that of token t is bit `t // size` of byte `t % size`.
"""

import enum
from dataclasses import dataclass

import numpy as np

GUARDED_MASK_COUNT = 4
MAX_LISTED_TOKENS = 64
EDGE_SIZE = 3
DEAD = 0  # The state that allows no token.


class StateField(enum.IntEnum):
    EDGES = 0
    EDGE_COUNT = 1
    TOKENS = 2
    TOKEN_COUNT = 3
    MASK_SET = 4
    IS_ACCEPTING = 5
    ACTION = 6
    COUNTER = 7


class MaskSetField(enum.IntEnum):
    """A mask applies to the tokens whose characters, added to the string's counter, are within its limit."""

    LIMIT = 0  # Of the guarded masks.
    DETOUR_LIMIT = 1
    DETOUR_MASK = 2  # Tokens after which a pattern needs more characters to complete.
    MASKS = 3
    GUARDS = MASKS + GUARDED_MASK_COUNT


@dataclass(frozen=True, eq=False)
class Automaton:
    key: bytes  # Equal for equal automata.
    start: int
    words: np.ndarray  # [words] int32
    masks: dict[bytes, np.ndarray]  # By digest, each [size] uint8. Equal masks are one array in all automata.
    mask_fields: np.ndarray  # The offsets of the words that hold an index into `masks`.
    character_counts: np.ndarray  # [8 * size] uint8. What each token adds to a JSON string.


def get_mask_size(vocab_size: int) -> int:
    return -(-vocab_size // 8)
