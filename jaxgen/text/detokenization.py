"""Detokenises new tokens, independently of the prompt's."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jaxgen.settings.options import GenerationConfig
from jaxgen.text.vocabulary import Vocabulary


class StopMatch(NamedTuple):
    text: str
    overshoot: int  # Bytes of the last token that come after the stop.


def can_stop_span_special_tokens(stop: bytes, vocabulary: Vocabulary, config: GenerationConfig) -> bool:
    """Whether `stop` can match across a special token: one that is skipped, and that `stop` lacks."""
    return config.skip_special_tokens and not vocabulary.contains_special_token(stop)


def detokenize(
    token_ids: Sequence[int],
    vocabulary: Vocabulary,
    config: GenerationConfig,
    *,
    healed_byte_count: int = 0,
    drop_leading_space: bool = False,
    stop: StopMatch | None = None,
    marker_ids: frozenset[int] = frozenset(),
) -> str:
    """Returns the text of `token_ids`, without the first `healed_byte_count` bytes, which are prompt.

    The special tokens `marker_ids` are never skipped.
    """
    skipped_ids = vocabulary.special if config.skip_special_tokens else frozenset()
    hidden = list(map(skipped_ids.__contains__, token_ids))
    pieces = list(map(vocabulary.pieces.__getitem__, token_ids))
    if pieces:
        pieces[0] = pieces[0][healed_byte_count:]
    if drop_leading_space and False in hidden:
        first = hidden.index(False)
        pieces[first] = pieces[first].removeprefix(b" ")
    if stop:
        stop_bytes = stop.text.encode()
        skips_special = can_stop_span_special_tokens(stop_bytes, vocabulary, config)
        excess_bytes = stop.overshoot + (0 if config.include_stop_string else len(stop_bytes))
        for index in reversed(range(len(pieces))):
            if not (skips_special and hidden[index]):
                cut = min(excess_bytes, len(pieces[index]))
                pieces[index] = pieces[index][: len(pieces[index]) - cut]
                excess_bytes -= cut
    if marker_ids:
        hidden = list(map((skipped_ids - marker_ids).__contains__, token_ids))
    visible = itertools.compress(pieces, map(operator.not_, hidden))
    return b"".join(visible).decode(errors="replace")
