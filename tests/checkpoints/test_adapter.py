import numpy as np
import pytest

import jaxgen
from jaxgen.checkpoints import streaming
from tests.checkpoints.support import edit_tensors, load_arrays
from tests.seeded import create_prompts, write_adapter
from tests.support import reference

FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


def write_recorded_adapter(directory, name="llama", **changes):
    recorded = reference("adapters")[name]
    return write_adapter(directory, recorded["config"] | changes, recorded["shapes"])


@pytest.mark.parametrize("name", reference("adapters"))
def test_merged_lora_gives_pefts_logprobs(checkpoint, tmp_path, monkeypatch, name):
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", 5000)
    adapter, (ids,) = write_recorded_adapter(tmp_path, name), create_prompts([40])
    lm = jaxgen.load(checkpoint(name.partition("/")[0]), adapter=adapter, mesh={"data": 2, "tensor": 2})
    expected = reference("adapters")[name]["logprobs"]
    np.testing.assert_allclose(lm.score([ids[:1]], [ids[1:]])[0].token_logprobs, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("init_lora_weights", name)
            for name in ("astra", "lora_ga", "pissa_niter_4", "OLoRA", "corda", "loftq", "unknown")
        ),
        ("use_dora", True),
        ("kasa_config", {"beta": 0.1}),
        ("use_bdlora", {"nblocks": 2}),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("field_of_a_later_release", 1),
    ],
)
def test_config_that_changes_the_merge_is_rejected(tiny_directory, tmp_path, field, value):
    with pytest.raises(jaxgen.JaxgenError, match=f"`{field}`"):
        load_arrays(tiny_directory, adapter=write_recorded_adapter(tmp_path, **{field: value}))


def test_initialisations_that_keep_the_base_weights_are_accepted(tiny_directory, tmp_path):
    expected = load_arrays(tiny_directory, adapter=write_recorded_adapter(tmp_path))
    for name in (False, "gaussian", "eva", "orthogonal"):
        adapter = write_recorded_adapter(tmp_path, init_lora_weights=name, field_of_a_later_release=None)
        np.testing.assert_equal(load_arrays(tiny_directory, adapter=adapter), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: {n.replace("q_proj", "c_attn"): t for n, t in tensors.items()}, "this model lacks"),
        (
            lambda tensors: {n: t for n, t in tensors.items() if n != FACTOR.format("A")},
            "`lora_A` is missing",
        ),
        (
            lambda tensors: {n: t for n, t in tensors.items() if n != FACTOR.format("B")},
            "`lora_B` is missing",
        ),
        (lambda tensors: tensors | {FACTOR.format("B"): np.ones((24, 4), np.float32)}, r"\[24, 4\]"),
        (lambda tensors: tensors | {"lm_head.weight": np.ones((500, 48), np.float32)}, r"\[500, 48\]"),
    ],
)
def test_mismatched_tensors_are_rejected(tiny_directory, tmp_path, edit, message):
    adapter = edit_tensors(write_recorded_adapter(tmp_path), edit, "adapter_model.safetensors")
    with pytest.raises(jaxgen.JaxgenError, match=message):
        load_arrays(tiny_directory, adapter=adapter)
