"""Jinja's sandbox, with limits on the time and the memory that one rendering takes."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from jaxgen.errors import JaxgenError
from jaxgen.jobs.input.row import MAX_ROW_CHARACTERS

MAX_STEPS = 1_000_000  # Loop iterations, calls, filters and operators.
_CHARACTERS_PER_STEP = 100
_MAX_INTEGER_BITS = 100_000
_SIZED_TYPES = (str, list, tuple, range)
# These allocate as many characters or items as an argument says.
_PADDING_FUNCTIONS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")
_FORMAT_WIDTH = re.compile(r"(?:%[-+ #0]*|\{[^{}:]*:[^{}\d]*)\.?(\d{7,})")


class TemplateLimitError(JaxgenError):
    """A rendering exceeded its step limit or its size limit."""


class BoundedSandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Counts steps in `step_count`, which the caller resets before each rendering."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.step_count = 0
        del self.globals["lipsum"]  # It loops for as long as its arguments say, and is random.
        self.filters = {name: self._wrap_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {"_count_iterations": self._count_iterations, "_count_step": self._count_step}

    def compile_bounded(self, source: str) -> jinja2.Template:
        return self._compile_tree(self.parse(source))

    def compile_bounded_expression(self, source: str) -> Callable[..., Any]:
        self.compile_expression(source)  # It rejects anything but one expression.
        tree = self.parse(f"{{% set result = {source} %}}")
        return jinja2.environment.TemplateExpression(self._compile_tree(tree), undefined_to_none=False)

    def _compile_tree(self, tree: nodes.Template) -> jinja2.Template:
        template = self.from_string(_StepCounterInserter().visit(tree).set_environment(self))
        template.globals = dict(template.globals)  # Each rendering copies it, and a ChainMap is slow to copy.
        return template

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        name, receiver = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name == "format":  # The sandbox wraps `str.format`.
            receiver = getattr(getattr(function, "__wrapped__", None), "__self__", None)
        _check_arguments(name, (receiver, *arguments, *keywords.values()))
        return self._count_step(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_arguments("format", (left,))
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            bit_count = (
                left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            )
            if bit_count > _MAX_INTEGER_BITS:
                raise TemplateLimitError(f"`template` computes too large an integer with `{operator}`.")
        elif operator == "*":
            sequence, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(sequence, _SIZED_TYPES) and isinstance(count, int):
                _check_size(len(sequence) * count)
        return self._count_step(super().call_binop(context, operator, left, right))

    def concat(self, parts: Iterable[str]) -> str:
        """Jinja joins the output of the template, and of each macro and block, with this."""
        checked_parts, size = [], 0
        for part in parts:
            checked_parts.append(part)
            if (size := size + len(part)) > MAX_ROW_CHARACTERS:
                _check_size(size)
        return "".join(checked_parts)

    def _wrap_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def bounded_filter(*arguments: Any, **keywords: Any) -> Any:
            _check_arguments(name, (*arguments, *keywords.values()))
            return self._count_step(function(*arguments, **keywords))

        return bounded_filter

    def _count_iterations(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._count_step(None)
            yield item

    def _count_step(self, result: Any) -> Any:
        size = len(result) if isinstance(result, _SIZED_TYPES) else 0
        _check_size(size)
        self.step_count += 1 + size // _CHARACTERS_PER_STEP
        if self.step_count > MAX_STEPS:
            raise TemplateLimitError(f"`template` is over the limit of {MAX_STEPS:,} steps for one row.")
        return result


class _StepCounterInserter(NodeTransformer):
    """Instruments loops and `~`, for which the sandbox has no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_count_iterations", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_count_step", [], [], None, None, lineno=node.lineno)


def _check_arguments(function_name: str, arguments: tuple[Any, ...]) -> None:
    """Rejects a call whose result would be too large, before it allocates that result."""
    if function_name in _PADDING_FUNCTIONS:
        _check_size(max((argument for argument in arguments if isinstance(argument, int)), default=0))
    elif function_name == "format" and isinstance(arguments[0], str):
        _check_size(max(map(int, _FORMAT_WIDTH.findall(arguments[0])), default=0))
    elif function_name == "replace":
        strings = [argument for argument in arguments if isinstance(argument, str)]
        if len(strings) == 3:
            text, old, new = strings
            _check_size(text.count(old) * len(new))


def _check_size(size: int) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise TemplateLimitError(
            f"`template` builds a value over the limit of {MAX_ROW_CHARACTERS:,} characters."
        )
