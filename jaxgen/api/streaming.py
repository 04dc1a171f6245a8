"""Streams text as it is generated."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxgen.engine.completion import Completion, detokenize_row
from jaxgen.engine.row import Row
from jaxgen.text.vocabulary import Vocabulary


class Piece(NamedTuple):
    """A sample's pieces join to its completion's text. None has part of a character or of a stop string."""

    prompt: int  # Its index.
    sample: int
    text: str
    completion: Completion | None = None  # On the last piece.


def stream_pieces(chunks: Iterable[tuple[list[Row], list[Completion]]]) -> Iterator[Piece]:
    """Takes the running rows and the completions after each decode chunk."""
    emitted_lengths: dict[tuple[int, int], int] = {}
    for running, finished in chunks:
        for completion in finished:
            sample = completion.index, completion.sample
            yield Piece(*sample, completion.text[emitted_lengths.pop(sample, 0) :], completion)
        for row in running:
            sample = row.request.index, row.request.sample
            if text := _get_stable_text(row)[emitted_lengths.get(sample, 0) :]:
                emitted_lengths[sample] = emitted_lengths.get(sample, 0) + len(text)
                yield Piece(*sample, text)


def _get_stable_text(row: Row) -> str:
    """Returns the text that no later token can change. Beam search can change all of it."""
    if row.prompt_length is None or row.beams > 1:
        return ""
    text = detokenize_row(row.request, row.tokens, row.prompt_length).rstrip("\ufffd")
    stops = _list_visible_stops(row.request.config.stop_strings, row.request.vocabulary)
    partial_stop_lengths = (
        size for stop in stops for size in range(1, len(stop) + 1) if text.endswith(stop[:size])
    )
    return text[: len(text) - max(partial_stop_lengths, default=0)]


@functools.lru_cache(1024)
def _list_visible_stops(stops: tuple[str, ...], vocabulary: Vocabulary) -> set[str]:
    """Returns each stop string, with and without its special tokens."""
    special = [vocabulary.pieces[token].decode(errors="replace") for token in vocabulary.special]
    return {
        *stops,
        *(functools.reduce(lambda stop, token: stop.replace(token, ""), special, stop) for stop in stops),
    }
