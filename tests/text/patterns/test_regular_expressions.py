import itertools
import re

import pytest

from jaxgen import JaxgenError
from jaxgen.text.patterns.encoding import encode_text
from jaxgen.text.patterns.nfa import determinise
from jaxgen.text.patterns.regular_expressions import compile_regex
from tests.schemas import accepts_text

TEXTS = ["".join(text) for length in range(5) for text in itertools.product("abB1 é", repeat=length)]


@pytest.mark.parametrize(
    "pattern",
    [
        "a|ab|",
        "^a+$|^b$",
        "(a|^b)1",
        "a$|b",
        r"\d{2,3}",
        "[^a]*?b",
        "(?i)b[a-b]",
        r"(a*)*\s?",
        ".é.",
        "(?i:b)b",
    ],
)
def test_matching_and_searching_agree_with_re(pattern):
    for function, is_search in ((re.fullmatch, False), (re.search, True)):
        dfa = compile_regex(pattern, is_search=is_search)
        assert list(filter(dfa.matches, TEXTS)) == [text for text in TEXTS if function(pattern, text)]


@pytest.mark.parametrize(
    ("pattern", "accepted", "rejected"),
    [
        (r"\w{1,30}", "a_1" * 10, "é"),
        (r"\w{1,30}", "a", "a" * 31),
        (r"\d", "7", "٧"),  # noqa: RUF001
        (r"\D\W", "é→", "éé"),
        (r"\p{Greek}+[\p{Lu}1]\PL", "λόγοςÉ!", "logosÉ!"),
        ("[[:alpha:]_]+", "ab_", "é"),
        (r"(?<year>\x{41})\cJ[^]\z", "A\n\n", "A\n"),
        (r"[]a][^]b][\]]", "]c]", "]]]"),
        ("[\x7f-\U0001f98a]+", "\x7f\x80\u07ff\u0800\uffff\U00010000🦊", "\U0001f98b"),
    ],
)
def test_syntax_and_utf8(pattern, accepted, rejected):
    compiled = determinise(encode_text(compile_regex(pattern)))
    assert accepts_text(compiled, accepted) and not accepts_text(compiled, rejected)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a(?=b)", "look-around"),
        (r"(a)\1", "back-reference"),
        (r"\ba", r"`\\b`"),
        ("(a", "not a valid regular expression"),
        (r"\p{Nothing}", "not a valid regular expression"),
        ("(" * 2000 + ")" * 2000, "deeper than the limit of 64"),
        ("(a{999}){99999999}", "100,000 states"),
        ("[ab]*a[ab]{30}", "100,000 states|steps to build"),
        (r"\p{L}{90000}", "100,000 states"),
        ("a" * 200_001, "limit is 200,000"),
    ],
    ids=lambda value: value[:20],
)
def test_unsupported_and_oversized_patterns_are_refused(pattern, message):
    with pytest.raises(JaxgenError, match=message):
        compile_regex(pattern)
