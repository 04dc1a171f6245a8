"""Encodes text, token ids, chats and embeddings to the tokens that the model starts from."""

import hashlib
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.chat import CHAT_OPTIONS, Chat, ChatMessage, Message
from jaxgen.text.markup import MarkedText, TemplateText
from jaxgen.text.responses.parser import ResponseParser
from jaxgen.text.tokenization import TextTokenizer
from jaxgen.text.truncation import truncate_chat, truncate_tokens
from jaxgen.text.vocabulary import Vocabulary

type PromptInput = str | Sequence[int] | Sequence[Message] | Any  # Or embeddings, or audio.

EMBEDDED = -1  # The token id of a position that is given as an embedding.
_PROMPT_TYPES = str, list, tuple


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    healed_bytes: bytes = b""  # The bytes of the last token, which token healing removed.
    response_parser: ResponseParser | None = None  # For a chat.
    drops_leading_space: bool = False  # The first new token's space is SentencePiece's prefix.
    truncated: int = 0  # The number of tokens that `truncate` removed.
    embeddings: np.ndarray | None = None  # One for each token id. Used where the id is EMBEDDED.
    source: "Prompt | None" = None  # The encoder's input.
    # More prompt tokens, each the model's choice among these ids.
    pending_choices: tuple[tuple[int, ...], ...] = ()

    @property
    def is_chat(self) -> bool:
        return self.response_parser is not None

    @property
    def length(self) -> int:
        """The number of tokens before healing."""
        return len(self.token_ids) + bool(self.healed_bytes) + len(self.pending_choices)

    @cached_property
    def fingerprint(self) -> int:
        """A hash of the token ids and embeddings."""
        arrays = (np.array(self.token_ids), *([] if self.embeddings is None else [self.embeddings]))
        return int.from_bytes(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest())


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes prompts for a decoder-only model."""

    tokenizer: Any
    vocabulary: Vocabulary
    vocab_size: int  # The model's, which can differ from the tokenizer's.
    context_length: int
    embedding_size: int | None = None  # None if the model takes no embeddings.

    def check_options(self, config: GenerationConfig) -> None:
        """Raises for options that no prompt could work with."""
        for name in ("language", "task"):
            if value := getattr(config, name):
                raise JaxgenError(f"`{name}` is {value!r}, but only Whisper has this option.")

    def encode(self, prompt: PromptInput, config: GenerationConfig, suffix: str = "") -> Prompt:
        """`suffix` is more text, tokenised together with a prompt that is text or a chat."""
        if hasattr(prompt, "tolist"):
            prompt = [prompt] if _is_embedding(prompt) else prompt.tolist()
        if not isinstance(prompt, _PROMPT_TYPES):
            raise JaxgenError(
                f"A prompt must be text, token ids or chat messages, got {reprlib.repr(prompt)}."
            )
        items: Sequence[Any] = prompt
        if not isinstance(prompt, str) and items and isinstance(items[0], Mapping):
            return self._encode_chat(items, config, suffix)
        for name in CHAT_OPTIONS:
            if getattr(config, name):
                raise JaxgenError(f"`{name}` needs a chat, but this prompt is plain.")
        if isinstance(prompt, str):
            ids = self._encode_text(prompt, config, suffix)
        elif set(map(type, items)) == {int}:  # The checks below take a microsecond per token.
            ids = list(items)
        elif any(map(_is_embedding, items)):
            return self._encode_embeddings(items, config)
        else:
            ids = parse_token_ids(items)
        ids = self.check_token_ids(ids or [get_start_token(config)])
        indices = self._select_kept_indices(ids, config)
        kept = ids if len(indices) == len(ids) else [ids[index] for index in indices]
        healed_bytes = self._get_healed_bytes(kept, config) if isinstance(prompt, str) else b""
        starts_text = len(kept) == 1 and kept[0] in self.vocabulary.special
        return Prompt(
            token_ids=kept[:-1] if healed_bytes else kept,
            healed_bytes=healed_bytes,
            drops_leading_space=self.vocabulary.adds_prefix_space and starts_text,
            truncated=len(ids) - len(kept),
        )

    def prefetch_prompts(self, prompts: Iterable[object]) -> None:
        """Makes the next `encode` of each plain text among `prompts` cheap."""
        self._text_tokenizer.prefetch_prompts([text for text in prompts if type(text) is str])

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids of `text` alone, with no BOS or EOS."""
        return self.check_token_ids(self._text_tokenizer.encode(MarkedText(text)))

    def check_token_ids(self, ids: list[int]) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            invalid = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise JaxgenError(
                f"The prompt has token id {invalid}, but the model's ids end at {self.vocab_size - 1}."
            )
        return ids

    @cached_property
    def _text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    def _encode_text(self, text: str, config: GenerationConfig, suffix: str) -> list[int]:
        self._check_character_count(text + suffix, config)
        is_template = isinstance(text, TemplateText) and config.split_special_tokens
        marked = (
            self._text_tokenizer.mark_literals(text).append(suffix)
            if is_template
            else MarkedText(text + suffix)
        )
        ids = self._text_tokenizer.encode(marked, add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1] and ids[0] in self.vocabulary.special:
            # The tokenizer may have added a BOS before the one that the text has.
            return ids[ids.count(ids[0]) > self._text_tokenizer.encode(marked).count(ids[0]) :]
        return ids

    def _encode_chat(self, messages: Sequence[Message], config: GenerationConfig, suffix: str) -> Prompt:
        try:
            chat = Chat(self._text_tokenizer, messages, config)
        except RecursionError:
            raise JaxgenError("`messages` are nested too deeply.") from None

        rendered = MarkedText("")  # The latest rendering.

        def encode_messages(selected: Sequence[ChatMessage]) -> list[int]:
            nonlocal rendered
            rendered = chat.render(selected)
            marked = rendered.append(suffix)
            self._check_character_count(marked.text, config)
            return self._text_tokenizer.encode(marked)

        def count_excess(selected: Sequence[ChatMessage]) -> int:
            return len(encode_messages(selected)) - budget

        budget = self._get_token_budget(config)
        ids = kept = encode_messages(chat.messages) or [get_start_token(config)]
        if len(ids) > budget and config.truncate:
            kept = encode_messages(
                truncate_chat(chat.messages, count_excess, config.truncate, self._text_tokenizer)
            )
        self._check_token_count(len(kept), config)
        healed_bytes = self._get_healed_bytes(self.check_token_ids(kept), config)
        if len(healed_bytes) > len(chat.prefill.encode()):  # The token extends into the markup.
            healed_bytes = b""
        parser = chat.create_response_parser(rendered.text)
        return Prompt(
            kept[:-1] if healed_bytes else kept, healed_bytes, parser, truncated=len(ids) - len(kept)
        )

    def _encode_embeddings(self, items: Sequence[Any], config: GenerationConfig) -> Prompt:
        if self.embedding_size is None:
            raise JaxgenError("This model does not take a prompt as embeddings.")
        ids: list[int] = []
        parts = []
        for item in items:
            if _is_embedding(item):
                part = np.atleast_2d(np.asarray(item, np.float32))
                if part.shape[1:] != (self.embedding_size,) or not len(part):
                    raise JaxgenError(
                        f"Embeddings must have the shape [positions, {self.embedding_size}], "
                        f"got {list(item.shape)}."
                    )
                ids += [EMBEDDED] * len(part)
            else:
                item_ids = self.check_token_ids(parse_token_ids(np.atleast_1d(item).tolist()))
                ids += item_ids
                part = np.zeros((len(item_ids), self.embedding_size), np.float32)
            parts.append(part)
        kept = list(self._select_kept_indices(ids, config))
        return Prompt(
            [ids[index] for index in kept],
            truncated=len(ids) - len(kept),
            embeddings=np.concatenate(parts)[kept],
        )

    def _get_token_budget(self, config: GenerationConfig) -> int:
        """Returns the maximum number of prompt tokens."""
        if not config.truncate:
            return self.context_length - 1
        max_length = min(self.context_length, config.max_length or self.context_length)
        return max_length - (config.max_new_tokens or 1)

    def _select_kept_indices(self, ids: list[int], config: GenerationConfig) -> Sequence[int]:
        kept: Sequence[int] = range(len(ids))
        if config.truncate and len(ids) > (budget := self._get_token_budget(config)):
            kept = truncate_tokens(ids, budget, config.truncate, self.vocabulary) or kept
        self._check_token_count(len(kept), config)
        return kept

    def _get_healed_bytes(self, ids: list[int], config: GenerationConfig) -> bytes:
        if config.token_healing is False or len(ids) < 2 or ids[-1] in self.vocabulary.added:
            return b""
        piece = self.vocabulary.pieces[ids[-1]]
        return piece if config.token_healing is True or piece.decode(errors="replace").isspace() else b""

    def _check_character_count(self, text: str, config: GenerationConfig) -> None:
        """Rejects text that cannot fit, before the cost of tokenising it."""
        if not config.truncate and len(text) > self.context_length * self.vocabulary.longest_piece:
            raise self._create_length_error(f"{len(text):,} characters")

    def _check_token_count(self, token_count: int, config: GenerationConfig) -> None:
        if token_count <= (budget := self._get_token_budget(config)):
            return
        if not config.truncate:
            raise self._create_length_error(f"{token_count:,} tokens")
        raise JaxgenError(
            f"`truncate` cannot cut the prompt to the {max(budget, 0):,} tokens that `max_new_tokens` and "
            f"`max_length` leave of a context of {self.context_length:,}."
        )

    def _create_length_error(self, size: str) -> JaxgenError:
        return JaxgenError(
            f"The prompt has {size}, which leaves no room in a context of {self.context_length:,} tokens. "
            "Shorten it, or set `truncate` to `left` or `right`."
        )


def parse_token_ids(items: Sequence[Any]) -> list[int]:
    for item in items:
        if not isinstance(item, numbers.Integral) or isinstance(item, bool):
            raise JaxgenError(
                "A prompt that is a list must have token ids, arrays of embeddings or chat messages, "
                f"got {reprlib.repr(item)}."
            )
    return list(map(int, items))


def get_start_token(config: GenerationConfig) -> int:
    if config.bos_token_id is None:
        raise JaxgenError("The prompt is empty, and there is no BOS token to start from. Set `bos_token_id`.")
    return config.bos_token_id


def _is_embedding(item: object) -> bool:
    return "float" in str(getattr(item, "dtype", ""))  # NumPy does not count bfloat16 as a float.
