"""Times everything around the model on a large input, and samples the process's resident memory.

python -m scripts.benchmark.pipeline [--rows N] [--engine] [--output NAME]
"""

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
from flax import struct

import jaxgen
from jaxgen.engine.completion import detokenize_row

_OUTPUT_IDS = [383, 3280, 318, 3763, 13, 50256]


class ConstantModel(struct.PyTreeNode):
    """A model with no computation, whose logits are the same at every position."""

    constant_logits: jax.Array
    spec = jaxgen.ModelSpec(
        vocab_size=50257,
        padding=47,
        context_length=128,
        layers=1,
        kv_heads=1,
        head_dim=1,
        cache_dtype=jnp.float32,
    )

    def __call__(self, tokens, cache):
        return tokens.positions[:, None], cache

    def logits(self, hidden):
        return jnp.broadcast_to(self.constant_logits, (len(hidden), self.spec.logit_count))


def complete_immediately(requests, transforms, on_tokens):
    """Replaces the engine. Reading, tokenising, decoding, saving and merging remain."""
    for request in requests:
        prompt = request.prompt.token_ids
        text = detokenize_row(request, prompt + _OUTPUT_IDS, len(prompt))
        yield jaxgen.Completion(
            text=text,
            token_ids=_OUTPUT_IDS,
            prompt_token_ids=prompt,
            finish_reason="eos",
            index=request.index,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark.pipeline", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--engine", action="store_true", help="keep the engine, and replace only the model")
    parser.add_argument("--output", default="out.jsonl", help="the output's name: results/ is a directory")
    arguments = parser.parse_args()
    model = ConstantModel(jnp.zeros(ConstantModel.spec.logit_count))
    lm = jaxgen.from_model(model, "openai-community/gpt2", batch_size=256)
    if not arguments.engine:
        lm.run = complete_immediately

    resident_sizes: list[int] = []

    def sample_memory() -> None:
        while True:
            resident_sizes.append(psutil.Process().memory_info().rss)
            time.sleep(0.2)

    with tempfile.TemporaryDirectory() as directory:
        config = {"input": Path(directory, "in.jsonl"), "output": f"{directory}/{arguments.output}"}
        with config["input"].open("w") as file:
            for row in range(arguments.rows):
                print(
                    json.dumps(
                        {"id": row, "prompt": f"Is {row} larger than {row * 7 % 1000}? Say yes or no."}
                    ),
                    file=file,
                )
        threading.Thread(target=sample_memory, daemon=True).start()
        started = time.perf_counter()
        jaxgen.run(config, lm=lm, generation={"max_new_tokens": 1})
        rate = arguments.rows / (time.perf_counter() - started)
    quarters = [
        max(resident_sizes[len(resident_sizes) * n // 4 : len(resident_sizes) * (n + 1) // 4 + 1]) // 10**6
        for n in range(4)
    ]
    print(f"{rate:,.0f} rows a second. Peak MB in each quarter of the run: {quarters}")


if __name__ == "__main__":
    main()
