"""Parses options from YAML and from `name=value` arguments, and rejects likely quoting mistakes."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.locations import resolve_location, wrap_io_errors
from jaxgen.settings.schema import DEPTH_ERROR, MAX_DEPTH

MAX_YAML_BYTES = 500_000
_MAX_SCHEMA_BYTES = 4_000_000
_STRING_TAG = "tag:yaml.org,2002:str"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_ESCAPE = re.compile(r"\\([nrt\\])")
_TYPOGRAPHIC_QUOTES = re.compile(r"[\u2018\u201c\u201e].+[\u2019\u201c\u201d]")
_VERBATIM_OPTIONS = (
    "model",
    "tokenizer",
    "revision",
    "input",
    "output",
    "prompt_column",
    "adapter",
    "draft_model",
    "regex",
    "continuation_column",
    "coordinator",
    "shard",
    "filter",
    "group_by",
    "maximize",
    "chat_template",
)
_TEXT_OPTIONS = ("stop_strings", "template", "system")
_LIST_OPTIONS = ("stop_strings", "choices", "continuations", "input")
_QUOTE_HINT = 'Put a value that contains ": " or starts with a brace in double quotes.'
_HINTS = {  # By a substring of the parser's message.
    "'\\t'": "Indent with spaces.",
    "mapping values are not allowed": f"Check the indentation. {_QUOTE_HINT}",
    "found unhashable key": _QUOTE_HINT,
    "expected <block end>": f"Check the indentation. {_QUOTE_HINT}",
    "escape": "In double quotes, write a backslash as \\\\.",
}


class _CoreSchemaConstructor(SafeConstructor):
    """Keeps dates as strings, as the core schema of YAML 1.2 does."""


_CoreSchemaConstructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise JaxgenError(f"Cannot read the config {path}: {error.strerror}.") from None
    root = _compose_yaml(data, str(path))
    if not isinstance(root, MappingNode):
        raise JaxgenError(f"{path} must be a mapping of options, with one `name: value` on each line.")
    for name, node in _iterate_entries(root):
        for value in _iterate_values(node) if name in (*_TEXT_OPTIONS, "choices", "continuations") else ():
            if mistake := _find_quoting_mistake(name, value):
                raise JaxgenError(f"{path}, line {value.start_mark.line + 1}: {mistake}")
    return _construct_yaml(root, str(path))


def read_schema_option(options: dict[str, Any]) -> dict[str, Any]:
    """Replaces a file name in `json_schema` with the file's schema. A row's options never name a file."""
    value = options.get("json_schema")
    if not isinstance(value, str | os.PathLike) or (location := os.fspath(value)).lstrip().startswith("{"):
        return options
    fs, path = resolve_location(location)
    with wrap_io_errors(f"Cannot read the `json_schema` file {location}"), fs.open(path, "rb") as file:
        data = file.read(_MAX_SCHEMA_BYTES + 1)
        if len(data) > _MAX_SCHEMA_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_SCHEMA_BYTES:,} bytes")
        return options | {"json_schema": json.loads(data)}


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Parses arguments such as `generation.top_p=0.9` into nested mappings.

    >>> parse_overrides(["mesh.data=2", r"generation.stop_strings=\\n"])
    {'mesh': {'data': 2}, 'generation': {'stop_strings': '\\n'}}
    """
    values: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise JaxgenError(f"Expected an option as `name=value`, got {argument!r}.")
        *parents, name = key.split(".")
        section = values
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise JaxgenError(f"`{key}` cannot be set, because `{parent}` already has a value.")
        section[name] = _load_yaml(text, f"`{key}`") if "sweep" in parents else _parse_value(name, text)
    return values


def _parse_value(name: str, text: str) -> Any:
    """The shell has removed the quotes, so string options are not parsed as YAML."""
    if text == "null":
        return None
    is_list = name in _LIST_OPTIONS and text.startswith("[") and text.endswith("]")
    if name in _VERBATIM_OPTIONS and not is_list:
        return text
    if is_list:
        items = _compose_yaml(text, f"`{name}`").value
        if not all(isinstance(item, ScalarNode) for item in items):
            raise JaxgenError(
                f"`{name}` must be a list of strings. Put each item of {text} in double quotes."
            )
        is_verbatim = name in _VERBATIM_OPTIONS
        return [
            item.value if item.style == '"' or is_verbatim else _unescape_text(item.value) for item in items
        ]
    return _unescape_text(text) if name in _TEXT_OPTIONS else _load_yaml(text, f"`{name}`")


