"""Tiny checkpoints with seeded weights. tests.record_references builds the same ones."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file


def seeded_tensor(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) == 1:
        return values * 0.1 + name.endswith("weight")
    return values * np.float32(1.5 / np.sqrt(np.prod(shape[1:])))


def write_checkpoint(directory, config, shapes, files=("config.json", "model.safetensors")):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / files[0]).write_text(json.dumps(config))
    tensors = {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, directory / files[1], metadata={"format": "pt"})
    return directory


def write_adapter(directory, config, shapes):
    return write_checkpoint(directory, config, shapes, ("adapter_config.json", "adapter_model.safetensors"))


def create_embeddings(count):
    return seeded_tensor("embeddings", (count, 48))


def create_prompts(lengths, vocab_size=320):
    rng = np.random.default_rng(0)
    return [rng.integers(3, vocab_size, length).tolist() for length in lengths]
