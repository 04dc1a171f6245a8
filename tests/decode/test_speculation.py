"""Speculation changes no token."""

import jax
import pytest

import jaxgen
from tests.seeded import create_prompts
from tests.support import GPT2, ONE_DEVICE, create_stub_model

SHARDED = {"data": 2, "tensor": 2}
PROMPTS = ["a cup of ", *create_prompts([1, 60, 130]), "the tea"]
RULES = {"repetition_penalty": 1.02, "frequency_penalty": 0.01, "stop_strings": ["tea"], "max_new_tokens": 70}
CONFIGS = [
    jaxgen.GenerationConfig(**RULES, **more)
    for more in (
        {"regex": "(ab ){9,}"},
        {},
        {"temperature": 0.2, "seed": 1},
        {"min_new_tokens": 70},
        {"temperature": 1, "seed": 2},
    )
]


@pytest.fixture(scope="module")
def plain(tiny_directory):
    return jaxgen.load(tiny_directory, mesh=ONE_DEVICE, speculation=False).generate(PROMPTS, CONFIGS)


@pytest.mark.parametrize("options", [{"mesh": ONE_DEVICE, "cache_tokens": 320}, {"mesh": SHARDED}], ids=str)
def test_draft_tokens_change_no_token(tiny_directory, plain, options):
    assert jaxgen.load(tiny_directory, speculation=True, **options).generate(PROMPTS, CONFIGS) == plain


def test_a_draft_model_changes_no_token(tiny_directory, checkpoint, plain):
    lm = jaxgen.load(tiny_directory, mesh=SHARDED, draft_model=checkpoint(num_hidden_layers=1))
    assert lm.generate(PROMPTS, CONFIGS) == plain
    with pytest.raises(jaxgen.JaxgenError, match="another vocabulary"):
        jaxgen.load(tiny_directory, draft_model=GPT2)


def count_tokens_per_step(lm, prompts, **options):
    """Returns the number of live tokens in each forward pass that ends in logits."""
    calls, kind = [], type(lm.model)
    original = kind.logits

    def record_and_compute(self, hidden):
        is_live = hidden.matmul.is_live if isinstance(hidden, tuple) else hidden >= 0
        jax.debug.callback(lambda count: calls.append(int(count)), is_live.sum())
        return original(self, hidden)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "logits", record_and_compute)
        lm.generate(
            prompts, transforms=[type("Unseen", (jaxgen.Transform,), {})()], **options
        )  # A new program.
        jax.effects_barrier()
    return calls


def test_copying_takes_few_steps_when_the_batch_is_small():
    copied = list(range(300, 340))
    lm = create_stub_model(script=copied, after=40)
    assert len(count_tokens_per_step(lm, [copied], max_new_tokens=40)) == 6
    assert len(count_tokens_per_step(lm, [copied] * 8, max_new_tokens=40)) == 40


def test_the_cpu_kernels_get_draft_tokens_only_once_a_row_repeats_itself(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, dtype="bfloat16")
    sizes = count_tokens_per_step(lm, "tea", regex="(🦊)+", min_new_tokens=64, max_new_tokens=64)
    # The emoji is four byte tokens.
    assert sizes[:4] == [1] * 4 and sizes[-4:] == [8] * 4 and len(sizes) <= 16


def test_a_draft_that_is_the_model_itself_is_always_right_also_when_sampling(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, draft_model=tiny_directory)
    options = {
        "temperature": 1.0,
        "repetition_penalty": 1.3,
        "seed": 0,
        "max_new_tokens": 80,
        "eos_token_id": [],
    }
    assert count_tokens_per_step(lm, create_prompts([70]), **options).count(8) == 10
