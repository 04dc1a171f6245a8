"""jaxgen, through each interface that users call."""

import json
import tempfile
from pathlib import Path

import jax

import jaxgen
from scripts.benchmark.workloads import Workload


class GenerateEngine:
    """`lm.generate`. No prefix is kept from one call to the next."""

    is_repeated = True

    def __init__(self, workload: Workload) -> None:
        self.compile_seconds = 0.0
        jax.monitoring.register_event_duration_secs_listener(self._add_compile_time)
        self.lm = jaxgen.load(workload.model, dtype=workload.dtype)

    def __call__(self, workload: Workload) -> tuple[int, int]:
        completions = self.lm.generate(workload.prompts, seed=0, **workload.options)
        return (
            sum(
                len(completion.encoder_token_ids or completion.prompt_token_ids)
                for completion in completions
                if completion.sample == 0
            ),
            sum(len(completion.token_ids) for completion in completions),
        )

    def _add_compile_time(self, event: str, seconds: float, **_) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            self.compile_seconds += seconds


class JobEngine(GenerateEngine):
    """`jaxgen run`, from a file to a file, with the model loaded as it is for the other engines."""

    def __call__(self, workload: Workload) -> tuple[int, int]:
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory, "in.jsonl")
            field = "prompt" if isinstance(workload.prompts[0], str) else "messages"
            input_path.write_text("".join(json.dumps({field: prompt}) + "\n" for prompt in workload.prompts))
            config = {"input": input_path, "output": Path(directory, "out.jsonl"), "chat": False}
            summary = jaxgen.run(config, lm=self.lm, generation=workload.options | {"seed": 0})
        return summary.prompt_tokens, summary.completion_tokens


ENGINES = {"jaxgen": GenerateEngine, "jaxgen-run": JobEngine}
