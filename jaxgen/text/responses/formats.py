"""How chat templates write reasoning and tool calls. Each format is data, detected from the template."""

# ruff: noqa: RUF001 (DeepSeek's markers have fullwidth bars)

import functools
import json
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class ReasoningFormat:
    """A response is `opening`, a thought, `closing`, `separator`, `answer_header` and the answer.

    The thought is optional. The first byte of `closing` must not recur in it.
    """

    signature: str  # A regular expression that finds this format in a template's source.
    opening: str
    closing: str
    separator: str
    answer_header: str = ""  # A tool call has none.
    markup_pattern: str = "(?!)"  # Other markup that is left out of the content.
    has_leading_newline: bool = False  # The model writes a newline before `opening`.

    @property
    def is_separator_optional(self) -> bool:
        """Models differ in how many newlines they write."""
        return self.separator.isspace()


@dataclass(frozen=True)
class ArgumentTags:
    """An argument is `before_key`, its key, `after_key`, its value and `after_value`.

    A string has no quotes, and any other value is JSON.
    """

    before_key: str
    after_key: str
    after_value: str
    keywords: tuple[str, str, str] = ("null", "true", "false")  # How the template spells these values.

    @property
    def closing_tag(self) -> str:
        return self.after_value.strip()


class CallSyntax(NamedTuple):
    """Regular expressions that read a call. They accept more than the template writes."""

    opening: str  # Its group `name` is the function's, unless the body is an `envelope`.
    body: Literal["envelope", "json", "tags", "keywords"]  # An envelope is JSON with the name and arguments.
    closing: str = ""
    is_unmarked: bool = False  # Only the name of a tool tells such a call from an answer in JSON.


@dataclass(frozen=True)
class ToolFormat:
    """A template writes a call as `before_name`, the name, `after_name`, the arguments and `closing`."""

    signature: str
    syntaxes: tuple[CallSyntax, ...]
    before_name: str
    after_name: str
    closing: str = ""
    tags: ArgumentTags | None = None  # None if the arguments are a JSON object.
    separator: str | None = "\n"  # Between calls. None if a response has only one.
    section: tuple[str, str] = ("", "")  # Around all the calls.


_HARMONY_CONSTRAINT = r"\s*(?:<\|constrain\|>)?\w*"
_HARMONY_RECIPIENT = r"\s*to=(?:functions\.)?(?P<name>[^\s<]+)"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_HARMONY_CALL_END = r"\s*(?:<\|call\|>|<\|end\|>|\Z)"

# In each table, the first format whose signature matches is used.
REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        signature=r"<\|channel\|>analysis",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        separator="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        markup_pattern=(
            rf"<\|channel\|>(?:final|commentary){_HARMONY_CONSTRAINT}<\|message\|>"
            r"|<\|end\|>|<\|start\|>assistant|<\|return\|>"
        ),
    ),
    "glm": ReasoningFormat("<think></think>", "<think>", "</think>", "\n\n", has_leading_newline=True),
    "think": ReasoningFormat("</?think>", "<think>", "</think>", "\n\n"),
}

TOOL_FORMATS = {
    "harmony": ToolFormat(
        signature=r"<\|channel\|>commentary",
        syntaxes=tuple(
            CallSyntax(rf"{header}{_HARMONY_CONSTRAINT}<\|message\|>", "json", _HARMONY_CALL_END)
            for header in (
                rf"{_HARMONY_RECIPIENT}\s*{_HARMONY_CHANNEL}",
                _HARMONY_CHANNEL + _HARMONY_RECIPIENT,
            )
        ),
        before_name=" to=functions.",
        after_name="<|channel|>commentary json<|message|>",  # The call ends with an EOS.
        separator=None,
    ),
    "deepseek": ToolFormat(
        signature="<｜tool▁sep｜>.*```json",
        syntaxes=(
            CallSyntax(
                r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>\S+)\s*```json",
                "json",
                r"\s*```\s*<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?",
            ),
        ),
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        closing="\n```<｜tool▁call▁end｜>",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "glm": ToolFormat(
        signature="<tool_call>.*<arg_key>",
        syntaxes=(CallSyntax(r"<tool_call>\s*(?P<name>[^\s<{]+)", "tags", r"\s*</tool_call>"),),
        before_name="<tool_call>",
        after_name="\n",
        closing="</tool_call>",
        tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    "qwen_xml": ToolFormat(
        signature="<tool_call>.*<parameter=",
        syntaxes=(
            CallSyntax(
                r"<tool_call>\s*<function=(?P<name>[^\s>]+)>", "tags", r"\s*</function>\s*</tool_call>"
            ),
        ),
        before_name="<tool_call>\n<function=",
        after_name=">\n",
        closing="</function>\n</tool_call>",
        tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n", keywords=("None", "True", "False")),
    ),
    "hermes": ToolFormat(
        signature="<tool_call>.*arguments",
        syntaxes=(CallSyntax("<tool_call>", "envelope", r"\s*</tool_call>"),),
        before_name='<tool_call>\n{"name": "',
        after_name='", "arguments": ',
        closing="}\n</tool_call>",
    ),
    "llama": ToolFormat(
        signature=r'<\|start_header_id\|>.*"parameters": ',
        syntaxes=(
            CallSyntax(r"<\|python_tag\|>(?P<name>\w+)\.call\(", "keywords", r"\)"),
            CallSyntax(r"<\|python_tag\|>", "envelope"),
            CallSyntax(r"\A\s*(?=\{)", "envelope", r"\s*\Z", is_unmarked=True),
        ),
        before_name='{"name": "',
        after_name='", "parameters": ',
        closing="}",
        separator=None,
    ),
}


@dataclass(frozen=True, eq=False)
class ResponseFormat:
    reasoning: ReasoningFormat | None
    tools: ToolFormat | None
    response_template: str | None = None  # The tokenizer's own description, as JSON, if both are None.

    def is_marker(self, token: str) -> bool:
        """Whether the parser must see this special token."""
        return token in self._markup

    @functools.cached_property
    def _markup(self) -> str:
        texts = [str(json.loads(self.response_template or "{}"))]
        if reasoning := self.reasoning:
            texts += [reasoning.opening, reasoning.closing, reasoning.separator, reasoning.markup_pattern]
        if tools := self.tools:
            texts += [syntax.opening + syntax.closing for syntax in tools.syntaxes]
        if tools and (tags := tools.tags):
            texts += [tags.before_key, tags.after_key, tags.after_value]
        return " ".join(texts).replace("\\", "")


@functools.cache
def detect_response_format(template: str, response_template: str | None = None) -> ResponseFormat:
    def find_format[F: (ReasoningFormat, ToolFormat)](formats: dict[str, F]) -> F | None:
        return next(
            (entry for entry in formats.values() if re.search(entry.signature, template, re.DOTALL)), None
        )

    reasoning, tools = find_format(REASONING_FORMATS), find_format(TOOL_FORMATS)
    return ResponseFormat(reasoning, tools, None if reasoning or tools else response_template)
