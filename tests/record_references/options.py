"""Tokens and beam scores under each generation option."""

import tempfile
from itertools import chain
from pathlib import Path

import torch

from tests.record_references.configs import FAMILIES
from tests.record_references.models import create_seeded_model, generate_sequences, generate_tokens
from tests.seeded import create_embeddings, create_prompts

# Each is run on the tiny Llama and the tiny T5. Banned and biased ids are taken from the greedy output.
OPTIONS = [
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "min_length": 30},
    {"encoder_repetition_penalty": 1.7},
    {"forced_bos_token_id": 9, "forced_eos_token_id": 2},
    {"num_beams": 4, "num_return_sequences": 4},
    {"num_beams": 4, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 4, "num_return_sequences": 3, "length_penalty": 0.5, "early_stopping": "never"},
    {"num_beams": 4, "length_penalty": -1.0, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"num_beams": 3, "num_return_sequences": 3, "min_new_tokens": 20, "forced_eos_token_id": 2},
]


def record_references():
    prompts = create_prompts([1, 7, 64, 130])
    for name in ("llama", "t5_v1_1"):
        with tempfile.TemporaryDirectory() as directory:
            model, _ = create_seeded_model(FAMILIES[name], Path(directory))
            greedy = generate_tokens(model, prompts[1], max_new_tokens=12, min_new_tokens=12)
            from_output = [
                {"suppress_tokens": greedy[2:4], "begin_suppress_tokens": greedy[:1]},
                {"bad_words_ids": [greedy[1:4], greedy[6:7], [2]]},
                {"sequence_bias": [[greedy[:2], -4.0], [[7], 1.5], [[7, 8], 9.0]]},
            ]
            cases = []
            for options in OPTIONS + from_output:
                # Several EOS ids, so that searches finish at different lengths.
                options = {"max_new_tokens": 72, "eos_token_id": [2, greedy[-1], 30]} | options
                tokens, scores = zip(
                    *(generate_sequences(model, ids, **options) for ids in prompts), strict=True
                )
                cases.append(
                    {
                        "options": options,
                        "tokens": [*chain(*tokens)],
                        "scores": scores[0] and [*chain(*scores)],
                    }
                )
            recorded = {"prompt_lengths": [len(ids) for ids in prompts], "cases": cases}
            if not model.config.is_encoder_decoder:
                table, vectors = model.get_input_embeddings().weight, torch.tensor(create_embeddings(70))
                mixes = [vectors], [table[[5, 6]], vectors[:3]], [table[[5]], vectors[:66], table[[8, 9]]]
                recorded["after_embeddings"] = [
                    model.generate(inputs_embeds=torch.cat(mix)[None], max_new_tokens=16)[0].tolist()
                    for mix in mixes
                ]
            yield name, recorded
