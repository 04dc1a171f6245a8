"""Encodings, line ends, compression, and the formats other than CSV and TSV."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import math
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from fsspec.compression import compr
from hypothesis import given
from hypothesis import strategies as st

from jaxgen import JaxgenError
from jaxgen.jobs.input import json_rows

ROWS = [{"id": "0042", "prompt": "NA"}, {"id": "null", "prompt": 'Say "é", then;\u2028stop'}]
CLEAN_FILES = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "csv": 'id,prompt\n0042,NA\nnull,"Say ""é"", then;\u2028stop"\n',
    "tsv": 'id\tprompt\n0042\tNA\nnull\tSay "é", then;\u2028stop\n',
}
VARIANTS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n{text}\n \n",
    "no final newline": str.rstrip,
}


def encode_parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_line_ends_and_byte_order_marks_do_not_change_rows(read_fields, extension, variant):
    assert read_fields(f"a [1].{extension.upper()}", VARIANTS[variant](CLEAN_FILES[extension])) == ROWS


@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_concatenated_files_give_all_their_rows(read_fields, extension):
    assert read_fields(f"a.{extension}", 2 * f"\ufeff{CLEAN_FILES[extension]}") == 2 * ROWS


@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_compression_is_inferred_from_the_extension(read_fields, extension):
    data = CLEAN_FILES[extension].encode()
    for suffix, module in {"GZ": gzip, "bz2": bz2, "xz": lzma}.items():
        assert read_fields(f"a.{extension}.{suffix}", module.compress(data)) == ROWS
    with compr["zstd"](file := io.BytesIO(), mode="w") as compressed:
        compressed.write(data)
    assert read_fields(f"a.{extension}.zst", file.getvalue()) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_utf_16_needs_the_encoding_option(read_fields, extension, encoding):
    data = CLEAN_FILES[extension].encode(encoding)
    with pytest.raises(JaxgenError, match="set `encoding` to utf-16"):
        read_fields(f"a.{extension}", data)
    assert read_fields(f"a.{extension}", data, encoding=encoding) == ROWS


def test_plain_text_has_a_row_for_each_non_blank_line(read_fields):
    assert read_fields("a.txt", "one, two \r\n\r\n0042") == [{"prompt": "one, two "}, {"prompt": "0042"}]


def test_bad_json_lines_fail_alone_and_are_still_objects(read_rows):
    lines = [
        b"[1]",
        b'{"prompt": "caf\xe9"}',
        b"{oops",
        b'{"n": %s}' % (b"1" * 5000),
        b'{"prompt": "\\udce9"}',
    ]
    *bad_rows, good_row = read_rows("a.jsonl", b"\n".join(lines))
    causes = ["must be a JSON object, got list", "Byte 0xe9", "at column 2", "4,300 digits"]
    assert [cause in row.error for cause, row in zip(causes, bad_rows, strict=True)] == [True] * 4
    assert [row.fields["unparsed"][:18] for row in bad_rows[:3]] == ["[1]", '{"prompt": "caf?"}', "{oops"]
    assert (good_row.location, good_row.fields, good_row.error) == ("Line 5", {"prompt": "\udce9"}, None)


@pytest.mark.parametrize("extension", ["json", "jsonl"])
def test_json_keeps_large_integers_and_nan(read_fields, extension):
    (fields,) = read_fields(f"a.{extension}", '{"prompt": "a", "id": 12345678901234567890123, "x": NaN}')
    assert fields["id"] == 12345678901234567890123 and math.isnan(fields["x"])


def test_json_takes_strings_and_json_lines(read_fields):
    assert read_fields("a.json", '["a", {"prompt": "b"}] []') == [{"prompt": "a"}, {"prompt": "b"}]
    assert read_fields("a.json", CLEAN_FILES["jsonl"]) == ROWS


@given(st.lists(st.lists(st.text('a"\\]}{[,\n', max_size=30), max_size=4), max_size=8))
def test_json_stream_skips_exactly_the_oversized_items(values):
    items = [{"prompt": value} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "MAX_ROW_CHARACTERS", 30)
        patch.setattr(json_rows, "_LOOKAHEAD", 37)
        rows = list(json_rows.read_json(io.StringIO(json.dumps(items)), ["prompt"]))
    assert [row.fields for row in rows] == [item if len(json.dumps(item)) <= 30 else None for item in items]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 100 + "]" * 100, "nested more than 100 levels"),
        ("[" * 1000 + "]" * 1000, "nested more than 100 levels"),
        ("[" * 500_000 + "]" * 500_000, "nested more than 100 levels"),
        (f'"{"x" * 13_000_000}"', "limit of 4,000,000 characters"),
    ],
    ids=["depth 101", "depth 1000", "depth 500000", "long string"],
)
@pytest.mark.parametrize("extension", ["json", "jsonl"])
def test_a_json_row_over_a_limit_fails_alone(read_fields, extension, value, cause):
    lines = [f'{{"prompt": "a", "x": {value}}}', '{"prompt": "b", "x": %s}' % ("[" * 99 + "]" * 99)]
    text = "\n".join(lines) if extension == "jsonl" else f"[{','.join(lines)}]"
    error, fields = read_fields(f"a.{extension}", text)
    assert cause in error and fields["prompt"] == "b"


def test_parquet_gives_rows_within_the_size_limit(read_fields):
    assert read_fields("a.parquet", encode_parquet(pa.Table.from_pylist(ROWS))) == ROWS
    error, fields = read_fields("a.parquet", encode_parquet({"prompt": ["x" * 4_000_001, "b"]}))
    assert "limit of 4,000,000" in error and fields == {"prompt": "b"}


def test_parquet_timestamps_keep_their_nanoseconds_without_pandas(tmp_path):
    instant = pa.timestamp("ns")
    columns = {
        "time": pa.array([1_000_000_001], instant),
        "nested": pa.array(
            [{"times": [1], "count": 2}], pa.struct({"times": pa.list_(instant), "count": pa.int8()})
        ),
        "date": [datetime.date(2020, 1, 2)],
    }
    (tmp_path / "a.parquet").write_bytes(encode_parquet(columns))
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        "import sys; sys.path.insert(0, sys.argv[2])\n"
        "from jaxgen.jobs.input.formats import read_rows\n"
        "print(next(read_rows(open(sys.argv[1], 'rb'), 'parquet', None, None)).fields)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "a.parquet", tmp_path], text=True
    )
    assert output.strip() == repr(
        {
            "time": "1970-01-01 00:00:01.000000001",
            "nested": {"times": ["1970-01-01 00:00:00.000000001"], "count": 2},
            "date": datetime.date(2020, 1, 2),
        }
    )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", '[{"prompt": "a"},\n{', "not valid JSON after item 1, at line 2"),
        ("a.json", '[{"prompt": "a"}', "got the end of the file"),
        ("a.json", '[{"prompt": "a"},]', "trailing comma"),
        ("a.json", '{"data": [{"prompt": "a"}]}', "array under `data`"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.json", b'["a", "caf\xe9"]', "item 2: Byte 0xe9.*`encoding`"),
        ("a.txt", b"a\ncaf\xe9", "line 2: Byte 0xe9.*`encoding`"),
        ("a.csv", b"prompt\na\ncaf\xe9", "line 3: Byte 0xe9.*`encoding`"),
        ("a.jsonl", json.dumps(ROWS), "JSON array.*input_format=json"),
        ("a.jsonl", CLEAN_FILES["json"], "JSON array.*input_format=json"),
        ("a.jsonl", '[{"prompt": "a"},\n{"prompt": "b"}]', "JSON array"),
        ("a.jsonl", json.dumps(ROWS[0], indent=1), "indented JSON"),
        ("a.jsonl", gzip.compress(b"{}"), "compressed file its extension"),
        ("a.jsonl.gz", gzip.compress(CLEAN_FILES["jsonl"].encode())[:-9], "ended before"),
        ("a.jsonl.xz", "plain text, not compressed", "format not supported"),
        ("a.csv.zip", "", "ZIP archive"),
        ("a.parquet", "text", "not valid Parquet"),
        ("a.xlsx", "", "Export the sheet as CSV"),
        ("a.dat", "", "'dat'.*`input_format`"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "bytes",
)
def test_an_unreadable_file_is_refused_with_its_cause(read_rows, name, data, message):
    with pytest.raises(JaxgenError, match=message):
        read_rows(name, data)
