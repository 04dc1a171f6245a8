"""Standard input, the input digest, and files that change during a job."""

import contextlib
import errno
import gzip
import io
import os
import random
import resource
import sys

import pytest

from jaxgen import JaxgenError
from jaxgen.jobs.input.checksums import ChecksumReader
from jaxgen.jobs.input.stats import scan_input


@pytest.mark.parametrize(
    ("name", "text", "expected"),  # The digests were recorded with the first release of job format 1.
    [
        (
            "a.jsonl",
            '{"id": 1, "prompt": "é", "x": [1.0, NaN]}\r\n{oops\r\n[1]\r\nnull\r\n{"prompt": ""}',
            "859d99e8e8098206",
        ),
        ("a.json", '[{"prompt": "é", "x": [1.0, 1e2, 7, null, {"y": true}]}, "b", [1]]', "2c97a70cd4d426e4"),
        (
            "a.csv",
            'Title\r\nID,Prompt,\r\n1," two\r\nlines",\r\n2,"a\rb",c,d\r\n3\r\nTotal,,\r\n4, e,f\r\n',
            "9288c907694ef390",
        ),
        ("a.tsv", 'id\tprompt\n1\tsay "hi"\n2\t"a\nb"\n', "35bf6581d55e0551"),
        ("a.txt", "\ufeffone \r\n\r\ntwo", "0d3b51ecbccfbd87"),
    ],
    ids=lambda value: value[:7],
)
def test_the_input_digest_is_that_of_job_format_1(read_rows, name, text, expected):
    stats = scan_input(read_rows(name, text), bool, None, 0)
    assert stats.digests[stats.row_count][:16] == expected


@pytest.mark.parametrize("extension", ["txt", "txt.gz"])
@pytest.mark.parametrize("edited_index", [0, 2500])
def test_no_row_is_read_from_a_changed_file(tmp_path, open_input, extension, edited_index):
    path, lines = tmp_path / f"a.{extension}", [f"{index:999}\n" for index in range(3000)]

    def write_lines():
        data = "".join(lines).encode()
        path.write_bytes(gzip.compress(data, 0, mtime=0) if extension.endswith("gz") else data)

    write_lines()
    files = open_input(path)
    original_rows, rows = list(files.read_rows()), []
    lines[edited_index] = f"{'edited':999}\n"
    write_lines()
    with pytest.raises(JaxgenError, match="changed while the job was running"):
        for row in files.read_rows():
            rows.append(row)
    assert rows == original_rows[: len(rows)]


@pytest.mark.parametrize("text", ["b\n", "a\nb\n"])
def test_check_unchanged_detects_an_edit_but_not_a_new_timestamp(tmp_path, open_input, text):
    (path := tmp_path / "a.txt").write_text("a\n")
    files = open_input(path)
    list(files.read_rows())
    os.utime(path, (0, 0))
    files.check_unchanged()
    path.write_text(text)
    with pytest.raises(JaxgenError, match=r"a\.txt: it changed"):
        files.check_unchanged()


def test_short_reads_do_not_end_a_file():
    class ShortReads(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 100_000))

    data = random.Random(0).randbytes(2_500_000)
    assert ChecksumReader(ShortReads(data), None, {}).read() == data


def test_a_pipe_is_refused(tmp_path, open_input):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(JaxgenError, match=r"pipe.*`input=-`"):
        next(open_input(tmp_path / "a.jsonl").read_rows())


@contextlib.contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line_count", [10, 100_000], ids=["fails on flush", "fails on write"])
def test_standard_input_reports_a_full_temporary_directory(open_input, monkeypatch, line_count):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"prompt": "a"}\n' * line_count)))
    with pytest.raises(JaxgenError, match=f"{os.strerror(errno.EFBIG)}. Set TMPDIR"), limit_file_size(20):
        open_input("-")
