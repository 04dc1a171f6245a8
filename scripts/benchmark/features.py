"""Times each feature against a baseline that does the same work, on small and large inputs.

python -m scripts.benchmark.features DATA [--only NAME ...]
"""

import argparse
import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.models.parameters import count_weight_bytes
from scripts.benchmark.random_checkpoint import write_wide_checkpoint
from scripts.benchmark.report import HEADLINE_WORKLOADS
from scripts.benchmark.timing import time_interleaved
from scripts.benchmark.workloads import SMOL, Workload, build_workload, read_gsm8k, read_jsonl

type Lines = Iterator[str]


@functools.cache
def load_model(**options) -> jaxgen.LanguageModel:
    return jaxgen.load(SMOL, dtype="bfloat16", **options)


def count_tokens(completions: list[jaxgen.Completion]) -> int:
    return sum(len(completion.token_ids) for completion in completions)


def bind_generate(lm: jaxgen.LanguageModel, workload: Workload) -> Callable:
    return functools.partial(lm.generate, workload.prompts, seed=0, **workload.options)


def compare_calls(name: str, feature: Callable, baseline_name: str, baseline: Callable) -> str:
    """Both calls return completions or scores, whose tokens are counted."""
    (seconds, results), (baseline_seconds, baseline_results) = time_interleaved(feature, baseline, repeats=2)
    rate, baseline_rate = count_tokens(results) / seconds, count_tokens(baseline_results) / baseline_seconds
    return f"| {name} | {rate:,.0f} | {baseline_name} | {baseline_rate:,.0f} | {rate / baseline_rate:.2f} |"


def time_pure(data: Path) -> Lines:
    """Rows have equal lengths. The pure function does not speculate, so the engine does not either."""
    lm, options = load_model(speculation=False), {"max_new_tokens": 64, "min_new_tokens": 64}
    encoded = lm.tokenizer([row["question"] for row in read_gsm8k(data)]).input_ids
    for row_count in (4, 96):
        prompts = [ids[:64] for ids in encoded if len(ids) >= 64][:row_count]

        def generate(prompts=prompts, options=options):
            batch = lm.prepare(prompts, **options)
            return batch.completions(jaxgen.generate(lm.weights, batch.inputs, jax.random.key(0)))

        engine = functools.partial(lm.generate, prompts, **options)
        yield compare_calls(f"pure function, {row_count} rows", generate, "engine", engine)

    workload = build_workload("rollout", data)
    rollout = functools.partial(generate, workload.prompts, workload.options)
    yield compare_calls("pure function, rollout", rollout, "engine", bind_generate(lm, workload))


def time_streaming(data: Path) -> Lines:
    lm = load_model()
    for name in ("single", "rollout"):
        workload = build_workload(name, data)

        def generate(workload=workload):
            pieces = lm.stream(workload.prompts, seed=0, **workload.options)
            return [piece.completion for piece in pieces if piece.completion]

        yield compare_calls(f"`stream`, {name}", generate, "`generate`", bind_generate(lm, workload))


def time_scoring(data: Path) -> Lines:
    """Four answers for each question, after the same four examples."""
    lm, answers = load_model(), [" " + row["answer"][:80] for row in read_gsm8k(data)]
    for row_count in (1, 48):
        prompts = [prompt for prompt in build_workload("fewshot", data).prompts[:row_count] for _ in range(4)]
        continuations = answers[: len(prompts)]

        def score_sequentially(prompts=prompts, continuations=continuations):
            return [lm.score(*pair)[0] for pair in zip(prompts[:8], continuations, strict=False)]

        score_batch = functools.partial(lm.score, prompts, continuations)
        yield compare_calls(
            f"`score`, {len(prompts)} continuations", score_batch, "a call for each", score_sequentially
        )


def time_speculation(data: Path) -> Lines:
    """The rewriting task restores a text's capitals, at batch size 1."""
    example, *texts = (
        f"{row['question']} {row['answer']}".replace("\n", " ") for row in read_gsm8k(data)[200:207]
    )
    demonstration = f"Text: {example.lower()}\nWith capitals: {example}\n\n"
    prompts = [f"{demonstration}Text: {text.lower()}\nWith capitals:" for text in texts]

    def rewrite_texts(lm):
        return [lm.generate(prompt, stop_strings="\n", max_new_tokens=256)[0] for prompt in prompts]

    on, off = load_model(), load_model(speculation=False)
    yield compare_calls(
        "speculation, rewriting", lambda: rewrite_texts(on), "off", lambda: rewrite_texts(off)
    )
    for name in ("single", *HEADLINE_WORKLOADS):
        workload = build_workload(name, data)
        yield compare_calls(
            f"speculation, {name}", bind_generate(on, workload), "off", bind_generate(off, workload)
        )


