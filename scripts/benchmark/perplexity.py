"""Measures what each quantisation option costs in perplexity, and saves in memory.

python -m scripts.benchmark.perplexity DATA
"""

import argparse
import math
from pathlib import Path

import jaxgen
from jaxgen.models.parameters import count_weight_bytes
from scripts.benchmark.workloads import SMOL, read_gsm8k

OPTIONS = ("int8_weights", "fp8_weights", "int8_cache", "fp8_cache")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark.perplexity", description=__doc__)
    parser.add_argument("data", type=Path, help="as for the main benchmark")
    parser.add_argument("--rows", type=int, default=32, help="GSM8K problems, with their answers")
    arguments = parser.parse_args()
    texts = [f"{row['question']}\n{row['answer']}" for row in read_gsm8k(arguments.data)[: arguments.rows]]
    print("| option | weights, MB | cache, bytes a token | perplexity |\n|---|--:|--:|--:|")
    for option in (None, *OPTIONS):
        lm = jaxgen.load(SMOL, dtype="bfloat16", **{option: True} if option else {})
        scores = lm.score([""] * len(texts), texts)
        token_count = sum(len(score.token_ids) for score in scores)
        perplexity = math.exp(-sum(score.logprob for score in scores) / token_count)
        sizes = f"{count_weight_bytes(lm.model) / 1e6:.0f} | {lm.plan.page_bytes // lm.plan.page_size:,}"
        print(f"| {f'`{option}`' if option else 'bfloat16'} | {sizes} | {perplexity:.3f} |", flush=True)


if __name__ == "__main__":
    main()
