"""Tokenises text in which some control tokens are data, and must be encoded as plain text."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from jaxgen.errors import JaxgenError
from jaxgen.text.markup import SENTINEL, MarkedText, TemplateText

# What a model writes within its own turn, around reasoning and tool calls. None starts another role's turn.
_ASSISTANT_MARKER = re.compile(
    r"think|thought|reasoning|tool.?(call|sep)|arg_(key|value)|python_tag|channel|\[ARGS]"
    r"|<\|(message|constrain|call)\|>",
    re.IGNORECASE,
)
_CHANNEL_SWITCH = re.compile(r"<\|end\|><\|start\|>assistant\b")  # gpt-oss, between reasoning and answer.
_MAX_PREFETCH_LENGTH = 2**15  # In characters. It bounds the memory of a batch's encodings.
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextTokenizer:
    """Wraps a transformers tokenizer. Text with no literal control token goes straight to its back end."""

    def __init__(self, tokenizer: Any) -> None:
        self.transformers_tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._prefetched: dict[str, list[int]] = {}

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The special tokens, and the other added tokens with which the chat template delimits messages.

        DeepSeek's role markers and Qwen's `<tool_response>` are not flagged as special. Added tokens that are
        ordinary text, such as Gemma's `<table>`, are not in the template.
        """
        template = str(self.transformers_tokenizer.chat_template or "")
        return frozenset(
            token.content
            for token in self._backend.get_added_tokens_decoder().values()
            if token.special
            or (
                re.fullmatch(r"[<\[].+[>\]]", token.content)
                and token.content in template
                and not _ASSISTANT_MARKER.search(token.content)
            )
        )

    def mark_literals(self, text: str, *, is_assistant: bool = False) -> MarkedText:
        """Marks control tokens as data, except a template's markup and an assistant's markers."""
        matches = list(self._pattern.finditer(text))
        if not matches:
            return MarkedText(text)
        markup: set[int] = set()
        if isinstance(text, TemplateText):
            markup.update(text.find_markup_offsets(self.control_tokens))
        if is_assistant:
            markup.update(match.start() for match in matches if _ASSISTANT_MARKER.search(match[0]))
            markup.update(
                offset for match in _CHANNEL_SWITCH.finditer(text) for offset in range(*match.span())
            )
        return MarkedText(text, frozenset(match.start() for match in matches) - markup)

    def prefetch_prompts(self, texts: Sequence[str]) -> None:
        """Encodes plain prompts on all cores, for the calls of `encode` that follow."""
        self._reset_backend()
        valid_texts = [
            text for text in texts if len(text) <= _MAX_PREFETCH_LENGTH and not _SURROGATE.search(text)
        ]
        encodings = self._backend.encode_batch_fast(valid_texts)
        self._prefetched = {text: encoding.ids for text, encoding in zip(valid_texts, encodings, strict=True)}

    def encode(self, marked: MarkedText, *, add_special_tokens: bool = False) -> list[int]:
        _check_unicode(marked.text)
        if not marked.literal_offsets:
            if add_special_tokens and (ids := self._prefetched.pop(marked.text, None)):
                return ids
            self._reset_backend()
            return self._backend.encode(marked.text, add_special_tokens=add_special_tokens).ids
        # Each control token that is markup becomes its alias, which only `_alias_backend` recognises.
        aliased = self._pattern.sub(
            lambda match: match[0] if match.start() in marked.literal_offsets else _get_alias(match[0]),
            marked.text,
        )
        backend, original_ids = self._alias_backend
        encoding = backend.encode(aliased, add_special_tokens=add_special_tokens)
        ids = []
        for token_id, token, is_added in zip(
            encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True
        ):
            if is_added:  # By the post-processor, which has the original ids.
                ids.append(token_id)
            elif token in self.control_tokens and token_id != self.transformers_tokenizer.unk_token_id:
                # A Unigram model, such as T5's, has the control tokens among its own pieces.
                ids += [piece.id for character in token for piece in backend.model.tokenize(character)]
            else:
                ids.append(original_ids.get(token_id, token_id))
        return ids

    def get_token_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the character span of each token. Tokens that share a character have the same span."""
        self._reset_backend()
        return self._backend.encode(text, add_special_tokens=False).offsets

    def _reset_backend(self) -> None:
        """transformers leaves the keywords of a user's last call to `lm.tokenizer` set on the back end."""
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.control_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _alias_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same pipeline with control tokens under aliases, and the original id of each added token.

        The text is not split into pieces to encode apart, as each would get SentencePiece's leading space.
        """
        backend = tokenizers.Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(backend, stage, getattr(self._backend, stage))
        added = {
            token_id: tokenizers.AddedToken(
                _get_alias(token.content) if token.content in self.control_tokens else token.content,
                **{flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
            for token_id, token in self._backend.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        original_ids = {token.content: token_id for token_id, token in added.items()}
        aliases = backend.get_added_tokens_decoder()
        return backend, {alias_id: original_ids[token.content] for alias_id, token in aliases.items()}


def _get_alias(token: str) -> str:
    return token[0] + SENTINEL + token[1:]


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxgenError(f"The prompt has an unpaired surrogate at character {error.start}.") from None
