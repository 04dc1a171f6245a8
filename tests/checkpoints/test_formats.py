"""Quantised checkpoints, which each format's own library packed, load as that library dequantises them."""

import json
import shutil
import zlib

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxgen
from jaxgen.api.model_plan import ModelPlan
from jaxgen.checkpoints import streaming
from jaxgen.checkpoints.saving import save_checkpoint
from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.kernels.quantised import list_quantised_weights
from jaxgen.models.parameters import count_weight_bytes
from jaxgen.planning.hardware import Hardware
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules
from tests.checkpoints.support import INDEX, WEIGHTS, edit_tensors, load_arrays
from tests.seeded import create_prompts, seeded_tensor, write_adapter, write_checkpoint
from tests.support import ONE_DEVICE, ROOT, get_token_ids, reference

CASES = reference("quantised")
PACKED = "packed.safetensors"
OUTPUT_PROJECTION = "model.layers.0.self_attn.o_proj"
# Splits the inputs of each kind of projection, and with them the groups.
SHARDED = ShardingRules(expert_slice=2, tensor=2)


@pytest.fixture
def write_case(tmp_path, tokenizer_directory):
    """Writes a case's checkpoint, with any changes to its `quantization_config`."""

    def write(case, **changes):
        config, shapes = CASES[case]["config"], CASES[case]["shapes"]
        config = config | {"quantization_config": config["quantization_config"] | changes}
        directory = write_checkpoint(tmp_path / case, config, shapes, ("config.json", "dense.safetensors"))
        shutil.copytree(tokenizer_directory, directory, dirs_exist_ok=True)
        shutil.copy(ROOT / "tests" / "references" / "quantised" / f"{case}.safetensors", directory / PACKED)
        weight_map = {next(iter(shapes)): "dense.safetensors", "any other": PACKED}
        (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        return directory

    return write


def load_model(directory, rules=None, **options):
    stored, mesh = (
        StoredModel(ModelOptions(model=str(directory), **options)),
        (rules or ShardingRules()).create_mesh(),
    )
    return stored, mesh, stored.load(mesh)


def describe_leaves(model):
    return [
        (leaf.shape, leaf.dtype, leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(model)
    ]


@pytest.mark.parametrize("case", CASES)
def test_sharded_weights_equal_those_that_the_library_dequantises(write_case, tmp_path, monkeypatch, case):
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", 500)
    stored, mesh, model = load_model(write_case(case), SHARDED)
    assert describe_leaves(model) == describe_leaves(stored.get_sharded_shapes(SHARDED.abstract_mesh))

    save_checkpoint(stored.checkpoint, stored.sources, mesh, model, tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved" / "config.json").read_text())
    saved, matrices = load_file(tmp_path / "saved" / WEIGHTS), stored.checkpoint.open_tensors()
    assert saved.keys() == CASES[case]["shapes"].keys() | CASES[case]["checksums"].keys()
    for name, checksum in CASES[case]["checksums"].items():
        assert zlib.crc32((saved[name] + 0.0).tobytes()) == checksum, name
        matrix = matrices[name].transpose() if case == "mxfp4" else matrices[name]  # As gpt-oss stores it.
        np.testing.assert_array_equal(matrix.read(), saved[name])


@pytest.mark.parametrize("case", CASES)
def test_weights_take_about_the_size_of_their_file(write_case, case):
    directory = write_case(case)
    data = (directory / PACKED).read_bytes()
    file_bytes = len(data) - 8 - int.from_bytes(data[:8], "little")
    device_bytes = count_weight_bytes(list_quantised_weights(load_model(directory)[2]))
    assert device_bytes == pytest.approx(file_bytes, rel=0.15)


@pytest.mark.parametrize(
    ("case", "mesh"), [("gptq_activation_order", ONE_DEVICE), ("awq", {"data": 1, "tensor": 4})]
)
def test_tokens_equal_those_of_the_dequantised_weights(write_case, case, mesh):
    lm = jaxgen.load(write_case(case), mesh=mesh, speculation=False)
    assert get_token_ids(lm.generate(create_prompts([3, 40]), max_new_tokens=16)) == CASES[case]["tokens"]


def test_plan_needs_only_the_config_and_announces_a_fallback(write_case):
    directory = write_case("awq", group_size=16)
    for path in directory.glob("*.safetensors*"):
        path.unlink()
    plan = ModelPlan(ModelOptions(model=str(directory), mesh=ONE_DEVICE), Hardware.detect_local())
    # A weight takes half a byte, and a sixteenth of a float32 scale and of an int8 zero point.
    weight_count = 64 * (64 + 32 + 32 + 64) + 2 * 3 * 64 * 32
    assert count_weight_bytes(list_quantised_weights(plan.abstract_model)) == weight_count * (1 / 2 + 5 / 16)
    assert "matmul: XLA, because the Numba kernel needs 4-bit groups" in plan.kernel_choice.describe()[0]


def test_fused_projection_with_an_ignored_part_is_dequantised(write_case):
    directory, key = write_case("awq", modules_to_not_convert=["k_proj"]), "model.layers.0.self_attn.k_proj"
    expected, dense = load_arrays(str(directory)), seeded_tensor("key", (32, 64))
    edit_tensors(
        directory,
        lambda tensors: (
            {name: tensor for name, tensor in tensors.items() if key not in name} | {f"{key}.weight": dense}
        ),
        PACKED,
    )
    stored, _, model = load_model(directory)
    assert describe_leaves(model) == describe_leaves(stored.device_shapes)
    actual = model.blocks[0].attention.qkv.weight.get_value()
    np.testing.assert_array_equal(actual[:, 2].reshape(dense.shape), dense)
    np.testing.assert_array_equal(actual[:, :2], expected["blocks.0.attention.qkv.weight"][:, :2])


def test_adapter_is_merged_into_the_dequantised_weights(write_case, tmp_path, caplog):
    directory, path = str(write_case("gptq_activation_order")), "blocks.0.attention.out.weight"
    shapes = {
        f"base_model.model.{OUTPUT_PROJECTION}.lora_{side}.weight": shape
        for side, shape in (("A", (4, 64)), ("B", (64, 4)))
    }
    adapter = write_adapter(tmp_path / "adapter", {"peft_type": "LORA", "r": 4, "lora_alpha": 8}, shapes)
    right, left = (seeded_tensor(*item) for item in shapes.items())
    actual = load_arrays(directory, adapter=str(adapter))[path]
    np.testing.assert_allclose(actual, load_arrays(directory)[path] + 2 * left @ right, atol=1e-6)
    assert "dequantises the weights to float32" in caplog.text


@pytest.mark.parametrize(("option", "tolerance"), [("int8_weights", 0.51 / 127), ("fp8_weights", 2**-4)])
def test_weight_options_requantise_the_dequantised_weights(write_case, option, tolerance):
    directory = write_case("compressed_int4")
    expected, actual = (
        load_model(directory, **{option: is_on})[2].blocks[0].mlp.up.weight.get_value()
        for is_on in (False, True)
    )
    assert (actual.code_dtype.itemsize, actual.is_packed, actual.quantises_inputs) == (
        1,
        False,
        option == "fp8_weights",
    )
    np.testing.assert_allclose(actual[...], expected[...], atol=tolerance * np.abs(expected[...]).max())


def test_only_a_placeholder_bias_of_zeros_is_ignored(write_case):
    directory, name = write_case("gptq_v2"), f"{OUTPUT_PROJECTION}.bias"
    load_model(edit_tensors(directory, lambda tensors: tensors | {name: np.zeros(64, np.float16)}, PACKED))
    with pytest.raises(jaxgen.JaxgenError, match="does not use"):
        load_model(edit_tensors(directory, lambda tensors: tensors | {name: np.ones(64, np.float16)}, PACKED))


def describe_group(**weights):
    return {"config_groups": {"group": {"targets": ["Linear"], "weights": {"strategy": "channel"} | weights}}}


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "`quant_method` 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "`version` 'gemv'"),
        ("awq", {"zero_point": False}, "`zero_point` False"),
        ("awq", {"group_size": 0}, "`group_size` 0"),
        ("awq", {"modules_to_not_convert": ["("]}, "malformed"),
        (
            "awq",
            {"quant_method": "gptq", "version": None, "desc_act": True},
            "`desc_act`.* mixture of experts",
        ),
        ("gptq_v2", {"bits": 3}, "`bits` 3"),
        ("gptq_v2", {"checkpoint_format": "marlin"}, "`checkpoint_format` 'marlin'"),
        ("gptq_v2", {"dynamic": {"+:.*": {"bits": 2}}}, "`bits` 2"),
        ("fp8", {"fmt": "e5m2"}, "`fmt` 'e5m2'"),
        ("fp8", {"weight_block_size": [128]}, "malformed"),
        ("compressed_int8", {"format": "nvfp4-pack-quantized"}, "`format` 'nvfp4-pack-quantized'"),
        ("compressed_int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "`sparsity_config`"),
        ("compressed_int8", {"transform_config": {"config_groups": {}}}, "`transform_config`"),
        ("compressed_int8", describe_group(num_bits=2), "`num_bits` 2"),
        ("compressed_int8", describe_group(strategy="tensor_group"), "`strategy` 'tensor_group'"),
    ],
)
def test_unsupported_variant_is_rejected_from_the_config(write_case, case, changes, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        StoredModel(ModelOptions(model=str(write_case(case, **changes))))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("awq", {"group_size": 64}, r"scales` has dtype F16 and shape \[2, "),
        ("awq", {"quant_method": "mxfp4"}, "has no tensor"),
        ("fp8", {"weight_block_size": [32, 32]}, r"weight_scale_inv` has dtype F32 and shape"),
        ("fp8", {"quant_method": "mxfp4"}, "does not use"),
        ("gptq_v2", {"sym": True}, "symmetric"),
        ("gptq_symmetric", {"checkpoint_format": "gptq_v2"}, "symmetric"),
        ("gptq_activation_order", {"desc_act": False}, "g_idx` does not match"),
        ("compressed_int8", describe_group(symmetric=False), "no `zero_points`"),
        ("compressed_int8", describe_group(type="float"), "has dtype I8"),
    ],
)
def test_tensors_that_contradict_the_config_are_rejected(write_case, case, changes, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        load_model(write_case(case, **changes))


def test_mesh_that_splits_a_word_is_rejected(write_case):
    stored = StoredModel(ModelOptions(model=str(write_case("gptq_v2"))))
    with pytest.raises(jaxgen.JaxgenError, match=r"`mesh\.tensor` splits them 16 ways"):
        stored.get_sharded_shapes(ShardingRules(attention_group=8, tensor=2).abstract_mesh)
