"""Output formats, JSON encoding and standard output."""

import errno
import gzip
import io
import json
import sys

import pyarrow.json
import pyarrow.parquet
import pytest

import jaxgen
from tests.support import read_records


def test_parquet_gzip_and_stdout_have_same_records(job, tiny, tmp_path, capsysbinary, monkeypatch):
    rows = [{"id": 7, "prompt": "a cup of tea", "note": "a\u2028\tb"}, {"id": "x", "prompt": 5}]
    options = {"generation": {"max_new_tokens": 6, "top_logprobs": 2, "prompt_logprobs": True}}
    expected = job(rows, **options)
    job(rows, output=tmp_path / "o.jsonl.gz", **options)
    assert gzip.decompress((tmp_path / "o.jsonl.gz").read_bytes()) == (tmp_path / "out.jsonl").read_bytes()
    job(rows, output=tmp_path / "o.parquet", **options)
    table = pyarrow.parquet.read_table(tmp_path / "o.parquet").to_pylist()
    assert [(r["id"], r["text"], r["error"], json.loads(r["input"])) for r in table] == [
        (str(r["id"]), r["text"], r["error"], r["input"]) for r in expected
    ]
    assert table[0].keys() >= expected[0].keys()
    for name in ("top_logprobs", "prompt_top_logprobs"):
        assert table[0][name][1][1]["id"] == expected[0][name][1][1][0]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "in.jsonl").read_bytes())))
    job(rows, input="-", output="-", **options)
    assert capsysbinary.readouterr().out == (tmp_path / "out.jsonl").read_bytes()


def test_non_finite_numbers_become_null(job, tmp_path):
    job([{"id": float("nan"), "prompt": "tea", "values": [1.5, {"low": float("-inf")}], "note": "NaN"}])
    record = json.loads((tmp_path / "out.jsonl").read_bytes(), parse_constant=pytest.fail)
    assert record["input"] == {"id": None, "prompt": "tea", "values": [1.5, {"low": None}], "note": "NaN"}


@pytest.mark.parametrize("output_name", ["out.jsonl", "out.parquet"])
def test_huge_integers_and_nanosecond_timestamps_are_copied(tmp_path, tiny, output_name):
    (tmp_path / "in.json").write_text(json.dumps([{"prompt_ids": [5], "value": 10**22 + 1}]))
    timestamps = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt_ids": [[5]], "value": timestamps}), tmp_path / "in.parquet"
    )
    output = tmp_path / output_name
    for name, expected in {"in.json": 10**22 + 1, "in.parquet": "2023-11-14 22:13:20.123456789"}.items():
        config = {"input": tmp_path / name, "output": output, "generation": {"max_new_tokens": 6}}
        jaxgen.run(config, lm=tiny, overwrite=True)
        if output.suffix == ".parquet":
            row = json.loads(pyarrow.parquet.read_table(output)["input"][0].as_py())
        else:
            row = read_records(output)[0]["input"]
        assert row["value"] == expected


@pytest.mark.parametrize(
    ("name", "content", "error_count"),
    [
        ("in.csv", b"id,prompt\n1,tea\n2,tea,extra\n3\n", 2),
        ("in.jsonl", b'{"id": 1, "prompt": "tea"}\n{oops\n[1]\n7\n"a"\n{"prompt": "\xff"}\n', 5),
    ],
)
def test_pyarrow_reads_output_with_malformed_rows(tmp_path, tiny, name, content, error_count):
    (tmp_path / name).write_bytes(content)
    config = {"input": tmp_path / name, "output": tmp_path / "out.jsonl", "chat": False}
    jaxgen.run(config, lm=tiny, generation={"max_new_tokens": 6, "top_logprobs": 2})
    table = pyarrow.json.read_json(config["output"])
    table.validate(full=True)
    assert [error is not None for error in table["error"].to_pylist()] == [False] + [True] * error_count


def test_terminal_controls_and_line_separators_are_escaped(job, tmp_path):
    rows = [{"prompt_ids": [5], "note": note} for note in ("\x7f", "\x1b\x85\x9b\u2028\u2029")]
    assert [record["input"] for record in job(rows)] == rows
    assert set((tmp_path / "out.jsonl").read_text()).isdisjoint("\x1b\x7f\x85\x9b\u2028\u2029")


@pytest.mark.parametrize("is_buffered", [False, True])
def test_full_disk_on_stdout_raises_after_partial_write(job, monkeypatch, is_buffered):
    class FullDisk(io.RawIOBase):
        free_bytes = 20

        def writable(self):
            return True

        def write(self, data):
            if not self.free_bytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            byte_count = min(len(data), self.free_bytes)
            self.free_bytes -= byte_count
            return byte_count

    stdout = io.TextIOWrapper(io.BufferedWriter(FullDisk()) if is_buffered else FullDisk())
    monkeypatch.setattr(sys, "stdout", stdout)
    with pytest.raises(jaxgen.JaxgenError, match=r"standard output.*No space left"):
        job([{"prompt": "tea"}], output="-")
    stdout.flush()  # As at exit, where a second error would be printed.
