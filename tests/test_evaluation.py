"""The lm-evaluation-harness class, against what the harness's `hf` class answers."""

import numpy as np
import pytest
from lm_eval.api.instance import Instance

from jaxgen.evaluation import JaxgenLM
from tests.support import GPT2, reference


def answers(real, kind):
    recorded = reference("harness")
    requests = [Instance(kind, {}, tuple(arguments), 0) for arguments in recorded[kind]["requests"]]
    return getattr(JaxgenLM(real(GPT2), recorded["max_length"]), kind)(requests), recorded[kind]["answers"]


def test_generation(real):
    ours, theirs = answers(real, "generate_until")
    assert ours == theirs


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling"])
def test_loglikelihoods(real, kind):
    np.testing.assert_allclose(*answers(real, kind), atol=2e-3)
