"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgen import JaxgenError

ROWS = [{"id": "0042", "prompt": "NA"}, {"id": "null", "prompt": 'Say "é", then;\r\nstop\rhere\n'}]


def format_table(rows=ROWS, header=("id", "prompt"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


TABLES = {
    "clean": format_table(),
    "semicolons": format_table(delimiter=";"),
    "tabs": format_table(delimiter="\t"),
    "all quoted": format_table(quoting=csv.QUOTE_ALL),
    "header case": format_table(header=(" ID", "Prompt ")),
    "title": "Prompts for Monday,\n,\n" + format_table() + ",\n",
    "title that is a column name": "Prompt\n" + format_table(),
    "padded title that is a column name": "Prompt;\n;\n" + format_table(delimiter=";"),
    "title and subtitle": "Prompt\n\nExported on Monday\n" + format_table(),
    "title with cells": "Sheet,Prompt\nExported,Monday\n" + format_table(),
    "long preamble": "# comment\n" * 20 + format_table(),
    "sep line": "sep=;\n" + format_table(delimiter=";"),
    "empty column": format_table([row | {"": ""} for row in ROWS], ("id", "prompt", "")),
    "repeated header": format_table(ROWS[:1]) + format_table(ROWS[1:], ("ID", "Prompt")),
    "reordered header": "prompt,id\nNA,0042\n" + format_table(ROWS[1:]),
    "space before quotes": 'id,prompt\n0042, "NA"\nnull,  "Say ""é"", then;\r\nstop\rhere\n"\n',
    "space after every comma": 'id, prompt\n0042, NA\nnull, "Say ""é"", then;\r\nstop\rhere\n"\n',
}


@pytest.mark.parametrize("variant", TABLES)
def test_spreadsheet_conventions_do_not_change_rows(read_fields, variant):
    assert read_fields("a.csv", TABLES[variant]) == ROWS


@given(
    st.lists(st.tuples(*2 * [st.text('a ,;\t"\r\n', min_size=1).filter(str.strip)]), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_cell_round_trips(read_fields, cells, delimiter):
    rows = [{"id": first, "prompt": second} for first, second in cells]
    options = {"quoted_cells": True} if delimiter == "\t" else {}
    assert read_fields("a.csv", format_table(rows, delimiter=delimiter), **options) == rows


def test_a_data_cell_that_equals_a_column_name_is_not_the_header(read_fields):
    assert read_fields("a.csv", "type;text\nvideo;a\naudio;b\nvideo;c\n") == [
        {"type": "video", "text": "a"},
        {"type": "audio", "text": "b"},
        {"type": "video", "text": "c"},
    ]


@pytest.mark.parametrize("prompt", ["Compare video, audio, and text", "Define model, prompt, and token"])
def test_prose_that_contains_a_column_name_is_not_the_header(read_fields, prompt):
    assert read_fields("a.csv", f"prompt\n{prompt}\nNext\n") == [{"prompt": prompt}, {"prompt": "Next"}]


def test_a_single_column_keeps_commas_and_reports_a_repeated_header(read_fields):
    first, repeated, quoted = read_fields("a.csv", 'prompt\r\none, "two" \r\n\r\nPrompt\r\n"prompt"')
    assert (first, quoted) == ({"prompt": 'one, "two" '}, {"prompt": "prompt"})
    assert "repeats the header" in repeated


def test_quotes_that_enclose_part_of_a_cell_are_text(read_fields):
    assert read_fields("a.csv", 'id,prompt\n1, "Hi" she said\n') == [{"id": "1", "prompt": ' "Hi" she said'}]


@pytest.mark.parametrize(
    "prompts", [['"open', "b", 'closed"'], ['"open', "b", "c"], ['"Hi" she said'], ['"open', 'a "b" c']]
)
@pytest.mark.parametrize("header", [["id", "prompt"], ["prompt"]], ids=len)
def test_stray_quotes_in_tsv_never_merge_rows(read_fields, header, prompts):
    rows = [dict(zip(header, ["1", prompt][-len(header) :], strict=True)) for prompt in prompts]
    text = "\n".join("\t".join(cells) for cells in [header, *(row.values() for row in rows)])
    with pytest.raises(JaxgenError, match=r"line 2 .*quote.*`quoted_cells=false`"):
        read_fields("a.tsv", text)
    assert read_fields("a.tsv", text, quoted_cells=False) == rows


@pytest.mark.parametrize("prompt", ["two\nlines", "def f():\n\treturn 1"])
def test_a_multi_line_tsv_cell_needs_no_option(read_fields, prompt):
    rows = [{"id": "1", "prompt": prompt}]
    assert read_fields("a.tsv", format_table(rows, delimiter="\t")) == rows


def test_a_malformed_or_oversized_row_fails_alone(read_rows):
    rows = read_rows("a.csv", f'id,prompt\n1,"two\nlines"\n2,a,b\n3\n4,{"x" * 4_000_001}\n5,fine\n')
    assert [(row.location, row.fields) for row in rows] == [
        ("Line 2", {"id": "1", "prompt": "two\nlines"}),
        ("Line 4", {"id": "2", "prompt": "a", "column_3": "b"}),
        ("Line 5", {"id": "3"}),
        ("Line 6", None),
        ("Line 7", {"id": "5", "prompt": "fine"}),
    ]
    assert [row.error for row in rows] == [
        None,
        "The row has 3 cells, but the header has 2. Quote a cell that contains the delimiter.",
        "The row has 1 cell, but the header has 2. `prompt` is missing. "
        "Add the cell, or quote a cell that contains a line break.",
        "The row is over the limit of 4,000,000 characters.",
        None,
    ]


def test_an_empty_prompt_is_an_error(read_fields):
    error = "The prompt is empty: `prompt` has no value."
    assert read_fields("a.csv", "id,prompt,cost\nTotal,,7\n2, ,1\n") == [error, error]
    optional, totals = read_fields("a.csv", "id,q,hint\n1,a,\nTotal,,\n", template="{{ q }}{{ hint }}")
    assert optional == {"id": "1", "q": "a", "hint": ""} and "prompt is empty" in totals


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id,prompt\n1,"open\n2,b\n', "line 2 is not well quoted"),
        ('id,prompt\n1, "open\n2,b\n', "line 2 is not well quoted"),
        ("prompt,Prompt\na,b\n", "`prompt` twice"),
        ('id,prompt\n1,"open\n' + f"2,{'x' * 1_000_000}\n" * 17, "line 2 is over the limit.*unclosed quote"),
    ],
    ids=["unclosed quote", "unclosed quote after a space", "duplicate column", "unbounded row"],
)
def test_a_malformed_table_is_refused_with_its_cause(read_rows, text, message):
    with pytest.raises(JaxgenError, match=message):
        read_rows("a.csv", text)
