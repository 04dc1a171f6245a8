"""A directory of Parquet files as the output."""

import datetime
import decimal
import json
import math

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxgen
from jaxgen.jobs.cluster.shards import merge_shards
from jaxgen.jobs.output import directory, input_types
from jaxgen.jobs.reports.status import describe_status
from tests.support import read_records, write_rows

ROWS = [{"id": number, "prompt": f"tea {number}"} for number in range(7)]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_MAX_FILE_ROW_COUNT", 3)
    monkeypatch.setattr(input_types, "_BATCH_ROW_COUNT", 2)
    return {"input": write_rows(tmp_path / "in.jsonl", ROWS), "output": f"{tmp_path}/results/"}


def read_rows(path):
    return pyarrow.parquet.read_table(path).to_pylist()


def test_directory_has_the_records_of_json_lines(config, echo, tmp_path):
    sampling = {"generation": {"num_return_sequences": 2, "do_sample": True}}
    summary = jaxgen.run(config, lm=echo, **sampling)
    expected = jaxgen.run(config, lm=echo, output=tmp_path / "out.jsonl", **sampling)
    assert vars(summary) == vars(expected) | {"output": config["output"]}
    records = read_records(tmp_path / "out.jsonl")
    assert [{name: row[name] for name in records[0]} for row in read_rows(config["output"])] == records
    assert "map<" not in str(pyarrow.parquet.read_table(config["output"]).schema)  # `datasets` has no maps.
    names = sorted(path.name for path in (tmp_path / "results").iterdir())
    assert names == [f"part-0000{number}-of-00003.parquet" for number in range(3)]
    assert "finished. 7 rows" in describe_status(str(tmp_path / "results"))


def test_parquet_columns_keep_their_types_also_through_shards(config, echo, tmp_path):
    columns = {
        "id": pa.array([1, 2], pa.int16()),
        "prompt": ["a", "b"],
        "time": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Oslo")),
        "duration": [datetime.timedelta(days=1, seconds=2), None],
        "price": [decimal.Decimal("1.50"), decimal.Decimal("20.25")],
        "bytes": [b"\xff\x00", b""],
        "weight": pa.array([math.inf, 0.5], pa.float32()),
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "label": pa.array(["x", "y"]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
    expected = pyarrow.parquet.read_table(tmp_path / "in.parquet")
    for shard in ("0/3", "1/3", "2/3"):
        jaxgen.run(config, lm=echo, input=tmp_path / "in.parquet", shard=shard)
    merge_shards(config["output"])
    table = pyarrow.parquet.read_table(config["output"])
    assert pa.Table.from_struct_array(table["input"]).equals(expected)
    assert table["id"].equals(expected["id"])


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([None, None, 1], pa.int64()),
        ([1, 2, 0.5], pa.float64()),
        ([[], [], [{"a": True}]], pa.list_(pa.struct({"a": pa.bool_()}))),
        ([1, 2, "3"], pa.string()),
        ([True, False, 2], pa.string()),
        ([2**60 + 1, 2, 0.5], pa.string()),
        ([1, 2, 10**22 + 1], pa.string()),
        ([{}, {}, {}], pa.string()),
        ([[1], [2], ["a"]], pa.string()),
        ([{"a": 1}, {"a": 2}, {"a": [3]}], pa.struct({"a": pa.string()})),
    ],
)
def test_type_fits_every_row_and_the_next_job_reads_the_values(config, echo, tmp_path, values, expected_type):
    rows = [{"prompt": "tea", "value": value} for value in values]
    write_rows(config["input"], rows)
    jaxgen.run(config, lm=echo)
    assert pyarrow.parquet.read_table(config["output"])["input"].type.field("value").type == expected_type
    jaxgen.run({"task": "select", "input": config["output"], "output": f"{tmp_path}/next/"})
    jaxgen.run({"task": "select", "input": tmp_path / "next", "output": tmp_path / "last.jsonl"})
    assert [record["input"]["input"]["input"] for record in read_records(tmp_path / "last.jsonl")] == rows


def test_malformed_rows_and_surrogates_are_written(config, echo):
    deep = json.loads("[" * 90 + "]" * 90)
    rows = [{"prompt": "tea", "note": "\ud800", "deep": deep}, 5, {"prompt": "x" * 4_000_001}]
    write_rows(config["input"], rows)
    jaxgen.run(config, lm=echo)
    good, unparsed, large = read_rows(config["output"])
    assert good["input"]["note"] == "\\ud800" and json.loads(good["input"]["deep"]) == deep
    assert unparsed["input"]["unparsed"] == "5" and large["input"] is None and large["error"]


def test_overwrite_replaces_all_files_only_after_success(config, echo, tmp_path):
    jaxgen.run(config, lm=echo)
    expected = read_rows(config["output"])
    with pytest.raises(jaxgen.JaxgenError, match="No row succeeded"):
        jaxgen.run(config, lm=echo, overwrite=True, template="{{ prompt.typo.typo }}")
    assert read_rows(config["output"]) == expected and len(read_rows(tmp_path / "results.failed")) == 7
    write_rows(config["input"], ROWS[5:])
    jaxgen.run(config, lm=echo, overwrite=True)
    assert [row["id"] for row in read_rows(config["output"])] == [5, 6]
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "results", "results.manifest.json"}


def test_interrupted_publication_is_refused_as_input_and_resumes(config, echo, tmp_path, monkeypatch):
    move_file = directory.move_file

    def move_all_but_one(fs, source, destination):
        if "00001-of" in source:
            raise OSError("Connection lost")
        move_file(fs, source, destination)

    with monkeypatch.context() as patch, pytest.raises(jaxgen.JaxgenError, match="Connection lost"):
        patch.setattr(directory, "move_file", move_all_but_one)
        jaxgen.run(config, lm=echo)
    with pytest.raises(jaxgen.JaxgenError, match=r"lacks .*part-00001-of-00003"):
        jaxgen.run({"task": "select", "input": config["output"], "output": "-"})
    jaxgen.run(config, lm=echo)
    assert echo.indices == [row["index"] for row in read_rows(config["output"])] == list(range(7))
    (tmp_path / "results/part-00002-of-00003.parquet").unlink()
    with pytest.raises(jaxgen.JaxgenError, match="wrote 7 records, and the directory has 4"):
        jaxgen.run(config, lm=echo)


@pytest.mark.parametrize(
    "name", ["results", "link/", "results/*.parquet", "results/part-00001-of-00003.parquet"]
)
def test_directory_that_holds_the_input_is_rejected(config, echo, tmp_path, name):
    jaxgen.run(config, lm=echo)
    (tmp_path / "link").symlink_to(tmp_path / "results")
    with pytest.raises(jaxgen.JaxgenError, match="same file"):
        jaxgen.run(config, lm=echo, input=[config["input"], f"{tmp_path}/{name}"], overwrite=True)


def test_directory_with_other_files_is_never_replaced(config, echo, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/mine.parquet").write_text("mine")
    with pytest.raises(jaxgen.JaxgenError, match=r"holds mine.parquet"):
        jaxgen.run(config, lm=echo, overwrite=True)


def test_remote_directory_is_written_and_read(config, echo, tmp_path):
    output = f"memory://{tmp_path}/run[1]/"
    jaxgen.run(config, lm=echo, output=output)
    assert len(fsspec.filesystem("memory").find(tmp_path)) == 4  # With the manifest.
    jaxgen.run(config, lm=echo, input=output, template="{{ input.id }}")
    assert [row["text"] for row in read_rows(config["output"])] == list("0123456")
