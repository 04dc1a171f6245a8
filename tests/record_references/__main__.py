"""Writes `tests/references/NAME.json` from the module NAME, for each name given or for all.

    scripts/install-peers && .peers/bin/python -m tests.record_references [NAME...]

Each prompt runs alone, in float32, so padding has no effect.
"""

import importlib
import json
import sys
from pathlib import Path

import torch

NAMES = [
    "decoders",
    "families",
    "recurrent_families",
    "options",
    "research",
    "encoder_decoders",
    "scores",
    "adapters",
    "harness",
]

torch.set_grad_enabled(False)
for name in sys.argv[1:] or NAMES:
    entries = importlib.import_module(f"{__package__}.{name}").record_references()
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=',:')}" for key, value in entries]
    (Path(__file__).parents[1] / "references" / f"{name}.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )
