"""Log-probabilities under seeded LoRA adapters, which PEFT applies unmerged."""

import json
import tempfile
from pathlib import Path

import peft
import torch

from tests.record_references.configs import FAMILIES
from tests.record_references.models import compute_logprobs, create_seeded_model, read_shapes
from tests.seeded import create_prompts, write_adapter

LORA = {"r": 4, "lora_alpha": 2}
# By `family` or `family/case`. The `llama3` config ties its head.
ADAPTERS = {
    "llama": LORA
    | {
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"],
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"layers.1.mlp.down_proj": 1},
        "modules_to_save": ["lm_head"],
    },
    "gpt2": LORA | {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gemma3": LORA | {"target_modules": ["q_proj", "down_proj"]},
    "llama3/head": LORA | {"target_modules": ["lm_head"]},
    "llama3/embedding": LORA | {"target_modules": ["embed_tokens"]},
    "llama3/saved_head": LORA | {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "llama3/saved_embedding": LORA | {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
}


def record_references():
    for name, options in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as directory:
            base, adapter = Path(directory, "base"), Path(directory, "adapter")
            base_config = FAMILIES[name.partition("/")[0]]
            model = create_seeded_model(base_config, base)[0]
            peft.get_peft_model(model, peft.LoraConfig(**options)).save_pretrained(adapter)
            config = {
                key: value
                for key, value in json.loads((adapter / "adapter_config.json").read_text()).items()
                if value and key not in ("base_model_name_or_path", "auto_mapping")
            }
            shapes = read_shapes(adapter / "adapter_model.safetensors")
            write_adapter(adapter, config, shapes)
            model = peft.PeftModel.from_pretrained(create_seeded_model(base_config, base)[0], adapter).eval()
            ids = create_prompts([40])[0]
            logprobs = compute_logprobs(model(torch.tensor([ids])).logits, ids[1:])
            yield name, {"config": config, "shapes": shapes, "logprobs": logprobs}
