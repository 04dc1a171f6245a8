"""The answers of lm-evaluation-harness's own transformers back end."""

import copy

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from tests.record_references.texts import ARTICLE


def record_references():
    # The article exceeds `max_length`, so it is truncated.
    lm = HFLM("openai-community/gpt2", dtype="float32", device="cpu", max_length=48)
    requests = {
        "generate_until": [
            ["The sea is ", {"until": [".", "\n"], "max_gen_toks": 16}],
            ["1, 2, 3,", {"until": [" 7", "6,"], "max_gen_toks": 16, "do_sample": False}],
            [ARTICLE, {"until": [], "max_gen_toks": 8}],
        ],
        "loglikelihood": [
            ["1, 2, 3,", " 4"],
            ["The sea is ", "deep"],
            ["", "Tea"],
            [ARTICLE, " It will not."],
        ],
        "loglikelihood_rolling": [[ARTICLE], ["A short one."]],
    }
    yield "max_length", lm.max_length
    for kind, arguments in requests.items():
        instances = [Instance(kind, {}, tuple(copy.deepcopy(request)), 0) for request in arguments]
        yield kind, {"requests": arguments, "answers": getattr(lm, kind)(instances)}
