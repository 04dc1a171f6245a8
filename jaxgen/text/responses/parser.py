"""Parses the tokens of a response."""

import functools
import json
import re
from typing import NamedTuple

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.responses.formats import ResponseFormat
from jaxgen.text.responses.reasoning import Phase, split_thought
from jaxgen.text.responses.tool_calls import ToolCall, extract_tool_calls
from jaxgen.text.tools import list_callable_tools
from jaxgen.text.vocabulary import Vocabulary


class Response(NamedTuple):
    reasoning: str | None
    content: str | None
    tool_calls: list[ToolCall]


class ResponseParser(NamedTuple):
    """How to read what follows one prompt."""

    format: ResponseFormat
    phase: Phase
    expects_calls: bool
    prompt_text: str = ""  # Kept only for a `response_template`.

    def parse(self, text: str, config: GenerationConfig, *, is_cut: bool) -> Response:
        """`text` has the tokens of `get_marker_ids`, and no EOS. `is_cut` is true if the limit ended it."""
        if self.format.response_template and not config.structure:
            return self._parse_by_response_template(self.format.response_template, text, config)
        reasoning, tool_format, thought = self.format.reasoning, self.format.tools, None
        answer: str | None = text
        if reasoning:
            is_constrained = config.structure is not None
            thought, answer = split_thought(
                text, reasoning, self.phase, is_constrained=is_constrained, is_cut=is_cut
            )
        if answer is None or config.structure not in (None, "tool_choice"):
            return Response(thought, answer, [])
        calls: list[ToolCall] = []
        if tool_format and self.expects_calls:
            answer, calls = extract_tool_calls(answer, tool_format, list_callable_tools(config))
        if reasoning:
            answer = re.sub(reasoning.markup_pattern, "", answer)
        calls = calls if config.parallel_tool_calls else calls[:1]
        return Response(thought, (answer or None) if calls else answer, calls)

    def is_identity(self, config: GenerationConfig) -> bool:
        """Whether the content is always the completion's text, so that there is nothing to parse."""
        has_markup = self.format.reasoning or self.expects_calls or self.format.response_template
        return config.skip_special_tokens and not has_markup

    def check_options(self, config: GenerationConfig) -> None:
        if config.thinking_token_budget is not None and not self.format.reasoning:
            raise JaxgenError(
                f"`thinking_token_budget` is {config.thinking_token_budget}, "
                "but the chat template has no reasoning markers."
            )
        if config.structure != "tool_choice":
            return
        if not list_callable_tools(config):
            raise JaxgenError("`tool_choice` requires a call, but `tools` has no function that it allows.")
        if not self.format.tools:
            raise JaxgenError(
                "`tool_choice` requires a call, but the chat template has no known format for tool calls."
            )

    def get_marker_ids(self, vocabulary: Vocabulary) -> frozenset[int]:
        """Returns the special tokens that the parser must see, even with `skip_special_tokens`."""
        return _find_marker_ids(self.format, vocabulary)

    def _parse_by_response_template(self, template: str, text: str, config: GenerationConfig) -> Response:
        from transformers.utils.chat_parsing import parse_response  # Slow to import.

        try:
            message = parse_response(
                text, json.loads(template), prefix=self.prompt_text, tools=list(config.tools)
            )
        except Exception:  # It has no error type of its own for a malformed response.
            return Response(None, text, [])
        thought = message.get("reasoning_content") or message.get("thinking")
        return Response(thought or None, message.get("content") or None, message.get("tool_calls") or [])


@functools.lru_cache(16)
def _find_marker_ids(response_format: ResponseFormat, vocabulary: Vocabulary) -> frozenset[int]:
    return frozenset(
        token for token in vocabulary.special if response_format.is_marker(vocabulary.decode([token]))
    )
