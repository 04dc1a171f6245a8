"""Comparing manifests across releases, and describing transforms."""

import functools
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxgen
from jaxgen.jobs.output.manifest import describe_transform, find_differences
from jaxgen.settings.options import GenerationConfig
from tests.support import ROOT


class Holder(jaxgen.Transform):
    value: Any = struct.field(pytree_node=False)


class Threshold:
    def __init__(self, value):
        self.value = value


@pytest.fixture
def stored():
    return json.loads((ROOT / "tests/references/format_1/out.jsonl.manifest.json").read_text())


def set_options(manifest, **values):
    options = {name: {"value": value, "source": "config"} for name, value in values.items()}
    return manifest | {"generation": manifest["generation"] | options}


def test_every_option_may_be_missing_from_earlier_manifest(stored):
    defaults = GenerationConfig().model_dump(mode="json")
    assert find_differences(stored | {"generation": {}}, set_options(stored, **defaults)) == []


def test_newer_option_may_be_disabled_but_not_enabled(stored):
    earlier = stored | {"generation": {}}
    assert find_differences(earlier, set_options(earlier, skip_special_tokens=False)) == []
    assert find_differences(earlier, set_options(earlier, regex="a")) == [
        "`generation.regex` was not set, and is 'a'"
    ]


def test_model_key_that_only_one_manifest_has_is_a_difference(stored):
    quantised = stored | {"model": stored["model"] | {"fp8_weights": True}}
    assert find_differences(quantised, stored) == ["the model's fp8_weights was True, and is None"]


@pytest.mark.parametrize("key", ["fingerprint", "tokenizer", "adapter"])
@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [("a1", "a1-b1", True), ("a1", "a2-b1", False), ("a1-b1", "a1-b2", False), (None, "a1-b1", False)],
)
def test_fingerprints_are_compared_on_the_digests_that_both_have(stored, key, first, second, is_same):
    manifests = [stored | {"model": {key: value}} for value in (first, second)]
    assert (not find_differences(*manifests)) == (not find_differences(*manifests[::-1])) == is_same


@pytest.mark.parametrize(
    "create_value",
    [
        lambda number: number,
        lambda number: f"{'x' * 500}{number}",
        lambda number: {"ids": frozenset([number, 9])},
        lambda number: np.eye(40)[0] + np.arange(40) * number * 1e-12,
        lambda number: np.arange(2000) == 1000 + number,
        lambda number: jnp.zeros(2000, jnp.bfloat16).at[1000 + number].set(1),
        lambda number: lambda logits: logits + number,
        lambda number: [lambda logits: logits + 1, lambda logits: logits - 1][number - 1],
        lambda number: functools.partial(max, number),
        Threshold,
    ],
)
def test_transform_description_depends_only_on_field_values(create_value):
    transforms = [Holder(create_value(number)) for number in (1, 1, 2)]
    first, same, different = map(describe_transform, transforms)
    assert first == same != different
