import jax
import numpy as np
import pytest

import jaxgen
from tests.seeded import create_prompts
from tests.support import record_compilations

SHARDED = {"data": 2, "tensor": 2}


def test_assigning_weights_causes_no_compilation_or_host_transfer(tiny_directory):
    lm, prompts = jaxgen.load(tiny_directory, mesh=SHARDED), create_prompts([90])
    before, changed = lm.generate(prompts, max_new_tokens=8), jax.tree.map(lambda weight: -weight, lm.weights)
    with record_compilations() as compiled:
        with jax.transfer_guard_device_to_host("disallow"), jax.transfer_guard_host_to_device("disallow"):
            lm.weights = changed
        assert lm.generate(prompts, max_new_tokens=8) != before
    assert not compiled
    with pytest.raises(jaxgen.JaxgenError, match=r"`norm.weight` has shape"):
        lm.weights = changed | {"norm.weight": np.zeros(3)}
