"""Resolves `$ref` within one document: JSON Pointers, `$id` and anchors."""

import re
import reprlib
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns.schema.model import MAX_DEPTH

_DEFAULT_BASE = "file:///"  # `urljoin` needs a hierarchical scheme. Nothing is ever fetched.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "definitions", "$defs")


class ReferenceResolver:
    def __init__(self, root: Any, id_keyword: str) -> None:
        self._bases: dict[int, str] = {}  # By the identity of a subschema.
        self._resources: dict[str, Any] = {_DEFAULT_BASE: root}
        pending = [(root, _DEFAULT_BASE, "", 0)]
        for value, base, parent_keyword, depth in pending:
            if depth > MAX_DEPTH:
                raise JaxgenError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
            if isinstance(value, list):
                pending += [(child, base, parent_keyword, depth + 1) for child in value]
            elif isinstance(value, dict) and parent_keyword in _SCHEMA_MAP_KEYWORDS:
                pending += [(child, base, "", depth + 1) for child in value.values()]
            elif isinstance(value, dict):
                is_data = parent_keyword in _DATA_KEYWORDS
                self._bases[id(value)] = base = base if is_data else self._register(value, base, id_keyword)
                pending += [
                    (child, base, parent_keyword if is_data else keyword, depth + 1)
                    for keyword, child in value.items()
                ]

    def resolve(self, schema: dict[str, Any]) -> Any:
        """Returns the target of the `$ref` in `schema`."""
        reference = schema["$ref"]
        uri, fragment = _join_uri(self._bases.get(id(schema), _DEFAULT_BASE), reference)
        try:
            if fragment and not fragment.startswith("/"):
                return self._resources[f"{uri}#{fragment}"]
            target = self._resources[uri]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) and re.fullmatch("[0-9]+", key) else key]
        except (LookupError, TypeError, ValueError):
            raise JaxgenError(
                f"`$ref` {reprlib.Repr(maxstring=200).repr(reference)} is not within the schema"
            ) from None
        return target

    def _register(self, schema: dict[str, Any], base: str, id_keyword: str) -> str:
        """Records the identifiers of `schema`, and returns its base URI."""
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(identifier := schema.get(id_keyword), str):
            base, anchor = _join_uri(base, identifier)
            self._resources.setdefault(base, schema)
            anchors.append(anchor)
        for anchor in filter(None, anchors):
            self._resources.setdefault(f"{base}#{anchor}", schema)
        return base


def _join_uri(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # `urljoin` would drop a base such as a URN.
        return base, reference[1:]
    try:
        uri, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return uri, fragment
