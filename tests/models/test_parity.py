"""float32 tokens and logits against those recorded from transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen
from tests.seeded import create_prompts
from tests.support import ONE_DEVICE, get_token_ids, record_logits, reference


@pytest.mark.parametrize("name", reference("decoders"))
def test_real_checkpoints_give_transformers_tokens_in_one_mixed_batch(real, name):
    prompts, cases = reference("decoders")[name]["prompts"], reference("decoders")[name]["cases"]
    configs = [
        jaxgen.GenerationConfig(max_new_tokens=64, token_healing=False, **case["options"])
        for case in cases
        for _ in prompts
    ]
    completions = real(name).generate(prompts * len(cases), configs)
    assert get_token_ids(completions) == [tokens for case in cases for tokens in case["tokens"]]


def test_float16_does_not_overflow(checkpoint):
    directory = checkpoint(dtype="float16")
    tensors = load_file(directory / "model.safetensors")
    for name in ("gate_proj", "up_proj"):  # Their product then passes 65,504.
        tensors[f"model.layers.0.mlp.{name}.weight"] *= 1000
    save_file(
        {name: tensor.astype(np.float16) for name, tensor in tensors.items()}, directory / "model.safetensors"
    )
    half, full = (
        jaxgen.load(directory, mesh=ONE_DEVICE),
        jaxgen.load(directory, mesh=ONE_DEVICE, dtype="float32"),
    )
    assert half.model.embedding.weight.dtype == jnp.float16
    logits = [record_logits(lm, create_prompts([9]), max_new_tokens=1)[0][0, :320] for lm in (half, full)]
    np.testing.assert_allclose(*logits, atol=0.1)
