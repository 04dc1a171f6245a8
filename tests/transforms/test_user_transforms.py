"""What a user's transform reports, and how a new built-in rule is found."""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import struct

import jaxgen
from jaxgen.jobs.output.readers import read_records
from jaxgen.jobs.output.store import OutputStore
from tests.support import ROOT, create_stub_model, write_rows

SCRIPT, EXPECTED = [64, 65, 13, 66], {"score": 64 + 65 + 13, "last": [65, 13]}  # "a", "b", "." and "c".
NEW_RULE = """
from jaxgen.transforms.base import Transform
class NewRule(Transform): ...
"""
LIST_RULES = """
from jaxgen.transforms import rules
print([kind.__name__ for kind in rules._BUILT_IN])
"""


class SumTokens(jaxgen.Transform):
    name: str = struct.field(pytree_node=False, default="score")

    def start(self, options, history):
        return jnp.zeros_like(history.length), jnp.zeros((len(history.length), 2), int)

    def update(self, state, token, history):
        return state[0] + token, jnp.stack([history.last, token], axis=1)

    def report(self, state):
        return {self.name: state[0], "last": state[1]}


def test_report_reaches_the_completions_of_the_engine_and_the_pure_function():
    lm, options = create_stub_model(script=SCRIPT), {"transforms": [SumTokens()], "stop_strings": "."}
    prepared = lm.prepare([[5]], max_new_tokens=4, **options)
    generated = jaxgen.generate(lm.weights, prepared.inputs, jax.random.key(0))
    for completion in [*lm.generate([[5]], **options), *prepared.completions(generated)]:
        assert (completion.reports, completion.score, completion.stop) == (EXPECTED, None, ".")
    assert lm.generate([[5]], stop_strings=".")[0].reports is None


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out/"])
def test_report_reaches_job_records(tmp_path, output):
    config = {"input": write_rows(tmp_path / "in.jsonl", [{"prompt": [5]}]), "output": f"{tmp_path}/{output}"}
    jaxgen.run(
        config,
        lm=create_stub_model(script=SCRIPT),
        transforms=[SumTokens()],
        generation={"stop_strings": "."},
    )
    assert [record["reports"] for record in read_records(OutputStore(config["output"]))] == [EXPECTED]


@pytest.mark.parametrize(("name", "options"), [("score", {"num_beams": 2}), ("stop", {"stop_strings": "."})])
def test_report_with_the_name_of_another_rules_is_refused(name, options):
    with pytest.raises(jaxgen.JaxgenError, match=f"SumTokens reports `{name}`"):
        create_stub_model().generate([[5]], transforms=[SumTokens(name)], **options)


def test_new_file_in_the_package_is_a_built_in_rule(tmp_path):
    shutil.copytree(ROOT / "jaxgen", tmp_path / "jaxgen")
    (tmp_path / "jaxgen/transforms/new_rule.py").write_text(NEW_RULE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", LIST_RULES], cwd=tmp_path, env=environment, text=True
    )
    assert "'NewRule'" in output
