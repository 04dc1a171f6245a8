"""The throughput of transformers, in its two fast modes."""

import torch
import transformers

from scripts.benchmark.gpu import workloads
from scripts.benchmark.timing import time_interleaved

_STATIC_BATCH = 128


def measure_throughput(mode: str, shape: str, row_count: int, length: int) -> tuple[str, float]:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            workloads.create_config(shape), dtype="bfloat16"
        ).eval()
    prompts = sorted(workloads.draw_mixed_prompts(row_count, length), key=len)
    run = _generate_static if mode == "static" else _generate_continuous
    [(seconds, token_count)] = time_interleaved(lambda: run(model, prompts, length), repeats=1)
    return f"transformers, {mode}: tokens/s", token_count / seconds


def _generate_static(model, prompts: list[list[int]], new_tokens: int) -> int:
    """On a GPU, `generate` applies `torch.compile` to a step with a static cache."""
    token_count = 0
    for start in range(0, len(prompts), _STATIC_BATCH):
        batch = prompts[start : start + _STATIC_BATCH]
        ids = torch.tensor(
            [[-1] * (len(batch[-1]) - len(prompt)) + prompt for prompt in batch], device=model.device
        )
        options = {"max_new_tokens": new_tokens, "cache_implementation": "static", "pad_token_id": 0}
        token_count += (
            model.generate(ids.clamp(0), attention_mask=ids >= 0, **options)[:, ids.shape[1] :].cpu().numel()
        )
    return token_count


def _generate_continuous(model, prompts: list[list[int]], new_tokens: int) -> int:
    config = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1, pad_token_id=0)
    options = {} if model.device.type == "cuda" else {"num_blocks": 256, "max_batch_tokens": 512}
    batching = transformers.ContinuousBatchingConfig(**options)
    results = model.generate_batch(prompts, config, batching, persistent_manager=True)
    return sum(len(result.generated_tokens) for result in results.values())
