"""Renders a chat template, and finds out which variables, roles and messages it supports."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import fsspec
import jinja2

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.locations import wrap_io_errors
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.responses.formats import detect_response_format

_MAX_CHECKED_LAYOUTS = 4096
_JINJA_TAG = re.compile(r"\{[{%]")


class ChatTemplate:
    """The template that a tokenizer selects for `config`. transformers renders it in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, config: GenerationConfig) -> None:
        check_chat_options(tokenizer, config)
        self._tokenizer, self._config = tokenizer, config
        self._source = _get_source(tokenizer, config)
        described = getattr(tokenizer, "response_template", None)
        self.response_format = detect_response_format(self._source, described and json.dumps(described))

    def has_variable(self, name: str) -> bool:
        return name in _find_names(self._source)

    def has_role(self, role: str) -> bool:
        return f'"{role}"' in self._source or f"'{role}'" in self._source

    def render(self, messages: Sequence[dict[str, Any]], *, add_generation_prompt: bool) -> str:
        """Tool call arguments are passed as objects, or as JSON text if the template fails on objects."""
        render = functools.partial(
            self._tokenizer.apply_chat_template,
            tools=list(self._config.tools) or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self._config.chat_template_kwargs,
        )
        try:
            try:
                return render(messages)
            except TypeError:
                return render([map_tool_calls(message, _serialize_arguments) for message in messages])
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise JaxgenError(f"The chat template rejected `messages`: {get_first_line(error)}") from None

    def check_renders_all(self, messages: Sequence[dict[str, Any]], *, add_generation_prompt: bool) -> None:
        """Raises if the template drops a message or a tool call. Each sequence of roles is rendered once."""
        roles = tuple((message["role"], len(message.get("tool_calls", ()))) for message in messages)
        layout = hash((roles, bool(self._config.tools), repr(self._config.chat_template_kwargs)))
        checked = _get_checked_layouts(self._source)
        if layout in checked:
            return
        descriptions: dict[str, str] = {}

        def add_probe(description: str) -> str:
            probe = f"probe_{len(descriptions)}_"
            descriptions[probe] = description
            return probe

        def add_probes(index: int, message: dict[str, Any]) -> dict[str, Any]:
            description = f"message {index}, with the role {message['role']!r}"
            if "tool_calls" not in message:
                return message | {"content": add_probe(description)}
            # Many templates render either the calls or the content.
            return map_tool_calls(
                message | {"content": ""},
                lambda call: call | {"name": add_probe(f"the call to {call.get('name')!r} in {description}")},
            )

        probed = [add_probes(index, message) for index, message in enumerate(messages)]
        text = self.render(probed, add_generation_prompt=add_generation_prompt)
        rendered = set(re.findall(r"probe_\d+_", text))
        for probe, description in descriptions.items():
            if probe not in rendered:
                raise JaxgenError(f"The chat template drops {description}.")
        if len(checked) < _MAX_CHECKED_LAYOUTS:
            checked.add(layout)


def read_chat_template(chat_template: str) -> str:
    """Returns the source. `chat_template` is the source itself, or a Jinja or JSON file that has it."""
    source = chat_template
    if not _JINJA_TAG.search(source):
        with (
            wrap_io_errors(f"Cannot read `chat_template` {chat_template!r}"),
            fsspec.open(chat_template, "rt", encoding="utf-8-sig", expand=False) as file,
        ):
            source = json.load(file)["chat_template"] if chat_template.endswith(".json") else file.read()
    if not isinstance(source, str) or not _JINJA_TAG.search(source):
        raise JaxgenError(f"`chat_template` {chat_template!r} contains no Jinja template.")
    return source


def set_chat_template(tokenizer: Any, chat_template: str) -> None:
    tokenizer.chat_template = read_chat_template(chat_template)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise JaxgenError(f"`chat_template` is invalid at line {error.lineno}: {error.message}") from None
    except Exception:  # It compiled. Whether it takes a row's messages is checked for that row.
        return


def check_chat_options(tokenizer: Any, config: GenerationConfig) -> None:
    """Raises if the tokenizer has no chat template, or if the template ignores a variable of `config`."""
    variables = find_template_variables(tokenizer, config)
    needs_tools = config.tools and config.structure != "tool_choice"  # Else they serve as a constraint.
    for name in [*config.chat_template_kwargs, *(["tools"] if needs_tools else [])]:
        if name not in variables:
            raise JaxgenError(f"`{name}` is set, but this chat template never reads it.")


def find_template_variables(tokenizer: Any, config: GenerationConfig) -> frozenset[str]:
    return _find_names(_get_source(tokenizer, config))


def map_tool_calls(
    message: dict[str, Any], convert: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Applies `convert` to the `name` and `arguments` of each call, nested under `function` or not."""
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": convert(dict(call["function"]))}
        if isinstance(call.get("function"), Mapping)
        else convert(dict(call))
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", "")
    return (
        call
        if isinstance(arguments, str)
        else call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    )


def _get_source(tokenizer: Any, config: GenerationConfig) -> str:
    if not tokenizer.chat_template:
        raise JaxgenError(
            "This checkpoint has no chat template. Set `chat_template`, or use plain text or token ids."
        )
    return tokenizer.get_chat_template(tools=list(config.tools) or None)


@functools.cache
def _get_checked_layouts(source: str) -> set[int]:
    return set()


@functools.cache
def _find_names(source: str) -> frozenset[str]:
    # Lexing, unlike parsing, needs none of the tags that transformers adds to Jinja.
    code = " ".join(
        text for _, kind, text in jinja2.Environment().lex(source) if kind in ("name", "operator")
    )
    return frozenset(re.findall(r"(?<!\. )\b\w+", code))
