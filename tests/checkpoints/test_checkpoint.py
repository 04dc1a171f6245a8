"""Which files of a checkpoint are read, and the errors for damaged ones."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.api.model_plan import ModelPlan
from jaxgen.settings.model import ModelOptions
from tests.checkpoints.support import INDEX, WEIGHTS, load_arrays, write_shards


def test_single_file_wins_over_a_stale_index(checkpoint):
    directory = checkpoint()
    expected, tensors = load_arrays(directory), load_file(directory / WEIGHTS)
    write_shards(directory, {name: -tensor for name, tensor in tensors.items()})
    np.testing.assert_equal(load_arrays(directory), expected)
    np.testing.assert_equal(load_arrays(f"file://{directory}"), expected)

    (directory / WEIGHTS).unlink()
    np.testing.assert_equal(load_arrays(directory), {path: -weight for path, weight in expected.items()})


def test_index_selects_among_duplicate_tensors(checkpoint):
    directory = checkpoint()
    expected, tensors = load_arrays(directory), load_file(directory / WEIGHTS)
    (directory / WEIGHTS).unlink()
    write_shards(directory, tensors)
    last = directory / "part-2.safetensors"
    save_file({name: -tensor for name, tensor in tensors.items()} | load_file(last), last)
    np.testing.assert_equal(load_arrays(directory), expected)


def test_missing_shard_and_invalid_index_are_named(checkpoint):
    directory = checkpoint()
    write_shards(directory, load_file(directory / WEIGHTS))
    for name in (WEIGHTS, "part-1.safetensors"):
        (directory / name).unlink()
    with pytest.raises(jaxgen.JaxgenError, match=r"lacks the shard part-1\.safetensors"):
        load_arrays(directory)
    (directory / INDEX).write_text(json.dumps({"metadata": {}}))
    with pytest.raises(jaxgen.JaxgenError, match="no `weight_map`"):
        load_arrays(directory)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated: it has 100 bytes"),
        (lambda data: b"", "truncated: it has 0 bytes"),
        (lambda data: data + b"\0", "corrupt: it has"),
        (lambda data: data.replace(b'"shape"', b'"shap_"', 1), "header is corrupt"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "header is corrupt.*dtype F16"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "dtype I32"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html>", "not in safetensors format"),
    ],
)
def test_damaged_weights_are_rejected_with_the_cause(checkpoint, damage, message):
    path = checkpoint() / WEIGHTS
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jaxgen.JaxgenError, match=message) as error:
        load_arrays(path.parent)
    assert "pickle" not in str(error.value).lower()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_planning_needs_no_weights(checkpoint, is_sharded):
    directory = checkpoint()
    if is_sharded:
        write_shards(directory, load_file(directory / WEIGHTS))
    for path in directory.glob("*.safetensors"):
        path.unlink()
    model_plan = ModelPlan(ModelOptions(model=directory))
    assert model_plan.plan.context_length == 512 and model_plan.identity["fingerprint"]
