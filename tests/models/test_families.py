import pkgutil

import jax
import numpy as np
import pytest

import jaxgen
from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.decode.scoring import token_logprobs
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.models import families
from jaxgen.models.layers import BoundMatmul
from jaxgen.models.parameters import get_named_parameters
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules
from tests.seeded import create_prompts
from tests.support import ROOT, Spy, get_token_ids, reference


@pytest.mark.parametrize("mesh", [{"data": 1}, {"data": 2, "tensor": 2}], ids=["1x1", "2x2"])
@pytest.mark.parametrize("family", reference("families"))
def test_family_gives_transformers_logits_and_tokens(checkpoint, family, mesh):
    recorded = reference("families")[family]
    lm = jaxgen.load(checkpoint(family), mesh=mesh)
    Spy.seen.clear()
    completions = lm.generate(
        create_prompts(recorded["prompt_lengths"]), max_new_tokens=32, transforms=[Spy()]
    )
    assert get_token_ids(completions) == recorded["tokens"]
    for expected in recorded["every_16th_logit"]:  # A row may be in any slot of any replica.
        assert (
            np.abs(np.concatenate(Spy.seen[: lm.mesh.size])[:, :320:16] - expected).max(axis=1).min() < 2e-4
        )
    if lm.mesh.size == 1:  # The longest prompt alone, with the same programs.
        length, tokens = max(zip(recorded["prompt_lengths"], recorded["tokens"], strict=True))
        prompt = create_prompts(recorded["prompt_lengths"])[recorded["prompt_lengths"].index(length)]
        assert get_token_ids(lm.generate([prompt], max_new_tokens=32, transforms=[Spy()])) == [tokens]


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "deepseek_v3"])
def test_differentiable_forward_gives_transformers_logits(checkpoint, family):
    recorded, mesh = reference("families")[family], ShardingRules().create_mesh()
    model = StoredModel(ModelOptions(model=checkpoint(family))).load(mesh)
    prompt, expected = create_prompts(recorded["prompt_lengths"])[2], recorded["every_16th_logit"][2]
    tokens, lengths = np.array([[*prompt, 0], [*prompt, 16]]), np.full(2, len(prompt) + 1)

    def compute_logit_difference(model):
        logprobs = token_logprobs(model, mesh, tokens, lengths)[:, -1]
        return logprobs[1] - logprobs[0]

    difference, gradients = jax.jit(jax.value_and_grad(compute_logit_difference))(model)
    assert difference == pytest.approx(expected[1] - expected[0], abs=2e-4)
    for path, gradient in get_named_parameters(gradients).items():
        # The selection bias only ranks the experts.
        assert 0 < np.abs(gradient.get_value()).max() < np.inf or "selection_bias" in path, path


def test_position_given_as_an_embedding_gets_the_pad_tokens_layer_embedding(checkpoint):
    model = StoredModel(ModelOptions(model=checkpoint("gemma4"))).load(ShardingRules().create_mesh())
    matmul = BoundMatmul(np.ones(3, bool), XlaMatmul())
    given, pad, other = model.layer_embeddings(np.ones((3, 48), np.float32), np.array([-1, 0, 5]), matmul)
    np.testing.assert_allclose(given, pad, atol=1e-6)
    assert not np.allclose(given, other, atol=0.1)


def test_every_family_has_a_reference():
    files = (ROOT / "tests" / "references").glob("*families.json")
    recorded = {entry["config"]["model_type"] for file in files for entry in reference(file.stem).values()}
    # Whisper's is a real checkpoint, and test_published.py equates gemma4_unified with gemma4.
    recorded |= {"whisper", "gemma4_unified"}
    assert {module.name for module in pkgutil.iter_modules(families.__path__)} == recorded


def test_family_is_found_by_its_file_name(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "arcee.py").write_text(
        "from jaxgen.models.families import llama\n"
        "sources = llama.sources\n"
        "architecture = lambda config: llama.like_llama(config, window=7)\n"
    )
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    model = StoredModel(ModelOptions(model=checkpoint(model_type="arcee", hidden_act="silu")))
    assert model.device_shapes.arch.layers[0].scoring.window == 7


@pytest.mark.parametrize(
    ("max_position_count", "scaling", "expected"),
    [
        (40960, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (32768, {"type": "yarn", "factor": 4.0}, 131072),
        (131072, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (163840, {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32768}, 163840),
        (131072, {"rope_type": "linear", "factor": 8.0}, 131072),  # As in Gemma 3.
    ],
)
def test_yarn_extends_the_context_length(checkpoint, max_position_count, scaling, expected):
    directory = checkpoint("qwen3", max_position_embeddings=max_position_count, rope_scaling=scaling)
    assert StoredModel(ModelOptions(model=directory)).device_shapes.spec.context_length == expected
