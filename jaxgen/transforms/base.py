"""The interface of a transform (a logits processor with per-row state), and its inputs."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxgen.settings.options import GenerationConfig
from jaxgen.text.continuations import ChoiceTokens
from jaxgen.text.patterns.automaton import Automaton
from jaxgen.text.prompts import Prompt, PromptInput
from jaxgen.text.vocabulary import Vocabulary

type Logits = Float[Array, "rows vocab"]
type PerRow = Any  # A pytree whose arrays all start with the row axis.


class Finish(enum.IntEnum):
    """Why a row ended. If one token gives several reasons, the highest takes precedence."""

    RUNNING = 0
    LENGTH = 1
    STOP = 2
    EOS = 3
    ERROR = 4


class Stage(enum.IntEnum):
    """The order in which built-in transforms are applied. The user's come between PENALTY and MASK."""

    BIAS = enum.auto()
    PENALTY = enum.auto()
    MASK = enum.auto()
    GRAMMAR = enum.auto()
    FORCE = enum.auto()  # Overrides every mask.
    FINISH = enum.auto()  # Only ends rows.


@dataclass(frozen=True, kw_only=True)
class Request:
    """One row to generate, on the host."""

    prompt: Prompt
    config: GenerationConfig
    vocabulary: Vocabulary
    max_new_tokens: int
    min_new_tokens: int
    max_length: int  # The limit of the context and the cache, including the prompt.
    index: int
    sample: int
    stream: tuple[int, int]  # A seed and an index. With `sample`, they determine the random draws.
    automaton: Automaton | None = None
    choices: ChoiceTokens | None = None  # For `choice_logprobs`. The samples of a prompt share it.
    auxiliary_prompts: Mapping[int, Prompt] = field(default_factory=dict)  # See `Rules.model_transforms`.


class TokenTable(struct.PyTreeNode):
    """The vocabulary on the device, with one entry for each logit."""

    pieces: UInt8[Array, "vocab longest_piece"]
    sizes: Int[Array, "vocab"]  # 0 for an id that has no token.
    special: Bool[Array, "vocab"]

    @classmethod
    def build(cls, vocabulary: Vocabulary, vocab_size: int, logits: int) -> Self:
        pieces = vocabulary.pieces[:vocab_size]
        pieces += [b""] * (logits - len(pieces))
        padded = np.array(pieces, dtype=bytes).view(np.uint8).reshape(logits, -1)
        sizes = np.fromiter(map(len, pieces), np.int32)
        return cls(padded, sizes, np.isin(np.arange(logits), list(vocabulary.special)))  # type: ignore[arg-type]


class History(struct.PyTreeNode):
    """Each row's tokens so far, prompt first, in a buffer of fixed length."""

    tokens: Int[Array, "rows buffer"]  # Negative where a position was given as an embedding.
    length: Int[Array, "rows"]
    prompt_length: Int[Array, "rows"]  # Grows during healing. For Whisper it starts above `length`.
    healing_byte_count: Int[
        Array, "rows"
    ]  # Bytes that healing removed from the prompt, and that are still to be generated.
    table: TokenTable

    @classmethod
    def from_prompts(
        cls, tokens: Int[Array, "rows buffer"], lengths: Int[Array, "rows"], table: TokenTable
    ) -> Self:
        return cls(tokens, lengths, lengths, jnp.zeros_like(lengths), table)

    @property
    def generated(self) -> Int[Array, "rows"]:
        return self.length - self.prompt_length

    @property
    def is_in_prompt(self) -> Bool[Array, "rows"]:
        """True while the model still generates part of the prompt: healed bytes, or Whisper's task tokens."""
        return (self.healing_byte_count > 0) | (self.generated < 0)

    @property
    def last(self) -> Int[Array, "rows"]:
        return jnp.take_along_axis(self.tokens, self.length[:, None] - 1, axis=1, mode="clip")[:, 0]

    def append_token(self, token: Int[Array, "rows"], grows: Bool[Array, "rows"] | bool = True) -> Self:
        """Returns the history with `token` appended to the rows where `grows` is true."""
        index = jnp.arange(len(token)), jnp.where(grows, self.length, self.tokens.shape[1])
        return self.replace(
            tokens=self.tokens.at[index].set(token, mode="drop"),
            length=self.length + grows,
            prompt_length=self.prompt_length + (grows & ~self.is_new(token) & (self.generated >= 0)),
            healing_byte_count=jnp.maximum(self.healing_byte_count - grows * self.table.sizes[token], 0),
        )

    def is_new(self, token: Int[Array, "rows"]) -> Bool[Array, "rows"]:
        """Returns whether `token`, if appended, adds bytes after the prompt."""
        return (self.table.sizes[token] > self.healing_byte_count) & (self.generated >= 0)

    def holds(self, counted: Bool[Array, "rows buffer"]) -> Bool[Array, "rows vocab"]:
        """Returns a mask of the ids at the `counted` positions of each row."""
        is_filled = jnp.arange(self.tokens.shape[1]) < self.length[:, None]
        return scatter_mask(jnp.where(counted & is_filled, self.tokens, -1), len(self.table.sizes))


