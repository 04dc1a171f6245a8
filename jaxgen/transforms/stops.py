"""Matches stop strings on the bytes of the new text, at any alignment with tokens."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen.text.detokenization import can_stop_span_special_tokens
from jaxgen.transforms.base import History, Request, Stage, Transform, round_capacity, static

# The text is held as symbols: a byte, plus flags that keep a match from splitting a special token.
_BYTE = 0x1FF
_PADDING = 0x100  # Equal to no byte.
_NO_START = 0x200
_NO_END = 0x400


class _Options(NamedTuple):
    stops: Int[Array, "rows stops width"]  # Aligned to the right, after -1s.
    skips_special: Bool[Array, "rows stops"]
    minimum: Int[Array, "rows"]
    drops_space: Bool[Array, "rows"]
    hides_special: Bool[Array, "rows"]


class _State(NamedTuple):
    options: _Options
    tail: Int[Array, "rows stops width"]  # The last symbols of the text.
    started: Bool[Array, "rows"]
    matched: Int[Array, "rows"]  # The stop that the last token completed, or -1.
    overshoot: Int[Array, "rows"]


class StopStrings(Transform):
    """Ends a row on the stop that ends first, or the longest of those that end together."""

    stage = Stage.FINISH
    internal_reports = ("stop", "overshoot")
    count: int = static(4)
    width: int = static(32)

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        sizes = [len(stop.encode()) for stop in request.config.stop_strings]
        return (
            cls(round_capacity(len(sizes), cls.count), round_capacity(max(sizes), cls.width))
            if sizes
            else None
        )

    def options(self, request: Request) -> tuple:
        stops = np.full((self.count, self.width), -1, np.int16)
        skips_special = np.zeros(self.count, bool)
        for index, stop in enumerate(map(str.encode, request.config.stop_strings)):
            stops[index, -len(stop) :] = list(stop)
            skips_special[index] = can_stop_span_special_tokens(stop, request.vocabulary, request.config)
        drops_space, hides_special = request.prompt.drops_leading_space, request.config.skip_special_tokens
        return stops, skips_special, request.min_new_tokens, drops_space, hides_special

    def start(self, options: tuple, history: History) -> _State:
        stop_options, zeros = _Options(*options), jnp.zeros_like(history.length)
        return _State(stop_options, jnp.full_like(stop_options.stops, _PADDING), zeros > 0, zeros - 1, zeros)

    def update(self, state: _State, token: Int[Array, "rows"], history: History) -> _State:
        options, special = state.options, history.table.special[token]
        symbols, size = _get_new_symbols(token, history, drop_space=options.drops_space & ~state.started)
        sizes = jnp.where(special[:, None] & options.skips_special, 0, size[:, None])
        sizes *= (history.generated >= 0)[:, None]
        text = jnp.concatenate([state.tail, jnp.repeat(symbols[:, None], self.count, axis=1)], axis=-1)

        # One window ends at each of the token's symbols.
        ends = jnp.arange(symbols.shape[1])
        windows = text[:, :, 1 + ends[:, None] + jnp.arange(self.width)]
        stops = options.stops[:, :, None]
        lengths = (options.stops >= 0).sum(axis=-1)
        is_first = jnp.arange(self.width) == self.width - lengths[..., None, None]
        compared = _BYTE | jnp.where(is_first, _NO_START, 0) | jnp.zeros(self.width, int).at[-1].set(_NO_END)
        matches = ((windows & compared == stops) | (stops < 0)).all(axis=-1)
        matches &= (ends < sizes[..., None]) & (lengths > 0)[..., None]
        matches &= (history.generated >= options.minimum)[:, None, None]

        end = matches.any(axis=1).argmax(axis=-1)
        first_matches = jnp.take_along_axis(matches, end[:, None, None], axis=-1)[..., 0]
        return _State(
            options,
            tail=jnp.take_along_axis(text, sizes[..., None] + jnp.arange(self.width), axis=-1),
            started=state.started | (~(special & options.hides_special) & (history.generated >= 0)),
            matched=jnp.where(first_matches.any(axis=1), (first_matches * lengths).argmax(axis=1), -1),
            overshoot=size - 1 - end,
        )

    def finished(self, state: _State, history: History) -> Bool[Array, "rows"]:
        return state.matched >= 0

    def report(self, state: _State) -> dict[str, Array]:
        return {"stop": state.matched, "overshoot": state.overshoot}


def _get_new_symbols(
    token: Int[Array, "rows"], history: History, drop_space: Bool[Array, "rows"]
) -> tuple[Int[Array, "rows longest_piece"], Int[Array, "rows"]]:
    """Returns the symbols that `token` adds to the text, and their count."""
    table = history.table
    piece, size = table.pieces[token].astype(jnp.int16), table.sizes[token]
    index = jnp.arange(piece.shape[1])
    flags = jnp.where(index > 0, _NO_START, 0) | jnp.where(index < size[:, None] - 1, _NO_END, 0)
    skipped = jnp.minimum(size, history.healing_byte_count + (drop_space & (piece[:, 0] == ord(" "))))
    symbols = piece | jnp.where(table.special[token][:, None], flags, 0).astype(jnp.int16)
    return jnp.take_along_axis(symbols, index + skipped[:, None], axis=1, mode="clip"), size - skipped
