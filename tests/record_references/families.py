"""Logits and greedy tokens of each family's tiny checkpoint."""

import tempfile
from pathlib import Path

import torch

from tests.record_references.configs import FAMILIES
from tests.record_references.models import create_seeded_model, generate_tokens
from tests.seeded import create_prompts


def compute_first_logits(model, ids):
    start = {}
    if model.config.is_encoder_decoder:
        start["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
    return [round(logit, 5) for logit in model(torch.tensor([ids]), **start).logits[0, -1, ::16].tolist()]


def record_references():
    return record_families(FAMILIES)


def record_families(configs):
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as directory:
            model, shapes = create_seeded_model(config, Path(directory))
            prompts = create_prompts([1, 7, 70, 150])
            # With no cache, each step recomputes the whole row, as longrope requires.
            tokens = [generate_tokens(model, ids, max_new_tokens=32, use_cache=False) for ids in prompts]
            recorded = {
                "config": config,
                "shapes": shapes,
                "prompt_lengths": [len(ids) for ids in prompts],
                "every_16th_logit": [compute_first_logits(model, ids) for ids in prompts],
                "tokens": tokens,
            }
            yield name, recorded
