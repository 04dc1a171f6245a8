"""Runs lm-evaluation-harness with jaxgen's class and with its own `hf` class, and compares them.

python -m scripts.benchmark.harness DATA [--dtype float32] [--rows 50]
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from scripts.benchmark.__main__ import PEER_ENVIRONMENT, ROOT
from scripts.benchmark.workloads import SMOL, read_gsm8k


def create_tasks(problems: list[dict], count: int) -> list[dict]:
    """Returns GSM8K as the harness's 5-shot generation task, and as a 2-shot choice among four answers."""
    import datasets

    final_answers = [row["answer"].rpartition("#### ")[2] for row in problems]
    rows = [row | {"choices": final_answers[index : index + 4]} for index, row in enumerate(problems[:-4])]
    splits = {
        "test": datasets.Dataset.from_list(rows[:count]),
        "train": datasets.Dataset.from_list(rows[-5:]),
    }
    common = {
        "custom_dataset": lambda **_: datasets.DatasetDict(splits),
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": 5,
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    generation = {
        "output_type": "generate_until",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:", "</s>", "<|im_end|>"], "do_sample": False},
    }
    multiple_choice = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    return [
        common | generation | {"task": "generation"},
        common | multiple_choice | {"task": "choice", "num_fewshot": 2},
    ]


def run_harness(model_name: str, data: Path, dtype: str, rows: int) -> dict:
    import lm_eval.api.registry

    options = {"pretrained": SMOL, "dtype": dtype, "batch_size": 16, "device": "cpu"}
    lm, results = lm_eval.api.registry.get_model(model_name)(**options), {}
    for task in create_tasks(read_gsm8k(data), rows):
        for limit in (rows if model_name == "jaxgen" else 1, rows):  # The first run warms up.
            started = time.perf_counter()
            evaluation = lm_eval.simple_evaluate(lm, tasks=[dict(task)], limit=limit, bootstrap_iters=0)
        samples = sorted(evaluation["samples"][task["task"]], key=lambda sample: sample["doc_id"])
        answers = [answer for sample in samples for answer in sample["filtered_resps"]]
        results[task["task"]] = {"seconds": time.perf_counter() - started, "answers": answers}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark.harness", description=__doc__)
    parser.add_argument("data", type=Path, help="as for the main benchmark")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    if arguments.peer:
        return print(json.dumps(run_harness("hf", arguments.data, arguments.dtype, arguments.rows)))

    import jaxgen.evaluation  # noqa: F401  It registers the class.

    results = run_harness("jaxgen", arguments.data, arguments.dtype, arguments.rows)
    command = [
        "-m",
        __spec__.name,
        arguments.data.resolve(),
        f"--dtype={arguments.dtype}",
        f"--rows={arguments.rows}",
        "--peer",
    ]
    peer_output = subprocess.check_output([PEER_ENVIRONMENT / "bin/python", *command], cwd=ROOT)
    peer_results = json.loads(peer_output.splitlines()[-1])
    for task in results:
        seconds, peer_seconds = results[task]["seconds"], peer_results[task]["seconds"]
        pairs = list(zip(results[task]["answers"], peer_results[task]["answers"], strict=True))
        print(f"{task}: {seconds:.1f} s against {peer_seconds:.1f} s ({peer_seconds / seconds:.1f}x)")
        if task == "generation":
            print(f"  {sum(a == b for a, b in pairs)} of {len(pairs)} answers are the same")
        else:
            max_difference = max(abs(a[0] - b[0]) for a, b in pairs)
            print(f"  {len(pairs)} log-likelihoods differ by at most {max_difference:.1g}")


if __name__ == "__main__":
    main()
