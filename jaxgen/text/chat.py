"""Validates chat messages, and renders them to a prompt in which their content stays data."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.chat_template import ChatTemplate, map_tool_calls
from jaxgen.text.markup import SENTINEL, MarkedText
from jaxgen.text.responses.parser import ResponseParser
from jaxgen.text.responses.reasoning import find_phase
from jaxgen.text.tokenization import TextTokenizer
from jaxgen.text.tools import list_prompt_tools

type Message = Mapping[str, Any]
CHAT_OPTIONS = ("system", "tools", "chat_template_kwargs")
SYSTEM_ROLES = ("system", "developer")

# What a template writes before an answer that has no reasoning, and what it becomes if the prefill matches.
_REASONING_PREFILLS = (
    (re.compile(r"\A\s*<think>"), r"<think>\s*</think>\s*\Z", ""),
    (re.compile(r"</think>"), r"(<think>\n?)\s*</think>\s*\Z", r"\1"),
    (re.compile(r"\A<\|channel\|>"), r"<\|channel\|>final<\|message\|>\Z", ""),
)


class ChatMessage(NamedTuple):
    role: str
    content: MarkedText
    fields: dict[str, Any]  # All but `content`, with control tokens escaped.


class Chat:
    """One conversation under one template."""

    def __init__(
        self, tokenizer: TextTokenizer, messages: Sequence[Message], config: GenerationConfig
    ) -> None:
        self._tokenizer, self._splits_special_tokens = tokenizer, config.split_special_tokens
        if config.tool_choice != "auto":
            config = config.model_copy(update={"tools": list_prompt_tools(config)})
        if config.split_special_tokens and (config.tools or config.chat_template_kwargs):
            config = self._escape_template_inputs(config)
        self._template = ChatTemplate(tokenizer.transformers_tokenizer, config)
        # For a template that reads no `tools`, users describe them in a message.
        self._expects_calls = config.tool_choice != "none" and bool(
            config.tools
            or "builtin_tools" in config.chat_template_kwargs
            or not self._template.has_variable("tools")
        )
        self.messages = [self._parse_message(message) for message in messages]
        if config.system is not None and self.messages[0].role not in SYSTEM_ROLES:
            self.messages.insert(0, self._parse_message({"role": "system", "content": config.system}))
        last = self.messages[-1]
        self._has_prefill = last.role == "assistant" and config.continue_final_message
        if self._has_prefill and "tool_calls" in last.fields:
            raise JaxgenError(
                "The final message has `tool_calls`, so it cannot be continued. Add the tool's result."
            )
        self.prefill = last.content.text if self._has_prefill else ""
        self._template.check_renders_all(
            [message.fields for message in self.messages], add_generation_prompt=not self._has_prefill
        )

    def render(self, messages: Sequence[ChatMessage]) -> MarkedText:
        """Renders `self.messages`, or what truncation has kept of them."""
        escaped = [message.fields | {"content": message.content.escape()} for message in messages]
        if not self._has_prefill:
            return MarkedText.unescape(self._template.render(escaped, add_generation_prompt=True))
        # Templates trim and close a message, so a placeholder stands in for the prefill.
        prefill, placeholder = escaped[-1]["content"], f"prefill{SENTINEL}"
        escaped[-1]["content"] = placeholder
        head = self._template.render(escaped, add_generation_prompt=False).rpartition(placeholder)[0]
        for marker, empty_reasoning, replacement in _REASONING_PREFILLS:
            if marker.search(prefill):
                head = re.sub(empty_reasoning, replacement, head)
        return MarkedText.unescape(head + prefill)

    def create_response_parser(self, prompt_text: str) -> ResponseParser:
        """`prompt_text` is the result of `render`."""
        response_format = self._template.response_format
        phase = find_phase(response_format.reasoning, prompt_text.removesuffix(self.prefill), self.prefill)
        expects_calls = self._expects_calls and response_format.tools is not None
        return ResponseParser(
            response_format, phase, expects_calls, prompt_text if response_format.response_template else ""
        )

    def _parse_message(self, message: object) -> ChatMessage:
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
            raise JaxgenError(f"A chat message needs a `role` and a `content`, got {reprlib.repr(message)}.")
        if role == "developer" and not self._template.has_role(role):
            role = "system"
        # Tables and OpenAI's client write absent fields as null, but templates test for the key.
        fields = {name: value for name, value in message.items() if value is not None} | {"role": role}
        content = fields.pop("content", None)
        if calls := fields.pop("tool_calls", None):
            if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
                raise JaxgenError(f"`tool_calls` must be a list of objects, got {reprlib.repr(calls)}.")
            fields = map_tool_calls(fields | {"tool_calls": calls}, _parse_arguments)
        text = "" if content is None and calls else _join_content_parts(content)
        if not self._splits_special_tokens:
            return ChatMessage(role, MarkedText(text), fields)
        marked = self._tokenizer.mark_literals(text, is_assistant=role == "assistant")
        is_plain = len(fields) == 1 and role.isalpha()
        return ChatMessage(role, marked, fields if is_plain else self._escape_strings(fields))

    def _escape_template_inputs(self, config: GenerationConfig) -> GenerationConfig:
        """Tools and retrieved documents are data too. Other variables configure the template's markup."""
        variables = {
            name: self._escape_strings(value) if name == "documents" else value
            for name, value in config.chat_template_kwargs.items()
        }
        tools = tuple(self._escape_strings(config.tools))
        return config.model_copy(update={"tools": tools, "chat_template_kwargs": variables})

    def _escape_strings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.mark_literals(value).escape()
        if isinstance(value, Mapping):
            return {self._escape_strings(key): self._escape_strings(item) for key, item in value.items()}
        return list(map(self._escape_strings, value)) if isinstance(value, list | tuple) else value


def as_chat(prompt: Any) -> Any:
    """Wraps plain text in a user message, and returns any other prompt unchanged."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _join_content_parts(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        parts = [
            part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part for part in content
        ]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(parts)
    raise JaxgenError(f"A message's `content` must be text or text parts, got {reprlib.repr(content)}.")


def _parse_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes `arguments` as JSON text. A model's malformed arguments stay text."""
    if not isinstance(arguments := call.get("arguments"), str):
        return call
    try:
        return call | {"arguments": json.loads(arguments.strip() or "{}")}
    except ValueError:
        return call
