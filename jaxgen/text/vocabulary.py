"""The bytes of each token."""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tokenizers.pre_tokenizers import ByteLevel

from jaxgen.errors import JaxgenError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: list[bytes]  # By id. Empty for an id that the tokenizer does not use.
    special: frozenset[int]
    added: frozenset[int]  # Special tokens too.
    adds_prefix_space: bool  # The tokenizer puts a space before a text, and drops it when decoding.

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or backend.decoder is None:
            raise JaxgenError(f"{type(tokenizer).__name__} is not supported: it has no decoder.")
        steps = {step["type"]: step for step in _flatten_decoders(json.loads(backend.decoder.__getstate__()))}
        to_bytes = _create_piece_decoder(steps)
        added = backend.get_added_tokens_decoder()
        ids = backend.get_vocab()
        pieces = [b""] * (max(ids.values()) + 1)
        for text, token_id in ids.items():
            pieces[token_id] = to_bytes(text)
        for token_id, token in added.items():
            # Added tokens are stored as plain text, but SentencePiece's may contain its space symbol.
            if token.special or "ByteLevel" in steps:
                pieces[token_id] = token.content.encode()
        special = {token_id for token_id, token in added.items() if token.special}
        return cls(
            pieces=pieces,
            special=frozenset(special.union(tokenizer.all_special_ids)),
            added=frozenset(added),
            adds_prefix_space="Strip" in steps
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        )

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))

    def get_piece(self, token_id: int) -> bytes:
        """Returns no bytes for a model's id that the tokenizer lacks."""
        return self.pieces[token_id] if 0 <= token_id < len(self.pieces) else b""

    def decode(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.get_piece, token_ids)).decode(errors="replace")

    def get_character_offsets(self, token_ids: Iterable[int]) -> list[int]:
        """Returns the offset in `decode(token_ids)` of the character in which each token starts."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        lengths = (len(decoder.decode(self.get_piece(token_id))) for token_id in token_ids)
        return list(itertools.accumulate(lengths, initial=0))[:-1]

    def starts_mid_character(self, token_id: int) -> bool:
        """Whether the token's first byte is a UTF-8 continuation byte."""
        return b"\x80" <= self.get_piece(token_id) < b"\xc0"

    def is_compatible_with(self, other: "Vocabulary") -> bool:
        """Whether each common id, except added tokens, has the same bytes in both."""
        pairs = enumerate(zip(self.pieces, other.pieces, strict=False))
        added = self.added | other.added
        return all(piece == other_piece or token in added for token, (piece, other_piece) in pairs)

    def contains_special_token(self, text: bytes) -> bool:
        return any(self.pieces[token_id] in text for token_id in self.special)

    def find_unencodable_characters(self, text: str) -> list[str]:
        """Returns the characters of `text` with a byte that no token has."""
        return [character for character in text if not self._alphabet.issuperset(character.encode())]

    @cached_property
    def _alphabet(self) -> frozenset[int]:
        return frozenset(b"".join(self.pieces))


def _flatten_decoders(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield decoder
    for step in decoder.get("decoders", ()):
        yield from _flatten_decoders(step)


def _create_piece_decoder(steps: dict[str, Any]) -> Callable[[str], bytes]:
    if "ByteLevel" in steps:
        # The alphabet has each printable byte as itself, and a higher code point for each other, in order.
        alphabet, all_bytes = set(map(ord, ByteLevel.alphabet())), set(range(256))
        to_latin1 = dict(zip(sorted(alphabet - all_bytes), sorted(all_bytes - alphabet), strict=True))
        return lambda text: text.translate(to_latin1).encode("latin-1", errors="replace")
    if "Metaspace" in steps or "Replace" in steps:
        byte_fallback = "ByteFallback" in steps
        return lambda text: (
            bytes.fromhex(byte[1])
            if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(text))
            else text.replace("▁", " ").encode()
        )
    raise JaxgenError(
        f"The tokenizer decodes with {', '.join(steps)}. Only byte-level BPE and SentencePiece are supported."
    )
