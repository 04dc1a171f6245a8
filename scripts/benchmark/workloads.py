"""The workloads. Every engine gets the same text and options."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("instruct", "fewshot", "rollout", "single", "long", "wide", "experts", "beam", "start-up")
# CTranslate2 would convert the model at each start and has no experts. vLLM does not run T5.
SKIPPED_ENGINES = {"start-up": ["ctranslate2"], "experts": ["ctranslate2"], "beam": ["vllm", "vllm-float32"]}
# The warm-up's rows start this far after the timed rows, so that no row is in both.
WARM_UP_OFFSET = 130
_OUTPUT_DIRECTORY = Path(__file__).parents[2] / "outputs"


@dataclass
class Workload:
    name: str
    prompts: list  # Text, or chat messages.
    options: dict = field(default_factory=dict)  # By the names of transformers and jaxgen.
    model: str = SMOL
    dtype: str = "bfloat16"

    @property
    def has_encoder(self) -> bool:
        return "t5" in self.model


def build_workload(name: str, data: Path, *, offset: int = 0, scale: int = 1) -> Workload:
    """`offset` is added to the first row's index, and `scale` multiplies the row count."""
    problems = read_gsm8k(data)
    instructions = [
        f"{row['instruction']}\n\n{row['instances'][0]['input']}".strip()
        for row in read_jsonl(data / "user_oriented_instructions.jsonl")
    ]

    def select_rows(rows: list, start: int, count: int) -> list:
        return [rows[index % len(rows)] for index in range(start + offset, start + offset + count * scale)]

    def create_chats(start: int, count: int) -> list:
        # Past the end of the data, a number keeps a repeated prompt from hitting a prefix cache.
        prefixes = [
            f"({index // len(instructions)}) " if index >= len(instructions) else ""
            for index in range(count * scale)
        ]
        texts = select_rows(instructions, start, count)
        return [
            [{"role": "user", "content": prefix + text}] for prefix, text in zip(prefixes, texts, strict=True)
        ]

    def format_examples(rows: list) -> str:
        return "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows)

    match name:
        case "instruct":
            return Workload(name, create_chats(0, 96), {"max_new_tokens": 128, "repetition_penalty": 1.1})
        case "fewshot":
            prompts = [
                f"{format_examples(problems[-4:])}Question: {row['question']}\nAnswer:"
                for row in select_rows(problems, 0, 48)
            ]
            return Workload(name, prompts, {"max_new_tokens": 96, "stop_strings": ["Question:", "\n\n"]})
        case "rollout":
            sampling = {
                "temperature": 0.8,
                "top_p": 0.95,
                "repetition_penalty": 1.1,
                "num_return_sequences": 8,
            }
            return Workload(name, create_chats(100, 12), {"max_new_tokens": 64, **sampling})
        case "single" | "start-up":
            return Workload(name, create_chats(5, 1), {"max_new_tokens": 128, "min_new_tokens": 128})
        case "wide" | "experts":
            options = {"max_new_tokens": 48, "min_new_tokens": 48, "temperature": 1.0}
            return Workload(name, create_chats(0, 24), options, str(_OUTPUT_DIRECTORY / f"{name}-checkpoint"))
        case "beam":
            prompts = [
                f"translate English to German: {row['question']}" for row in select_rows(problems, 100, 64)
            ]
            return Workload(
                name, prompts, {"max_new_tokens": 64, "num_beams": 4}, "google/flan-t5-small", "float32"
            )
        case "long":
            generator = random.Random(offset)
            prompts = [
                f"{number}. {format_examples(generator.sample(problems, 8))}Question:"
                for number in range(12 * scale)
            ]
            return Workload(name, prompts, {"max_new_tokens": 32, "min_new_tokens": 32})
    raise SystemExit(f"Unknown workload {name!r}. Expected one of: {', '.join(NAMES)}.")


def read_gsm8k(data: Path) -> list[dict]:
    return read_jsonl(data / "gsm8k_test.jsonl")


def read_jsonl(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
