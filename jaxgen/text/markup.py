"""Separates markup from data, so that a control token which data spells is tokenised as plain text."""

import functools
import itertools
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple, Self

import jinja2

from jaxgen.errors import JaxgenError

# Tracks a position through a Jinja template. Digits survive `tojson` and case filters, and data cannot guess
# random ones. The only 9 is the first digit, so no match overlaps the digits around it.
SENTINEL = "9" + "".join(secrets.choice("012345678") for _ in range(24))


class MarkedText(NamedTuple):
    """A text, and the offsets of the control tokens in it that are data."""

    text: str
    literal_offsets: frozenset[int] = frozenset()

    def slice(self, start: int, stop: int) -> "MarkedText":
        offsets = frozenset(offset - start for offset in self.literal_offsets if start <= offset < stop)
        return MarkedText(self.text[start:stop], offsets)

    def append(self, suffix: str) -> "MarkedText":
        return MarkedText(self.text + suffix, self.literal_offsets)

    def escape(self) -> str:
        """Puts the sentinel inside each literal token, where a template's own searches will not match it."""
        if not self.literal_offsets:
            return self.text
        cuts = [0, *sorted(offset + 1 for offset in self.literal_offsets), len(self.text)]
        return SENTINEL.join(self.text[start:stop] for start, stop in itertools.pairwise(cuts))

    @classmethod
    def unescape(cls, escaped: str) -> Self:
        first, *parts = escaped.split(SENTINEL)
        offsets, length = [], len(first)
        for part in parts:
            offsets.append(length - 1)
            length += len(part)
        return cls("".join([first, *parts]), frozenset(offsets))


class TemplateText(str):
    """The output of a Jinja template, in which only what the template's source spells is markup.

    `render` renders a given source with the row's values. It is called again only if both `source` and the
    output contain control tokens, with a second or third source that is the same for every row.
    """

    _source: str
    _render: Callable[[str], str]

    def __new__(cls, source: str, render: Callable[[str], str]) -> Self:
        self = super().__new__(cls, render(source))
        self._source, self._render = source, render
        return self

    def find_markup_offsets(self, control_tokens: frozenset[str]) -> frozenset[int]:
        for source in _mark_source(self._source, control_tokens):
            try:
                marked = MarkedText.unescape(self._render(source))
            except JaxgenError:
                continue
            if marked.text == self:
                return marked.literal_offsets
        return frozenset()


@functools.lru_cache(16)
def _mark_source(source: str, control_tokens: frozenset[str]) -> tuple[str, ...]:
    """Returns `source` with sentinels in all its control tokens, then in those outside Jinja expressions.

    The second serves a template that searches for a token, as in `text | replace("</s>", "")`.
    """
    offsets = {match.start() for token in control_tokens for match in re.finditer(re.escape(token), source)}
    for expression in re.finditer(r"\{\{", source):  # It can complete a token: `<extra_id_{{ index }}>`.
        head = source[: expression.start()]
        offsets.update(
            len(head) - size
            for token in control_tokens
            for size in range(2, len(token))
            if head.endswith(token[:size])
        )
    if not offsets:
        return ()
    marked = MarkedText(source, frozenset(offsets)).escape()
    lexemes = jinja2.Environment(keep_trailing_newline=True).lex(marked)
    return marked, "".join(
        text if kind == "data" else text.replace(SENTINEL, "") for _, kind, text in lexemes
    )
