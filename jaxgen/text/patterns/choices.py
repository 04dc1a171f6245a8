"""Spells each of `choices` in the tokens that the tokenizer gives it after the prompt."""

from collections.abc import Sequence
from typing import Any

from jaxgen.text.patterns.nfa import FIRST_TOKEN_SYMBOL
from jaxgen.text.vocabulary import Vocabulary

_CONTEXT_TOKEN_COUNT = 4


def get_context(token_ids: Sequence[int], vocabulary: Vocabulary) -> str:
    """Returns the end of a prompt's text, which is all that can change how a choice is tokenised."""
    text = b""
    for token in token_ids[-_CONTEXT_TOKEN_COUNT:]:
        text = b"" if token < 0 or token in vocabulary.added else text + vocabulary.get_piece(token)
    return text.decode(errors="ignore")


def spell_choice(text: bytes, context: str, tokenizer: Any, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Returns automaton symbols: token ids, or else bytes if the tokenizer does not reproduce `text`."""
    # A token that spans the end of the prompt cannot be generated. A newline nearly always ends a token.
    for before in (context, "\n", ""):
        encoding = tokenizer.backend_tokenizer.encode(
            before + text.decode(errors="replace"), add_special_tokens=False
        )
        tokens, spelled = [], b""
        for token in reversed(encoding.ids):
            if len(spelled) >= len(text):
                break
            tokens.append(token)
            spelled = vocabulary.get_piece(token) + spelled
        if spelled == text and vocabulary.special.isdisjoint(tokens):
            return tuple(FIRST_TOKEN_SYMBOL + token for token in reversed(tokens))
    return tuple(text)
