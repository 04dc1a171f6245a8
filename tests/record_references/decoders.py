"""Greedy tokens of real decoder-only checkpoints."""

import torch
import transformers

from tests.record_references.models import generate_tokens
from tests.record_references.texts import PROMPTS

DECODERS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
PENALTIES = [
    {},
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 1.3, "prompt_ignore_length": 3},
    {"repetition_penalty": 1.3, "prompt_ignore_length": "all"},
]


def record_references():
    for name in DECODERS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
        cases = [
            {
                "options": options,
                "tokens": [
                    generate_tokens(model, prompt_ids, max_new_tokens=64, **options) for prompt_ids in ids
                ],
            }
            for options in PENALTIES
        ]
        yield name, {"prompts": PROMPTS, "cases": cases}
