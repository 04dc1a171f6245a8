"""Extends the automaton of an answer with what comes before it, such as a thought, which stays free."""

import functools
import re
from collections.abc import Sequence

from jaxgen.text.patterns.characters import merge_ranges
from jaxgen.text.patterns.dfa import Dfa, Edge, split_edges
from jaxgen.text.patterns.nfa import FIRST_TOKEN_SYMBOL, CounterDfa
from jaxgen.text.responses.formats import ReasoningFormat
from jaxgen.text.responses.reasoning import Phase
from jaxgen.text.vocabulary import Vocabulary

_NEWLINE = ord("\n")


@functools.lru_cache(256)
def spell_markup(text: str, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Returns automaton symbols: the id of each marker that is an added token, and bytes for the rest."""
    encoded, pieces = text.encode(), vocabulary.pieces
    ids = {
        pieces[token]: token
        for token in vocabulary.added
        if pieces[token][:1] == b"<" and pieces[token] in encoded
    }
    pattern = b"|".join([*map(re.escape, sorted(ids, key=len, reverse=True)), b"(?s:.)"])
    return tuple(
        FIRST_TOKEN_SYMBOL + ids[part] if part in ids else part[0] for part in re.findall(pattern, encoded)
    )


class PreambleBuilder:
    """Adds states to a copy of a deterministic automaton. A method returns the start of its part."""

    def __init__(self, answer: CounterDfa, vocabulary: Vocabulary) -> None:
        self._edges, self._accepting = list(answer.dfa.edges), list(answer.dfa.accepting)
        self._countings, self._vocabulary = list(answer.countings), vocabulary
        self.result = CounterDfa(Dfa(self._edges, self._accepting), self._countings)

    def add_reasoning(self, reasoning: ReasoningFormat, phase: Phase, *, is_call: bool) -> int:
        """Reads the markers as `split_thought` does, from `phase` up to the answer at state 0."""
        start = answer = self._add_markup("" if is_call else reasoning.answer_header, 0)
        if reasoning.is_separator_optional:
            for _ in reasoning.separator:
                start = self._add_optional_newline(start, answer)
        else:
            start = self._add_markup(reasoning.separator, answer)
        if phase is Phase.SEPARATOR:
            return start
        thought = self._add_thought(reasoning.closing.encode(), start)
        if phase is Phase.THOUGHT:
            return thought
        start = self._add_markup(reasoning.opening, thought, answer)
        if not reasoning.has_leading_newline:
            return start
        after_newline = self._add_markup(reasoning.opening, thought, self._follow_edge(answer, _NEWLINE))
        return self.add_branch(start, _NEWLINE, after_newline)

    def add_branch(self, original: int | None, symbol: int, target: int) -> int:
        """Adds a copy of the state `original`, in which `symbol` leads to `target`."""
        self._edges.append(
            _override_edges([] if original is None else self._edges[original], [(symbol, symbol, target)])
        )
        self._accepting.append(original is not None and self._accepting[original])
        self._countings.append(None if original is None else self._countings[original])
        return len(self._edges) - 1

    def _follow_edge(self, state: int | None, symbol: int) -> int | None:
        edges = () if state is None else self._edges[state]
        return next((target for low, high, target in edges if low <= symbol <= high), None)

    def _add_markup(self, text: str, target: int, alternative: int | None = None) -> int:
        """`text` leads to `target`. Any other input is read as the state `alternative` would read it."""
        symbols, alternatives = spell_markup(text, self._vocabulary), [alternative]
        for symbol in symbols[:-1]:
            alternatives.append(self._follow_edge(alternatives[-1], symbol))
        for symbol, original in reversed(list(zip(symbols, alternatives, strict=False))):
            target = self.add_branch(original, symbol, target)
        return target

    def _add_optional_newline(self, target: int, alternative: int) -> int:
        state = self.add_branch(alternative, _NEWLINE, target)
        # The parser removes a newline here, so it cannot be the start of a choice's token.
        self._edges[state] = [
            edge
            for edge in self._edges[state]
            if self._vocabulary.get_piece(edge[0] - FIRST_TOKEN_SYMBOL)[:1] != b"\n"
        ]
        return state

    def _add_thought(self, closing: bytes, target: int) -> int:
        """Reads any tokens through the first `closing`. There is a state for each of its proper prefixes."""
        start = len(self._edges)
        states = [*range(start, start + len(closing)), target]
        special = merge_ranges((FIRST_TOKEN_SYMBOL + token,) * 2 for token in self._vocabulary.special)
        anything = [(low, high, start) for low, high in ((0, FIRST_TOKEN_SYMBOL - 1), *special)]
        closing_tokens = [
            (FIRST_TOKEN_SYMBOL + token, FIRST_TOKEN_SYMBOL + token, target)
            for token in self._vocabulary.special
            if self._vocabulary.get_piece(token) == closing
        ]
        restarts = _override_edges(anything, [(closing[0], closing[0], states[1]), *closing_tokens])
        for byte, following in zip(closing, states[1:], strict=True):
            self._edges.append(_override_edges(restarts, [(byte, byte, following)]))
            self._accepting.append(False)
            self._countings.append(None)
        return start


def _override_edges(edges: Sequence[Edge[int]], overrides: Sequence[Edge[int]]) -> list[Edge[int]]:
    return [(low, high, targets[-1]) for low, high, targets in split_edges([*edges, *overrides])]
