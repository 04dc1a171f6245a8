"""Compiles a regular expression to an automaton over code points."""

import functools
import re
import reprlib
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

from jaxgen.errors import JaxgenError
from jaxgen.text.patterns import characters
from jaxgen.text.patterns.dfa import UNICODE, Dfa, Ranges, TooLargeError, minimise
from jaxgen.text.patterns.nfa import (
    END,
    START,
    TEXT_END,
    TEXT_START,
    Fragment,
    alternate,
    concatenate,
    determinise,
    match_symbols,
    repeat,
)

MAX_PATTERN_CHARACTERS = 200_000
MAX_GROUP_DEPTH = 64
_MAX_TRANSLATED_CHARACTERS = 5 * MAX_PATTERN_CHARACTERS

_LEXEME = re.compile(
    r"(?P<property>\\[pP](?:\{[^}]*\}|\w)|\[:\^?[a-z]+:\])|\\[xu]\{(?P<code>[0-9a-fA-F]{1,6})\}"
    r"|\\c(?P<control>[A-Za-z])|(?P<group>\(\?<(?=\w))|\[\^?\]?|\\.|.",
    re.DOTALL,
)
_UNSUPPORTED = {
    "ASSERT": "look-around",
    "ASSERT_NOT": "look-around",
    "FAILURE": "look-around",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a back-reference",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"`\b` or `\B`",
}


@functools.lru_cache(1024)
def compile_regex(pattern: str, *, is_search: bool = False, is_wide: bool = False) -> Dfa:
    """Returns the texts that match in both ECMA-262 and Python, or if `is_wide` in either.

    A pattern that must not match is the complement of the wide automaton, so both dialects agree.
    """
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise JaxgenError(f"it has {len(pattern):,} characters, and the limit is {MAX_PATTERN_CHARACTERS:,}")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            tree = _parser.parse(_translate_syntax(pattern))
    except (re.error, regex.error, OverflowError, ValueError) as error:
        raise JaxgenError(f"{reprlib.repr(pattern)} is not a valid regular expression ({error})") from None
    fragment = Fragment()
    if is_search:
        fragment.add_ranges(START, UNICODE, START)
        fragment.add_ranges(END, UNICODE, END)
    try:
        fragment.add_part(
            START, _TreeCompiler(pattern, is_wide).compile_sequence(tree, tree.state.flags), END
        )
        return minimise(determinise(fragment, accepts_any_suffix=is_search).dfa)
    except TooLargeError as error:
        raise JaxgenError(f"{reprlib.repr(pattern)} is too large: {error}") from None


def _translate_syntax(pattern: str) -> str:
    """Rewrites the syntax of other dialects that Python's parser lacks."""
    translated, is_in_class, depth, length = [], False, 0, 0
    for lexeme in _LEXEME.finditer(pattern):
        text = lexeme[0]
        if lexeme["property"] and text[0] == "\\":
            ranges = characters.format_ranges(characters.get_property(text))
            text = ranges if is_in_class else f"[{ranges}]"
        elif lexeme["property"] and is_in_class:
            text = characters.format_ranges(characters.get_property(f"(?a)[{text}]"))
        elif lexeme["code"] or lexeme["control"]:
            text = f"\\U{int(lexeme['code'], 16) if lexeme['code'] else ord(lexeme['control']) % 32:08x}"
        elif is_in_class:
            is_in_class = text == r"\]" or not text.endswith("]")
        elif text[0] == "[":
            is_any = text == "[^]" and "]" not in pattern[lexeme.end() :]
            text, is_in_class = ("(?s:.)", False) if is_any else (text, not lexeme["property"])
        else:
            depth += (text[0] == "(") - (text == ")")
            text = "(?P<" if lexeme["group"] else r"\Z" if text == r"\z" else text
        if depth > MAX_GROUP_DEPTH:
            raise JaxgenError(
                f"{reprlib.repr(pattern)} nests groups deeper than the limit of {MAX_GROUP_DEPTH}"
            )
        if (length := length + len(text)) > _MAX_TRANSLATED_CHARACTERS:
            raise JaxgenError(f"{reprlib.repr(pattern)} has too many Unicode properties to expand")
        translated.append(text)
    return "".join(translated)


class _TreeCompiler:
    """Thompson's construction, from the syntax tree of Python's `re`."""

    def __init__(self, pattern: str, is_wide: bool) -> None:
        self._pattern, self._is_wide = pattern, is_wide

    def compile_sequence(self, nodes: Any, flags: int) -> Fragment:
        return concatenate(*[self._compile_node(str(operator), value, flags) for operator, value in nodes])

    def _compile_node(self, operator: str, value: Any, flags: int) -> Fragment:
        match operator:
            case "BRANCH":
                return alternate(*[self.compile_sequence(branch, flags) for branch in value[1]])
            case "SUBPATTERN":
                _, added_flags, removed_flags, nodes = value
                return self.compile_sequence(nodes, (flags | added_flags) & ~removed_flags)
            case "MAX_REPEAT" | "MIN_REPEAT":
                minimum, maximum, nodes = value
                part = self.compile_sequence(nodes, flags)
                return repeat(part, minimum, None if maximum == _parser.MAXREPEAT else maximum)
            case "AT" if "BOUNDARY" not in str(value):
                return self._compile_anchor(str(value), flags)
            case "LITERAL" | "NOT_LITERAL":
                ranges = self._compile_class([("LITERAL", value)], operator == "NOT_LITERAL", flags)
            case "IN":
                is_negated = str(value[0][0]) == "NEGATE"
                ranges = self._compile_class(value[is_negated:], is_negated, flags)
            case "ANY":
                line_breaks = "" if flags & re.DOTALL else "\n" if self._is_wide else "\n\r\u2028\u2029"
                ranges = characters.negate_ranges(characters.list_ranges(line_breaks))
            case _:
                raise self._refuse_syntax(_UNSUPPORTED.get(operator, operator))
        fragment = Fragment()
        fragment.add_ranges(START, ranges, END)
        return fragment

    def _compile_anchor(self, anchor: str, flags: int) -> Fragment:
        if flags & re.MULTILINE and not anchor.endswith("STRING"):
            raise self._refuse_syntax("an anchor under the flag `m`")
        if "BEGINNING" in anchor:
            return match_symbols([TEXT_START])
        newline_count = self._is_wide and anchor == "AT_END"  # Python's `$` also matches before a final one.
        return concatenate(repeat(match_symbols(b"\n"), 0, newline_count), match_symbols([TEXT_END]))

    def _compile_class(self, items: Any, is_negated: bool, flags: int) -> Ranges:
        is_wide = self._is_wide != is_negated
        literals, categories = [], list[tuple[int, int]]()
        for operator, value in items:
            if str(operator) != "CATEGORY":
                literals.append(value if str(operator) == "RANGE" else (value, value))
                continue
            is_complement, letter = "NOT" in str(value), str(value).rpartition("_")[2][0].lower()
            category = characters.get_category(letter, is_wide != is_complement)
            categories += characters.negate_ranges(category) if is_complement else category
        ranges = characters.merge_ranges(literals)
        if flags & re.IGNORECASE:
            ranges = characters.add_other_cases(ranges)
        ranges = characters.merge_ranges([*ranges, *categories])
        return (
            characters.negate_ranges(ranges) if is_negated else characters.intersect_ranges(ranges, UNICODE)
        )

    def _refuse_syntax(self, name: str) -> JaxgenError:
        return JaxgenError(f"{reprlib.repr(self._pattern)} has {name}, which is not supported")
