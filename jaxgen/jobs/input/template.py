"""Renders a job's `template`, and evaluates its expressions, with a row's fields."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta

from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.jobs.input.row import is_null
from jaxgen.jobs.input.sandbox import BoundedSandbox, TemplateLimitError
from jaxgen.text.markup import TemplateText


def _reject_null(value: object) -> object:
    if is_null(value):
        raise ValueError("it would print a null value")
    return value


class Template:
    def __init__(self, source: str) -> None:
        self._source = source
        self._sandbox = BoundedSandbox(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_reject_null
        )
        self._compile = functools.cache(self._sandbox.compile_bounded)
        try:
            self.columns = frozenset(jinja2.meta.find_undeclared_variables(self._sandbox.parse(source)))
            self._compile(source)
        except (jinja2.TemplateError, ValueError) as error:
            raise JaxgenError(f"`template` is not valid: {get_first_line(error)}") from None
        except (RecursionError, SyntaxError):  # Python's compiler limits the nesting of blocks.
            raise JaxgenError("`template` is nested too deeply to compile.") from None
        if not self.columns:
            raise JaxgenError("`template` uses no column. Write one in double braces: {{ question }}.")

    def render(self, fields: Mapping[str, Any]) -> TemplateText:
        """Returns the prompt, in which only the template's own markup becomes special tokens."""
        # An omitted null fails wherever it is used, also under a filter, and `default` can replace it.
        values = {name: fields[name] for name in self.columns if not is_null(fields.get(name))}
        return TemplateText(self._source, functools.partial(self._render_source, values))

    def _render_source(self, values: dict[str, Any], source: str) -> str:
        self._sandbox.step_count = 0
        try:
            return self._compile(source).render(values)
        except TemplateLimitError:
            raise
        except Exception as error:  # A template can raise whatever Python's operators do.
            null_columns = sorted(self.columns.difference(values))
            if null_columns and isinstance(error, jinja2.UndefinedError):
                raise JaxgenError(
                    f"`template` needs `{null_columns[0]}`, which is null or missing."
                ) from None
            raise JaxgenError(f"`template` failed: {get_first_line(error)}") from None


class Expression:
    """The Jinja expression in the option `name`."""

    def __init__(self, name: str, source: str) -> None:
        self._name, self._sandbox = name, BoundedSandbox(undefined=jinja2.StrictUndefined)
        try:
            self._evaluate = self._sandbox.compile_bounded_expression(source)
        except (jinja2.TemplateError, ValueError, RecursionError, SyntaxError) as error:
            raise JaxgenError(
                f"`{name}` must be a Jinja expression without braces, got {reprlib.repr(source)}: "
                f"{get_first_line(error)}"
            ) from None

    def evaluate(self, fields: Mapping[str, Any]) -> Any:
        self._sandbox.step_count = 0
        try:
            value = self._evaluate(fields)
            return bool(value) if isinstance(value, jinja2.Undefined) else value  # `bool` names the field.
        except Exception as error:  # An expression can raise whatever Python's operators do.
            raise JaxgenError(f"`{self._name}` failed: {get_first_line(error)}") from None
