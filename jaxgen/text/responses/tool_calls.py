"""Reads the tool calls in an answer. A malformed call is left in the text."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxgen.text.responses.formats import ArgumentTags, CallSyntax, ToolFormat
from jaxgen.text.tools import get_kind, get_parameter_kinds

type ToolCall = dict[str, Any]

_SPACE = re.compile(r"\s*")
_KEYWORD_ARGUMENT = re.compile(r'(\w+)="(.*?)"(?:, (?=\w+=")|(?=\)\s*\Z))', re.DOTALL)
_KEYWORD_VALUES = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}


def extract_tool_calls(
    text: str, tool_format: ToolFormat, schemas: Mapping[str, Any]
) -> tuple[str, list[ToolCall]]:
    """Returns the text without its calls, and the calls. `schemas` has each tool's parameters by name."""
    openings = [
        (opening, syntax) for syntax in tool_format.syntaxes for opening in re.finditer(syntax.opening, text)
    ]
    texts, calls, position = [], [], 0
    for opening, syntax in sorted(openings, key=lambda pair: pair[0].start()):
        if opening.start() < position:  # It is inside an earlier call.
            continue
        try:
            name, arguments, end = _read_call(opening, syntax, tool_format.tags, schemas)
        except (ValueError, RecursionError):
            continue
        texts.append(text[position : opening.start()])
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
        position = end
    if not calls:
        return text, []
    return "\n".join(filter(None, map(str.strip, [*texts, text[position:]]))), calls


def _read_call(
    opening: re.Match[str], syntax: CallSyntax, tags: ArgumentTags | None, schemas: Mapping[str, Any]
) -> tuple[str, dict[str, Any], int]:
    """Returns the name, the arguments and the call's end. Raises ValueError if the call is malformed."""
    text, position, name = opening.string, opening.end(), opening.groupdict().get("name")
    arguments: Any = {}
    if syntax.body == "keywords":
        while argument := _KEYWORD_ARGUMENT.match(text, position):
            arguments[argument[1]], position = argument[2], argument.end()
    elif syntax.body == "tags":
        assert tags
        arguments, position = _read_tagged_arguments(
            text, position, tags, syntax.closing, schemas.get(opening["name"])
        )
    else:
        arguments, position = _decode_json(text, _skip_space(text, position))
    if syntax.body == "envelope":
        name, arguments = _open_envelope(arguments, syntax)
    closing = re.compile(syntax.closing).match(text, position)
    if not (closing and name and isinstance(arguments, dict)) or (syntax.is_unmarked and name not in schemas):
        raise ValueError("The call lacks its closing marker, a name or an object of arguments.")
    return name, arguments, closing.end()


def _open_envelope(envelope: object, syntax: CallSyntax) -> tuple[str | None, object]:
    match envelope:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            return name, _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        case {"name": str(name), **others} if not others and not syntax.is_unmarked:
            return name, {}
    return None, None


def _read_tagged_arguments(
    text: str, position: int, tags: ArgumentTags, call_closing: str, schema: Any
) -> tuple[dict[str, Any], int]:
    # Whitespace next to a value belongs to it, except a newline that the template writes there.
    before_key, after_key = re.escape(tags.before_key), r"\s*".join(map(re.escape, tags.after_key.split()))
    key_pattern = re.compile(rf"\s*{before_key}([^\n]*?){after_key}" + r"\n?" * tags.after_key.endswith("\n"))
    end_pattern = re.compile(
        r"\n?" * tags.after_value.startswith("\n")
        + rf"{re.escape(tags.closing_tag)}(?=\s*{before_key}|{call_closing})"
    )
    arguments = {}
    while key := key_pattern.match(text, position):
        kinds = get_parameter_kinds(schema, key[1])
        arguments[key[1]], position = _read_tagged_value(text, key.end(), end_pattern, kinds)
        if isinstance(value := arguments[key[1]], str) and tags.before_key in value:
            raise ValueError("The value lacks its closing tag, and runs into a later argument.")
    return arguments, position


def _read_tagged_value(
    text: str, start: int, end_pattern: re.Pattern[str], kinds: frozenset[str]
) -> tuple[Any, int]:
    """A value is a string, unless it is JSON of one of the other `kinds` that its schema allows."""
    is_padded = "string" not in kinds
    try:
        value, position = _decode_literal(text, _skip_space(text, start) if is_padded else start)
    except ValueError:
        pass
    else:
        end = end_pattern.match(text, _skip_space(text, position) if is_padded else position)
        if end and get_kind(value) in kinds - {"string"}:
            return value, end.end()
    if not (end := end_pattern.search(text, start)):
        raise ValueError("The value lacks its closing tag.")
    return text[start : end.start()], end.end()


def _decode_literal(text: str, start: int) -> tuple[Any, int]:
    """Also reads Python's keywords, which Jinja writes for a value that is not passed through `tojson`."""
    for keyword, value in _KEYWORD_VALUES.items():
        if text.startswith(keyword, start):
            return value, start + len(keyword)
    return _decode_json(text, start)


def _skip_space(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


_DECODER = json.JSONDecoder(parse_constant=_reject_constant, strict=False)
_decode_json = _DECODER.raw_decode