class Transform(struct.PyTreeNode):
    """A decoding rule. Override the methods that you need; all but `options` run on the device.

    Fields are tables that all rows share. A row's state must follow from its options and its tokens
    alone, because `start` and `update` are replayed to rebuild it after a preemption.
    """

    reason: ClassVar[Finish] = Finish.STOP
    stage: ClassVar[Stage] = Stage.PENALTY
    # Whether a user's transform may get a part of the batch at a time, which is faster on a CPU.
    accepts_row_blocks: ClassVar[bool] = False
    internal_reports: ClassVar[tuple[str, ...]] = ()  # For built-in rules: the keys of `report`.

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        """For built-in rules: returns the smallest instance for `request`, or None if the rule is off."""
        return cls()

    def validate(self) -> None:
        """Raises if a field of a user's transform is invalid."""

    def load_tables(self, requests: Iterable[Request], mesh: Mesh) -> Self:
        """For built-in rules: returns this transform with the tables that the running `requests` need."""
        return self

    def options(self, request: Request) -> Any:
        """Returns one row's options, as a pytree of numbers and NumPy arrays."""
        return ()

    def start(self, options: PerRow, history: History) -> PerRow:
        """Returns the state of rows that hold only their prompts."""
        return options

    def apply(self, state: PerRow, logits: Logits, history: History) -> Logits:
        return logits

    def update(self, state: PerRow, token: Int[Array, "rows"], history: History) -> PerRow:
        """Returns the state after the chosen `token`, which is not yet in `history`."""
        return state

    def finished(self, state: PerRow, history: History) -> Bool[Array, "rows"] | bool:
        """Returns whether the last token of `history` ends the row."""
        return False

    def report(self, state: PerRow) -> dict[str, Array]:
        """Returns the values that the host reads when a row ends."""
        return {}


class ModelTransform(Transform):
    """A rule that runs a model on an auxiliary sequence: a prompt, and then the row's new tokens.

    `model` is a `LanguageModel` with the same vocabulary and mesh, or None for the row's own.
    """

    stage = Stage.BIAS
    model: Any = struct.field(pytree_node=False, default=None, kw_only=True)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return None

    def get_prompt(self, request: Request) -> PromptInput:
        """On the host: returns the sequence's prompt, as text, token ids or chat messages."""
        return request.prompt.token_ids

    def combine_logits(self, state: PerRow, logits: Logits, other_logits: Logits, history: History) -> Logits:
        """Returns the row's logits, given the sequence's too. It runs before any transform's `apply`."""
        raise NotImplementedError


def round_capacity(size: int, minimum: int) -> int:
    """Rounds `size` up to `minimum` times a power of 4, so that new values rarely need a new program."""
    return minimum if size <= minimum else round_capacity(size, 4 * minimum)


def match_ids(ids: Int[Array, "rows count"], logits: Logits) -> Bool[Array, "rows vocab"]:
    """Returns a mask of a few `ids`. Unrolled, the comparisons fuse into one pass over the logits."""
    mask = jnp.zeros(logits.shape, bool)
    for column in ids.T:
        mask |= column[:, None] == jnp.arange(logits.shape[1])
    return mask


def scatter_mask(ids: Int[Array, "rows count"], vocab: int) -> Bool[Array, "rows vocab"]:
    """Returns a mask of each row's `ids`, by a scatter. Negative ids are ignored."""
    mask = jnp.zeros((len(ids), vocab), bool)
    return mask.at[jnp.arange(len(ids))[:, None], ids].set(True, mode="drop", wrap_negative_indices=False)


def pad_ids(values: Any, size: int, fill: int = -1) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def static(default: Any) -> Any:
    """Declares a field that is a compile-time constant, not a pytree leaf."""
    return struct.field(pytree_node=False, default=default)
