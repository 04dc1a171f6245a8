"""Options and prompts that replace those of `prepare`."""

import jax
import numpy as np
import pytest

import jaxgen
from tests.support import CONTEXT, create_stub_model

KEY = jax.random.key(0)


def prepare_inputs(**options):
    return create_stub_model().prepare([[5], [5, 6]], **options).inputs


@pytest.mark.parametrize("value", [500, 5, np.array([4, 5])], ids=str)
def test_with_options_refuses_a_concrete_limit_past_the_buffer(value):
    inputs = prepare_inputs(max_new_tokens=4)
    for call in (
        lambda: inputs.with_options(max_new_tokens=value),
        jax.jit(lambda: inputs.with_options(max_new_tokens=value).prompts),
        lambda: jax.jit(lambda traced: traced.with_options(max_new_tokens=value).prompts)(inputs),
    ):
        with pytest.raises(
            jaxgen.JaxgenError, match=r"`max_new_tokens` is 5\d*, but the buffer holds only 4"
        ):
            call()


def test_with_options_takes_a_limit_that_fits_or_is_traced_or_ends_at_the_context():
    inputs = prepare_inputs(max_new_tokens=4)
    inputs.with_options(max_new_tokens=[5, 4])
    prepare_inputs(max_new_tokens=CONTEXT).with_options(max_new_tokens=500)
    traced = jax.jit(lambda limit: inputs.with_options(max_new_tokens=limit).prompts)(3)
    assert jax.tree.all(jax.tree.map(np.array_equal, traced, inputs.with_options(max_new_tokens=3).prompts))


def test_with_prompts_refuses_concrete_lengths_that_leave_too_few_new_tokens():
    with pytest.raises(jaxgen.JaxgenError, match="`max_new_tokens` is 4, but the buffer holds only 1"):
        prepare_inputs(max_new_tokens=4).with_prompts(np.ones((2, 5), int), [1, 5])


def test_a_forced_eos_follows_the_replaced_limit(tiny):
    batch = tiny.prepare([[5]], max_new_tokens=6, min_new_tokens=6, forced_eos_token_id=2)
    (completion,) = batch.completions(
        jaxgen.generate(tiny.weights, batch.inputs.with_options(max_new_tokens=3), KEY)
    )
    assert (completion.token_ids[2:], completion.finish_reason) == ([2], "length")
