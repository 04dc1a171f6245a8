"""Lays requests and runs of their tokens out as arrays, for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgen.cache.tokens import Tokens
from jaxgen.decode.auxiliary import AuxiliaryPrompts
from jaxgen.decode.rows import Prompts
from jaxgen.transforms.base import Request
from jaxgen.transforms.rules import Rules


class Span(NamedTuple):
    """Some of one row's tokens."""

    tokens: Sequence[int]  # All of them.
    embeddings: np.ndarray | None
    positions: range


def pack_tokens(spans_by_group: Sequence[Sequence[Span]], size: int, embed: int = 0) -> Tokens:
    """Packs each group's spans, which belong to its rows 0, 1, 2 and so on, and pads them to `size`."""
    ids, positions, rows, lengths = np.zeros((4, size * len(spans_by_group)), np.int32)
    positions[:] = -1
    embeddings = np.zeros((len(ids), embed), np.float32) if embed else None
    for group, spans in enumerate(spans_by_group):
        end = group * size
        for row, span in enumerate(spans):
            part, start, end = (
                slice(span.positions.start, span.positions.stop),
                end,
                end + len(span.positions),
            )
            ids[start:end], positions[start:end] = span.tokens[part], np.arange(part.start, part.stop)
            rows[start:end], lengths[start:end] = row, len(span.tokens)
            if embeddings is not None and span.embeddings is not None:
                vectors = span.embeddings[part]
                embeddings[start : start + len(vectors)] = vectors
    return Tokens(ids, positions, rows, lengths, embeddings)  # type: ignore[arg-type]


def pack_prompts(
    rules: Rules, rows: Sequence[tuple[Request, Sequence[int]] | None], buffer: int, default_request: Request
) -> Prompts:
    """Each row is a request and its tokens so far. An empty slot takes the options of `default_request`."""
    tokens, sizes = np.zeros((len(rows), buffer), np.int32), np.zeros((4, len(rows)), np.int32)
    last_embedding = np.zeros((len(rows), rules.embed), np.float32)
    transforms = rules.transforms
    options = [tuple(transform.options(default_request) for transform in transforms)] * len(rows)
    for slot, row in enumerate(rows):
        if row:
            request, row_tokens = row
            prompt = request.prompt
            tokens[slot, : len(row_tokens)] = row_tokens
            sizes[:, slot] = (
                len(prompt.token_ids),
                len(row_tokens),
                len(prompt.healed_bytes),
                len(prompt.pending_choices),
            )
            options[slot] = tuple(transform.options(request) for transform in transforms)
            if prompt.embeddings is not None:
                last_embedding[slot] = prompt.embeddings[-1]
    stacked = jax.tree.map(lambda *values: np.array(values), *options)
    auxiliaries = tuple(_pack_auxiliary_prompts(key, rows) for key in rules.model_transforms)
    return Prompts(tokens, *sizes, last_embedding if rules.embed else None, stacked, auxiliaries)  # type: ignore[arg-type, call-arg]


def _pack_auxiliary_prompts(key: int, rows: Sequence[tuple[Request, object] | None]) -> AuxiliaryPrompts:
    values = np.zeros((3, len(rows)), np.int32)
    for slot, row in enumerate(rows):
        if row and (prompt := row[0].auxiliary_prompts.get(key)):
            values[:, slot] = len(prompt.token_ids), len(row[0].prompt.token_ids), prompt.token_ids[-1]
    return AuxiliaryPrompts(*values)


def pad_each[T](by_group: Sequence[Sequence[T]], size: int, fill: T) -> list[T]:
    """Concatenates the groups' lists, each padded to `size`."""
    return [item for items in by_group for item in (*items, *[fill] * (size - len(items)))]
