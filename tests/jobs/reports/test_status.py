import json
import re

import pytest

import jaxgen
from jaxgen.jobs.reports.status import describe_status
from tests.support import write_rows


@pytest.mark.parametrize(("name", "limit"), [("out.jsonl", None), ("out/", None), ("out.jsonl", 10)])
def test_status_shows_throughput_reasons_lengths_and_samples(tmp_path, echo, name, limit):
    rows = [{"prompt": " a" * length} for length in (*range(1, 11), *[1] * bool(limit))]
    config = {"input": write_rows(tmp_path / "in.jsonl", rows), "output": f"{tmp_path}/{name}"}
    jaxgen.run(config, lm=echo, limit=limit, generation={"max_new_tokens": 8})
    report = describe_status(config["output"])
    assert "8 eos, 2 length" in report and "mean 5.2, min 1, median 5, p90 8, p99 8, max 8" in report
    rates = re.search(r"([\d,.]+) rows/s and ([\d,.]+) tokens/s", report).groups()
    row_rate, token_rate = (float(rate.replace(",", "")) for rate in rates)
    assert token_rate == pytest.approx(5.2 * row_rate, abs=0.4)
    samples = re.findall(r"row (\d+), \w+: (.*)", report)
    assert len(samples) == 3 and all(
        json.loads(text) == " a" * min(int(index) + 1, 8) for index, text in samples
    )
