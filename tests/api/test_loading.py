import pytest

import jaxgen
from jaxgen.planning import hardware


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "rwkv"}, {}, "'rwkv' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate text"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "`quant_method` 'bitsandbytes'"),
        ({"hidden_act": "mish"}, {}, "'mish'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "'dynamic'"),
        ({}, {"mesh": {"tensor": 3}}, "is 3, which cannot split the model's"),
        ({}, {"mesh": {"data": 64}}, "needs 64 devices"),
        ({}, {"mesh": {"model": 2}}, "no axis `model`"),
        ({}, {"dtype": "int3"}, "`dtype`"),
    ],
)
def test_load_rejects_invalid_config_before_reading_weights(checkpoint, changes, options, message):
    directory = checkpoint(**changes)
    (directory / "model.safetensors").unlink()
    with pytest.raises(jaxgen.JaxgenError, match=message):
        jaxgen.load(directory, **options)


def test_a_model_that_does_not_fit_is_refused(tiny_directory, monkeypatch):
    monkeypatch.setattr(hardware, "get_device_memory", lambda device: 100_000)
    with pytest.raises(jaxgen.JaxgenError, match="does not fit"):
        jaxgen.load(tiny_directory)


def test_pickled_weights_are_not_read(checkpoint):
    directory = checkpoint()
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(jaxgen.JaxgenError, match="only safetensors"):
        jaxgen.load(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"intermediate_size": 128}, "has shape"), ({"num_hidden_layers": 3}, "no tensor")],
)
def test_weights_that_do_not_match_the_config_are_refused(checkpoint, changes, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        jaxgen.load(checkpoint(**changes))


def test_the_default_mesh_is_replicas_on_all_devices(tiny_directory):
    assert jaxgen.load(tiny_directory).mesh.shape["data"] == 4


@pytest.mark.parametrize(("family", "expected_count"), [("gemma3", 1), ("gemma3_text", 0)])
def test_multimodal_checkpoint_warns_once_that_only_text_is_loaded(
    checkpoint, caplog, family, expected_count
):
    jaxgen.load(checkpoint(family), mesh={"data": 1})
    assert caplog.text.count("only the text model") == expected_count
