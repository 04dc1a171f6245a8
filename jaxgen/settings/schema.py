"""The base class of all options: immutable, validated, and with errors that name the option and value."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from jaxgen.errors import JaxgenError, suggest

# Parsers, encoders and validators all recurse, so this stays far below Python's recursion limit.
MAX_DEPTH = 100
DEPTH_ERROR = f"is nested more than {MAX_DEPTH} levels deep"
_CONTAINERS = (dict, list, tuple)


def exceeds_max_depth(value: object) -> bool:
    """Returns whether containers are nested more than `MAX_DEPTH` levels deep, as they are in a cycle."""
    items = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in items if isinstance(item, _CONTAINERS)}.values()
        if not containers:
            return False
        items = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    return True


def option(default: Any, help: str, **limits: Any) -> Any:
    """Declares an option. Keywords, YAML keys, `--help` and the reference page all come from this."""
    return pydantic.Field(default, description=help, **limits)


class Options(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        for name, value in values.items():
            if name not in type(self).model_fields:
                raise JaxgenError(self.explain_unknown(name))
            _check_depth(name, value)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise JaxgenError(_format_validation_error(error)) from None
        except RecursionError:  # A validator parsed a string as JSON.
            names = " or ".join(f"`{name}`" for name, value in values.items() if isinstance(value, str))
            raise JaxgenError(f"{names} {DEPTH_ERROR}.") from None
        for name, value in values.items():
            if isinstance(value, str):
                _check_depth(name, getattr(self, name))

    @classmethod
    def parse(cls, values: object) -> Self:
        """Validates a mapping that was read from a file, whose keys can have any type."""
        if not isinstance(values, Mapping):
            raise JaxgenError(f"Options must be a mapping of names to values, got {reprlib.repr(values)}.")
        return cls(**{str(name): value for name, value in values.items()})

    @classmethod
    def explain_unknown(cls, name: str) -> str:
        return f"Unknown option `{name}`.{suggest(name, cls.model_fields)}"

    @classmethod
    def reference(cls, prefix: str = "") -> list[tuple[str, str, str]]:
        """Returns each option's name, its default as YAML, and its help text."""
        return [
            (
                prefix + name,
                "…" if field.is_required() else json.dumps(field.default),
                field.description or "",
            )
            for name, field in cls.model_fields.items()
        ]

    def get_explicit_values(self) -> dict[str, Any]:
        """Returns the options that were set explicitly."""
        return {name: value for name, value in self if name in self.model_fields_set}


def _check_depth(name: str, value: object) -> None:
    if exceeds_max_depth(value):
        raise JaxgenError(f"`{name}` {DEPTH_ERROR}.")


def _format_validation_error(error: pydantic.ValidationError) -> str:
    first, *others = error.errors()
    if isinstance(cause := first.get("ctx", {}).get("error"), JaxgenError):
        return str(cause)
    name = first["loc"][0]
    if first["type"] == "missing":
        return f"`{name}` is required."
    # A union fails once for each of its members.
    reasons = dict.fromkeys(
        problem["msg"].removeprefix("Input should ")
        for problem in (first, *others)
        if problem["loc"][0] == name
    )
    prefix = "it should " if first["msg"].startswith("Input should ") else ""
    return f"`{name}` cannot be {reprlib.repr(first['input'])}: {prefix}{', or '.join(reasons)}."
