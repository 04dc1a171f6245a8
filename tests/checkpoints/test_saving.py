import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxgen
from jaxgen.checkpoints import saving
from tests.checkpoints.support import INDEX, WEIGHTS, load_arrays
from tests.seeded import write_adapter
from tests.support import ONE_DEVICE, reference


@pytest.mark.parametrize("family", reference("families"))
def test_saved_tensors_have_the_layout_that_transformers_wrote(checkpoint, tmp_path, family):
    directory = checkpoint(family)
    lm = jaxgen.load(directory, mesh={"data": 2, "tensor": 2})
    lm.weights = {name: jax.device_put(2 * np.asarray(weight)) for name, weight in lm.weights.items()}
    lm.save(tmp_path)
    stored, saved = load_file(directory / WEIGHTS), load_file(tmp_path / WEIGHTS)
    assert saved.keys() == stored.keys()
    for name, tensor in stored.items():
        unused = 2 if "embed_positions" in name else len(tensor) * ("vision" in name or "projector" in name)
        np.testing.assert_array_equal(
            saved[name], np.concatenate([tensor[:unused], 2 * tensor[unused:]]), name
        )


def test_large_model_is_saved_in_shards_and_never_over_other_files(
    tiny, tiny_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(saving, "_MAX_SHARD_BYTES", 7000)  # Less than the tensors of one fused parameter.
    tiny.save(tmp_path)
    shards = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert len(shards) > 2 and shards[0] == f"model-00001-of-{len(shards):05}.safetensors"
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == sum(
        tensor.nbytes for tensor in load_file(tiny_directory / WEIGHTS).values()
    )
    np.testing.assert_equal(load_arrays(tmp_path), load_arrays(tiny_directory))
    with pytest.raises(jaxgen.JaxgenError, match="not empty"):
        tiny.save(tmp_path)


def test_head_that_an_adapter_untied_is_saved(checkpoint, tmp_path):
    recorded, directory = reference("adapters")["llama3/head"], checkpoint("llama3")
    adapter = write_adapter(tmp_path / "adapter", recorded["config"], recorded["shapes"])
    jaxgen.load(directory, adapter=adapter, mesh=ONE_DEVICE).save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["tie_word_embeddings"] is False
    np.testing.assert_equal(load_arrays(tmp_path / "saved"), load_arrays(directory, adapter=adapter))
