"""The tools that `tools` and `tool_choice` select, and the types of their parameters."""

import reprlib
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.patterns.schema.references import ReferenceResolver

_ALL_KINDS = frozenset({"null", "boolean", "number", "string", "array", "object"})
_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def list_prompt_tools(config: GenerationConfig) -> tuple[dict[str, Any], ...]:
    """Returns the tools that the chat template is given."""
    match config.tool_choice:
        case "none":
            return ()
        case {"allowed_tools": {"tools": allowed}}:
            names = [_get_function(tool).get("name") for tool in allowed]
            return tuple(tool for tool in config.tools if _get_function(tool).get("name") in names)
    return config.tools


def list_callable_tools(config: GenerationConfig) -> dict[str, Any]:
    """Returns the schema of the parameters of each tool that the model may call, by name."""
    schemas = {
        function["name"]: function.get("parameters") or {"properties": {}}
        for function in map(_get_function, list_prompt_tools(config))
        if isinstance(function.get("name"), str)
    }
    if (name := get_chosen_name(config)) is None:
        return schemas
    if name not in schemas:
        raise JaxgenError(
            f"`tool_choice` names {name!r}, but `tools` has only {reprlib.repr(list(schemas))}."
        )
    return {name: schemas[name]}


def get_chosen_name(config: GenerationConfig) -> str | None:
    return (
        config.tool_choice.get("function", {}).get("name") if isinstance(config.tool_choice, dict) else None
    )


def get_kind(value: object) -> str | None:
    """Returns the JSON type of `value`. An integer is a `number`."""
    return _KINDS.get(type(value))


def get_parameter_kinds(parameters: Any, name: str) -> frozenset[str]:
    """Returns the JSON types that the schema `parameters` allows for a property. Without a schema, all."""
    try:
        return _find_kinds(parameters, ReferenceResolver(parameters, "$id"), name)
    except (JaxgenError, RecursionError, TypeError, AttributeError):  # Only `tool_choice` validates a schema.
        return _ALL_KINDS


def _find_kinds(schema: Any, resolver: ReferenceResolver, name: str | None = None) -> frozenset[str]:
    """Returns the types of the instances of `schema`, or of their property `name`."""
    if not isinstance(schema, dict):
        return _ALL_KINDS
    kinds = _ALL_KINDS
    if name is not None:
        declared = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
        kinds = _find_kinds(declared, resolver)
    elif "const" in schema or "enum" in schema:
        kinds &= set(map(get_kind, [schema["const"]] if "const" in schema else schema["enum"]))
    elif types := schema.get("type"):
        types = [*([types] if isinstance(types, str) else types), *["null"] * bool(schema.get("nullable"))]
        kinds = kinds & {"number" if kind == "integer" else kind for kind in types} or kinds
    for part in [*schema.get("allOf", ()), *([resolver.resolve(schema)] if "$ref" in schema else [])]:
        kinds &= _find_kinds(part, resolver, name)
    for alternatives in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
        kinds &= frozenset().union(*(_find_kinds(part, resolver, name) for part in alternatives))
    return kinds


def _get_function(tool: object) -> dict[Any, Any]:
    """Templates take a function's schema either bare or in OpenAI's wrapper."""
    match tool:
        case {"function": {**function}} | {"custom": {**function}} | {**function}:
            return function
    return {}
