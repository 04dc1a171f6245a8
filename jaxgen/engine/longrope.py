"""Longrope switches its frequencies once a row outgrows the short context, which invalidates the row's keys.

The scheduler then preempts the row, and so recomputes it. Whatever cannot be recomputed must not cross over.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxgen.errors import JaxgenError


class RopeSwitch(NamedTuple):
    short_context: int | None  # None for a model whose frequencies never change.

    def is_past(self, token_count: int) -> bool:
        return self.short_context is not None and token_count > self.short_context

    def limit_length(self, start_length: int, max_length: int) -> int:
        """Returns the length that a row of `start_length` tokens can reach without being recomputed."""
        if self.short_context is None or self.is_past(start_length):
            return max_length
        return min(max_length, self.short_context + 1)

    def check_not_crossed(self, start_lengths: Sequence[int], max_length: int) -> None:
        if self.limit_length(min(start_lengths), max_length) < max_length:
            raise JaxgenError(
                f"A row may grow to {max_length:,} tokens, past the {self.short_context:,} where this "
                "model's rope changes. Use `lm.generate`, or lower `max_new_tokens`."
            )
