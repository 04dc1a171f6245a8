"""Log-probabilities of given tokens under real checkpoints."""

import torch
import transformers

from tests.record_references.models import compute_logprobs
from tests.record_references.texts import PROMPTS, SENTENCES


def record_references():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS[1:]).input_ids

    yield (
        name,
        {
            "ids": ids,
            "logprobs": [compute_logprobs(model(torch.tensor([row])).logits, row[1:]) for row in ids],
        },
    )
    name, answer = "google/flan-t5-small", "honey and wax"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    source, target = transformers.AutoTokenizer.from_pretrained(name)([SENTENCES[1], answer]).input_ids
    logprobs = compute_logprobs(
        model(torch.tensor([source]), labels=torch.tensor([target])).logits, target[:-1]
    )
    yield name, {"prompt": SENTENCES[1], "continuation": answer, "logprobs": logprobs}