def time_structured(data: Path) -> Lines:
    """100 samples over ten schemas. Each unconstrained row is as long as the matching structured row."""
    lm, options = load_model(), {"temperature": 1.0, "seed": 0}
    schemas = read_jsonl(Path(__file__).with_name("schemas.jsonl"))
    questions = [f"{row['question']}\nAs JSON:" for row in read_gsm8k(data)[:10]]
    prompts = [prompt for prompt in questions for _ in schemas]
    configs = [jaxgen.GenerationConfig(json_schema=schema, max_new_tokens=128) for schema in schemas] * 10
    feature = functools.partial(lm.generate, prompts, configs, **options)
    matching_configs = [
        jaxgen.GenerationConfig(max_new_tokens=len(completion.token_ids), eos_token_id=[])
        for completion in feature()
    ]
    unconstrained = functools.partial(lm.generate, prompts, matching_configs, **options)
    yield compare_calls("`json_schema`, 100 rows", feature, "free text", unconstrained)


def time_second_sequence(data: Path) -> Lines:
    """Speculation is off, since each rule writes a text that repeats itself to another degree."""
    expert, amateur = (
        jaxgen.load(name, speculation=False) for name in ("openai-community/gpt2", "distilbert/distilgpt2")
    )
    questions = [row["question"] for row in read_gsm8k(data)]
    options = {"max_new_tokens": 64, "eos_token_id": []}
    for row_count in (1, 48):
        plain, other = (
            functools.partial(lm.generate, questions[:row_count], **options) for lm in (expert, amateur)
        )
        contrastive = functools.partial(
            plain, transforms=[jaxgen.transforms.ContrastiveDecoding(model=amateur)]
        )

        def run_both(plain=plain, other=other):
            other()
            return plain()

        yield compare_calls(
            f"contrastive decoding, batch {row_count}", contrastive, "each model in turn", run_both
        )
        guided = functools.partial(plain, guidance_scale=1.5)
        yield compare_calls(f"`guidance_scale`, batch {row_count}", guided, "no guidance", plain)


def time_filters(data: Path) -> Lines:
    sample = bind_generate(load_model(), build_workload("rollout", data))
    filtered = functools.partial(sample, typical_p=0.9, eta_cutoff=0.001)
    yield compare_calls("`typical_p` and `eta_cutoff`, rollout", filtered, "neither", sample)


def time_int8(data: Path) -> Lines:
    for option, name in itertools.product(("int8_weights", "int8_cache"), ("single", "rollout")):
        workload = build_workload(name, data)
        quantised, baseline = (
            bind_generate(lm, workload) for lm in (load_model(**{option: True}), load_model())
        )
        yield compare_calls(f"`{option}`, {name}", quantised, "bfloat16", baseline)


def write_int4_checkpoint(source: Path, directory: Path) -> None:
    """Rounds each projection to int4 with zero points, in groups of 128, and packs it as GPTQ does."""

    def pack_words(codes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)

    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(f"{module}.weight").astype(np.float32)
        groups = weight.reshape(len(weight), -1, 128)
        scales = np.ptp(groups, axis=2) / 15
        zero_points = np.round(-groups.min(axis=2) / scales)
        codes = (np.round(groups / scales[..., None]) + zero_points[..., None]).clip(0, 15).astype(np.uint8)
        tensors[f"{module}.qweight"] = pack_words(codes.reshape(weight.shape)).T.copy()
        tensors[f"{module}.qzeros"] = pack_words(zero_points.T.astype(np.uint8))
        tensors[f"{module}.scales"] = scales.T.astype(np.float16, order="C")
    save_file(tensors, directory / "model.safetensors")
    fields = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "bits": 4,
        "group_size": 128,
        "sym": False,
    }
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": fields}
    (directory / "config.json").write_text(json.dumps(config))


def time_int4(data: Path) -> Lines:
    """The `wide` shape. Speculation is off, since random weights make its acceptance rate arbitrary."""
    with tempfile.TemporaryDirectory() as directory:
        dense, packed = Path(directory, "bfloat16"), Path(directory, "int4")
        write_wide_checkpoint(dense)
        write_int4_checkpoint(dense, packed)
        quantised, baseline = (jaxgen.load(path, speculation=False) for path in (packed, dense))
    for name in ("single", "wide"):
        workload = build_workload(name, data)
        yield compare_calls(
            f"int4, {name}", bind_generate(quantised, workload), "bfloat16", bind_generate(baseline, workload)
        )
    yield f"\nint4: weights {count_weight_bytes(quantised.model) / count_weight_bytes(baseline.model):.1%}"


FEATURES = {
    function.__name__.removeprefix("time_"): function
    for function in (
        time_pure,
        time_streaming,
        time_scoring,
        time_speculation,
        time_structured,
        time_second_sequence,
        time_filters,
        time_int8,
        time_int4,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark.features", description=__doc__)
    parser.add_argument("data", type=Path, help="as for the main benchmark")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES)
    arguments = parser.parse_args()
    print("| feature | tokens/s | beside | tokens/s | ratio |\n|---|--:|---|--:|--:|")
    for name in arguments.only:
        for line in FEATURES[name](arguments.data):
            print(line, flush=True)


if __name__ == "__main__":
    main()
