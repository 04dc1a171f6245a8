"""Tokens of real encoder-decoder checkpoints."""

from pathlib import Path

import soundfile
import torch
import transformers

from tests.record_references.models import generate_tokens
from tests.record_references.texts import ARTICLE, SENTENCES

ROOT = Path(__file__).parents[2]
SPEECH = ROOT / "configs" / "speech"  # Made with espeak-ng, and resampled to 16 kHz.


def record_references():
    for name, prompts, option_sets in [
        ("google-t5/t5-small", SENTENCES, [{"max_new_tokens": 48, "num_beams": beams} for beams in (1, 4)]),
        ("google/flan-t5-small", SENTENCES, [{"max_new_tokens": 48, "num_beams": beams} for beams in (1, 4)]),
        ("facebook/bart-large-cnn", [ARTICLE], [{}]),
    ]:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        cases = [
            {
                "options": options,
                "tokens": [generate_tokens(model, ids, **options) for ids in tokenizer(prompts).input_ids],
            }
            for options in option_sets
        ]
        yield name, {"prompts": prompts, "cases": cases}

    name, files = "openai/whisper-tiny", sorted(SPEECH.glob("*.flac"))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    audio = [
        extract(soundfile.read(file)[0], sampling_rate=16000, return_tensors="pt").input_features
        for file in files
    ]
    cases = []
    for options in ({}, {"language": "german", "task": "translate"}, {"num_beams": 4}):
        options |= {"max_new_tokens": 32}
        sequences = [
            model.generate(features, return_dict_in_generate=True, **options)["sequences"][0].tolist()
            for features in audio
        ]
        cases.append(
            {
                "options": options,
                "starts": [ids[:4] for ids in sequences],
                "tokens": [ids[4:] for ids in sequences],
            }
        )
    yield name, {"prompts": [str(file.relative_to(ROOT)) for file in files], "cases": cases}