def _unescape_text(text: str) -> str:
    return _ESCAPE.sub(lambda match: _ESCAPES[match[1]], text)


def _create_yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # Only the pure Python parser follows YAML 1.2.
    yaml.Constructor, yaml.max_depth = _CoreSchemaConstructor, MAX_DEPTH + 1
    return yaml


def _load_yaml(text: str, source: str) -> Any:
    root = _compose_yaml(text, source)
    return root and _construct_yaml(root, source)


def _compose_yaml(data: str | bytes, source: str) -> Any:
    """Returns the root node, within the size and depth limits. `source` names the data in errors."""
    if len(data) > MAX_YAML_BYTES:
        raise JaxgenError(f"{source} is over the limit of {MAX_YAML_BYTES:,} bytes of YAML.")
    try:
        root = _create_yaml().compose(data)
    except YAMLError as error:
        has_no_break_space = (":\xa0" in data) if isinstance(data, str) else (":\xa0".encode() in data)
        hint = " A colon is followed by a no-break space (U+00A0)." if has_no_break_space else ""
        raise JaxgenError(_format_yaml_error(error, source) + hint) from None
    _check_expanded_size(root, source)
    return root


def _construct_yaml(root: Node, source: str) -> Any:
    try:
        return _create_yaml().constructor.construct_document(root)
    except YAMLError as error:
        raise JaxgenError(_format_yaml_error(error, source)) from None
    except (ValueError, TypeError, LookupError) as error:  # Such as `!!int x`.
        raise JaxgenError(f"{source} has an invalid value: {get_first_line(error)}") from None


def _check_expanded_size(root: Node | None, source: str) -> None:
    """Applies the limits to the tree with its aliases expanded, which can be exponentially larger."""
    pending, size = [(root, 0)] if root else [], 0
    while pending:
        node, depth = pending.pop()
        size += len(node.value)  # The characters of a scalar, or the entries of a collection.
        if size > MAX_YAML_BYTES:
            raise JaxgenError(
                f"{source} is over the limit of {MAX_YAML_BYTES:,} bytes of YAML with aliases expanded."
            )
        if depth > MAX_DEPTH:
            raise JaxgenError(f"{source} {DEPTH_ERROR} with aliases expanded.")
        if isinstance(node, SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            pending += [(item, depth + 1) for entry in node.value for item in entry]


def _iterate_entries(node: Node, depth: int = 2) -> Iterator[tuple[str, Node]]:
    """Yields the top-level options, and those of a section such as `generation`."""
    if isinstance(node, MappingNode) and depth:
        for key, value in node.value:
            yield key.value, value
            yield from _iterate_entries(value, depth - 1)


def _iterate_values(node: Node) -> Iterator[Node]:
    """Flattens a list, and a sweep's list of lists."""
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _iterate_values(item)
    else:
        yield node


def _find_quoting_mistake(name: str, node: Node) -> str | None:
    if node.value == "null":
        return None
    if name == "stop_strings" and str(node.tag) != _STRING_TAG:
        return 'YAML does not read this item of `stop_strings` as a string. Quote it, as in "Q:" or "###".'
    if not isinstance(node, ScalarNode):
        return f"YAML reads this value of `{name}` as a mapping. {_QUOTE_HINT}"
    if node.style is None and _TYPOGRAPHIC_QUOTES.fullmatch(node.value):
        return (
            f"`{name}` is {reprlib.repr(node.value)}, with typographic quotes that YAML reads as text. "
            'Use straight double quotes (").'
        )
    if (
        name in ("stop_strings", "template")
        and node.style in (None, "'")
        and re.search(r"\\[nrt]", node.value)
    ):
        return (
            "YAML reads \\n as a newline only in double quotes. "
            f'Use double quotes for `{name}`: "\\n" for a newline, "\\\\n" for a backslash and an n.'
        )
    return None


def _format_yaml_error(error: YAMLError, source: str) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
    if not (mark and problem):
        return f"{source} is not valid YAML in UTF-8: {' '.join(str(error).split())}"
    location = f"{source}, line {mark.line + 1}"
    if isinstance(error, MaxDepthExceededError):
        return f"{location}: the value {DEPTH_ERROR}."
    hint = next((f" {hint}" for substring, hint in _HINTS.items() if substring in problem), "")
    return f"{location}: {problem}.{hint}"
