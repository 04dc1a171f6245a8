"""Guidance, contrastive decoding and the entropy filters."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.record_references.configs import FAMILIES
from tests.record_references.models import create_seeded_model, generate_sequences
from tests.seeded import create_prompts

PROMPT_LENGTHS, NEGATIVE_LENGTH = [1, 7, 64, 130], 45
GUIDANCE_OPTIONS = [
    {"guidance_scale": 3.0},
    {"guidance_scale": 1.0},
    {
        "guidance_scale": 1.5,
        "repetition_penalty": 1.3,
        "negative_prompt": create_prompts([NEGATIVE_LENGTH])[0],
    },
]
BEAMS = {"num_beams": 3, "num_return_sequences": 2}
FILTERS = [
    {"typical_p": 0.2},
    {"typical_p": 0.9, "temperature": 0.7, "top_k": 100},
    {"epsilon_cutoff": 0.01},
    {"epsilon_cutoff": 0.9},
    {"eta_cutoff": 0.002},
    {"eta_cutoff": 0.05, "top_p": 0.9},
    {"top_p": 0.95, "min_p": 0.01, "typical_p": 0.6, "epsilon_cutoff": 0.02, "eta_cutoff": 0.03},
]


class Contrast(transformers.LogitsProcessor):
    """Contrastive decoding, with an amateur that has no cache."""

    def __init__(self, amateur, alpha, beta):
        self.amateur, self.alpha, self.beta = amateur, alpha, beta

    def __call__(self, input_ids, scores):
        expert, amateur = scores.log_softmax(-1), self.amateur(input_ids).logits[:, -1].log_softmax(-1)
        is_plausible = expert.exp() >= self.alpha * expert.exp().amax(-1, keepdim=True)
        return ((1 + self.beta) * expert - self.beta * amateur).masked_fill(~is_plausible, -torch.inf)


def record_references():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        model, _ = create_seeded_model(FAMILIES["llama"], Path(first))
        amateur, _ = create_seeded_model(FAMILIES["gpt2"], Path(second))

        def generate_all(negative_prompt=None, **options):
            if negative_prompt:
                options["negative_prompt_ids"] = torch.tensor([negative_prompt])
            by_prompt = (
                generate_sequences(model, ids, **options)[0] for ids in create_prompts(PROMPT_LENGTHS)
            )
            return [tokens for sequences in by_prompt for tokens in sequences]

        yield "prompt_lengths", PROMPT_LENGTHS
        cases = [{"max_new_tokens": 40} | options for options in GUIDANCE_OPTIONS]
        yield "guidance", [{"options": options, "tokens": generate_all(**options)} for options in cases]
        cases, processors = (
            [{"max_new_tokens": 40} | options for options in ({}, BEAMS)],
            [Contrast(amateur, 0.1, 0.5)],
        )
        yield (
            "contrastive",
            [
                {"options": options, "tokens": generate_all(logits_processor=processors, **options)}
                for options in cases
            ],
        )
        yield (
            "filters",
            [{"options": options, "probabilities": filter_logits(model, options)} for options in FILTERS],
        )


def filter_logits(model, options):
    """Returns the distribution that `generate` samples from, if the model's logits are seeded ones."""
    logits = torch.tensor(np.random.default_rng(0).normal(0, 1.5, (1, 320)), dtype=torch.float32)
    output = model.generate(
        torch.tensor([[3]]),
        logits_processor=[lambda ids, scores: logits],
        **{"do_sample": True, "top_k": 0, "max_new_tokens": 1} | options,
        return_dict_in_generate=True,
        output_scores=True,
    )
    return {
        token: round(value, 7)
        for token, value in enumerate(output.scores[0][0].softmax(-1).tolist())
        if value
    }
