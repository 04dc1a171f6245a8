"""Extracts the prompt from a row, and decodes the table cells that hold JSON."""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxgen.errors import JaxgenError, suggest
from jaxgen.jobs.config.job import OPTION_COLUMNS, JobConfig
from jaxgen.jobs.input.header import Columns
from jaxgen.jobs.input.row import TableFields, is_null
from jaxgen.jobs.input.template import Template
from jaxgen.settings.schema import DEPTH_ERROR, exceeds_max_depth
from jaxgen.text.prompts import PromptInput

PROMPT_COLUMNS = ("prompt", "messages", "prompt_ids", "audio", "conversations")
_LIST_COLUMNS = ("messages", "prompt_ids", "conversations")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model"), "assistant"
)
_MESSAGES_START = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:')
_MAX_LISTED_COLUMNS = 20


class PromptFinder:
    """Extracts the prompt from a row. It needs no checkpoint."""

    def __init__(self, config: JobConfig) -> None:
        if config.template is not None and config.prompt_column is not None:
            raise JaxgenError("Give `template` or `prompt_column`, not both.")
        self._template = None if config.template is None else Template(config.template)
        self._names = [config.prompt_column] if config.prompt_column else PROMPT_COLUMNS
        self.columns = self._template.columns if self._template else frozenset(self._names)
        self.header = Columns(self.columns, optional=("id", config.continuation_column, *OPTION_COLUMNS))
        self.uses_default_columns = not (self._template or config.prompt_column)  # The job names no column.

    def check_columns(self, columns: Collection[str]) -> None:
        """Rejects a job whose prompt columns are in no row of the input."""
        listing = f"The input has: {', '.join(name[:100] for name in list(columns)[:_MAX_LISTED_COLUMNS])}."
        if self._template and (unknown := sorted(self.columns.difference(columns))):
            raise JaxgenError(
                f"`template` uses `{unknown[0]}`, which no row has.{suggest(unknown[0], columns)} {listing}"
            )
        if self.columns.isdisjoint(columns):
            raise JaxgenError(
                f"No row has {self._format_names()}. Set `prompt_column` or `template`. {listing}"
            )

    def is_plain(self, fields: Mapping[str, Any]) -> bool:
        """Returns whether the row's prompt is plain text."""
        return bool(self._template) or any(
            isinstance(fields.get(name), str) and not self._holds_list(fields, name) for name in self._names
        )

    def list_prompt_cells(self, rows: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Returns the values that may be prompts as they are."""
        return (
            []
            if self._template
            else [fields[name] for fields in rows for name in self._names if name in fields]
        )

    def extract_prompt(self, fields: Mapping[str, Any]) -> PromptInput:
        if self._template:
            return self._template.render(fields)
        names = [name for name in self._names if name in fields and not is_null(fields[name])]
        if len(names) > 1:
            names = [name for name in names if fields[name] != ""] or names[:1]  # A table has no nulls.
            names = [name for name in names if name != "conversations"] or names  # Else it is data.
        if not names:
            raise JaxgenError(f"The row has no {self._format_names()}.")
        if len(names) > 1:
            raise JaxgenError(f"The row has both `{names[0]}` and `{names[1]}`. Choose with `prompt_column`.")
        name = names[0]
        if not self._holds_list(fields, name):
            return _convert_sharegpt(fields[name])
        prompt = decode_json_cell(name, fields[name])
        if not (isinstance(prompt, list) and prompt):
            raise JaxgenError(f"`{name}` must be a non-empty list, got {reprlib.repr(prompt)}.")
        return _convert_sharegpt(prompt)

    def _holds_list(self, fields: Mapping[str, Any], name: str) -> bool:
        """In a table, `prompt_column` can name a column of messages, as it can in JSON."""
        return name in _LIST_COLUMNS or (
            not self.uses_default_columns
            and isinstance(fields, TableFields)
            and bool(_MESSAGES_START.match(fields[name]))
        )

    def _format_names(self) -> str:
        return " or ".join(f"`{name}`" for name in self._names)


def _convert_sharegpt(prompt: Any) -> Any:
    """Converts ShareGPT's turns, which have `from` and `value`, to messages. Other prompts are unchanged."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and prompt[0].get("from")):
        return prompt
    return prompt if prompt[0].get("role") else list(map(_convert_sharegpt_turn, prompt))


def _convert_sharegpt_turn(turn: Any) -> dict[str, Any]:
    if not (isinstance(turn, dict) and isinstance(speaker := turn.get("from"), str) and "value" in turn):
        raise JaxgenError(f"A ShareGPT turn needs a `from` and a `value`, got {reprlib.repr(turn)}.")
    if speaker == "function_call":
        calls = decode_json_cell("function_call", turn["value"])
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower()), "content": turn["value"]}


def extract_continuations(fields: Mapping[str, Any], name: str) -> list[Any]:
    """Returns the continuations in column `name`. A list of token ids is one continuation."""
    value = fields.get(name)
    if isinstance(fields, TableFields) and value is not None:
        if not value:
            raise JaxgenError(f"The continuation is empty: `{name}` has no value.")
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            try:
                value = decode_json_cell(name, text)
            except JaxgenError:
                # Text such as "[sic]" is a continuation. A list with wrong quotes or commas is a mistake.
                if text[1:].lstrip().startswith(("'", '"', "\u201c", "[")):
                    raise
    return value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]


def decode_json_cell(name: str, value: Any) -> Any:
    """Returns the list or object that a string holds as JSON, and any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        decoded = json.loads(value)
    except ValueError:
        raise JaxgenError(
            f"`{name}` is not valid JSON, which has strings in double quotes: {reprlib.repr(value)}."
        ) from None
    except RecursionError:
        raise JaxgenError(f"`{name}` {DEPTH_ERROR}.") from None
    if exceeds_max_depth(decoded):
        raise JaxgenError(f"`{name}` {DEPTH_ERROR}.")
    return decoded
