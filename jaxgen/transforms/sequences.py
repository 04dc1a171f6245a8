"""Rules on token sequences: biases, banned words, suppressed tokens and repeated n-grams."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen.transforms.base import History, Logits, Request, Stage, Transform, round_capacity, static

_ANY = -2  # Matches every token, and every step.


class _Entry(NamedTuple):
    ids: tuple[int, ...]
    bias: float
    step: int = _ANY  # If set, the entry applies only after exactly this many new tokens.


class _Table(NamedTuple):
    ids: Int[Array, "rows count width"]  # Aligned to the right.
    bias: Float[Array, "rows count"]
    step: Int[Array, "rows count"]


class SequenceBias(Transform):
    """Adds to the logit of a token that would complete a listed sequence.

    A token that only regenerates healed bytes is exempt.
    """

    stage = Stage.BIAS
    count: int = static(16)
    width: int = static(4)

    @classmethod
    def list_entries(cls, request: Request) -> list[_Entry]:
        return [_Entry(ids, bias) for ids, bias in dict(request.config.sequence_bias).items()]

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        sizes = [len(entry.ids) for entry in cls.list_entries(request)]
        return (
            cls(round_capacity(len(sizes), cls.count), round_capacity(max(sizes), cls.width))
            if sizes
            else None
        )

    def options(self, request: Request) -> _Table:
        ids = np.full((self.count, self.width), _ANY, np.int32)
        bias, step = np.zeros(self.count, np.float32), np.zeros(self.count, np.int32)
        for index, entry in enumerate(self.list_entries(request)):
            ids[index, -len(entry.ids) :], bias[index], step[index] = entry
        return _Table(ids, bias, step)  # type: ignore[arg-type]

    def apply(self, state: _Table, logits: Logits, history: History) -> Logits:
        rows, before, last = jnp.arange(len(logits))[:, None], state.ids[..., :-1], state.ids[..., -1]
        positions = history.length[:, None] + jnp.arange(1 - self.width, 0)
        tail = jnp.where(positions >= 0, history.tokens[rows, positions], -1)
        completes = ((before == tail[:, None]) | (before == _ANY)).all(axis=-1)
        is_active = (history.generated[:, None] >= 0) & (
            (state.step == _ANY) | (state.step == history.generated[:, None])
        )
        adds_bytes = history.table.sizes[last] > history.healing_byte_count[:, None]
        return logits.at[rows, last].add(jnp.where(completes & is_active & adds_bytes, state.bias, 0))


class BannedTokens(SequenceBias):
    """`bad_words_ids` and the two suppress lists."""

    stage = Stage.MASK

    @classmethod
    def list_entries(cls, request: Request) -> list[_Entry]:
        config = request.config
        eos_sequences = {(token,) for token in config.eos_token_id or ()}
        after_forced_bos = config.forced_bos_token_id is not None and request.prompt.length == 1
        return [
            *(_Entry(ids, -np.inf) for ids in config.bad_words_ids if ids not in eos_sequences),
            *(_Entry((token,), -np.inf) for token in config.suppress_tokens),
            *(_Entry((token,), -np.inf, step=after_forced_bos) for token in config.begin_suppress_tokens),
        ]


class NoRepeatNgram(Transform):
    """Bans each token that has followed the row's last n - 1 tokens before."""

    stage = Stage.MASK

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        return cls() if request.config.no_repeat_ngram_size else None

    def options(self, request: Request) -> dict[str, int]:
        return {"no_repeat_ngram_size": request.config.no_repeat_ngram_size}

    def apply(self, state: dict[str, Array], logits: Logits, history: History) -> Logits:
        tokens, length = history.tokens, history.length[:, None]
        size = jnp.where(history.is_in_prompt, 0, state["no_repeat_ngram_size"])[:, None]
        rows, position = jnp.arange(len(tokens))[:, None], jnp.arange(tokens.shape[1])

        def compare_token(
            distance: Int[Array, ""], banned: Bool[Array, "rows buffer"]
        ) -> Bool[Array, "rows buffer"]:
            recent = tokens[rows, length - distance]
            return banned & (
                (distance >= size) | ((jnp.roll(tokens, distance, axis=1) == recent) & (recent >= 0))
            )

        banned = (size > 0) & (position >= size - 1) & (position < length) & (tokens >= 0)
        banned = jax.lax.fori_loop(1, jnp.minimum(size, length).max(), compare_token, banned)
        return logits.at[rows, jnp.where(banned, tokens, logits.shape[1])].set(-jnp.inf, mode="drop")
