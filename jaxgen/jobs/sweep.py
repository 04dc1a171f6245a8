"""Parameter sweeps: one job for each combination of values, with one load of the model."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jaxgen.api.language_model import LanguageModel
from jaxgen.api.model_plan import ModelPlan
from jaxgen.errors import JaxgenError, escape_control_characters
from jaxgen.jobs.config.job import STANDARD_STREAM, Job, JobConfig, label_output
from jaxgen.jobs.config.text import read_schema_option
from jaxgen.jobs.input.prompts import PromptFinder
from jaxgen.jobs.output.summary import Summary
from jaxgen.jobs.runner import JobRunner
from jaxgen.settings.defaults import Layer
from jaxgen.transforms.base import Transform

_FINISH_REASONS = ("eos", "stop", "length", "error")


def run_sweep(
    job: Job[JobConfig], lm: LanguageModel | None, transforms: Sequence[Transform]
) -> list[Summary]:
    config = job.config
    if STANDARD_STREAM in (config.input, config.output):
        raise JaxgenError("A `sweep` needs files for its `input` and `output`, got `-`.")

    names = [name.removeprefix("generation.") for name in config.sweep]
    points = [dict(zip(names, values, strict=True)) for values in itertools.product(*config.sweep.values())]
    jobs = [_create_point_job(job, point) for point in points]
    model = lm or ModelPlan(config)
    for point_job in jobs:  # Validates every combination before the first one runs.
        PromptFinder(point_job.config)
        model.builder.resolve_settings(point_job.generation, inherit=config.checkpoint_defaults)
    summaries = [JobRunner(point_job, model, transforms).run() for point_job in jobs]
    _print_table(points, summaries)
    return summaries


def _create_point_job(job: Job[JobConfig], point: dict[str, Any]) -> Job[JobConfig]:
    """The output is named after the point's values, so that an extended sweep skips finished points."""
    label = ",".join(f"{name}={value}" for name, value in point.items())
    if len(label) > 120 or not re.fullmatch(r"[\w=,.-]+", label):
        label = hashlib.sha256(json.dumps(point).encode()).hexdigest()[:10]
    options = dict(point)
    update = {"output": label_output(job.config.output, f"sweep-{label}")}
    if "template" in options:
        update["template"] = template = options.pop("template")
        if not isinstance(template, str):
            raise JaxgenError(f"`sweep.template` must be a list of strings, got the item {template!r}.")
    generation = [Layer("sweep", read_schema_option(options)), *job.generation]
    return dataclasses.replace(job, config=job.config.model_copy(update=update), generation=generation)


def _print_table(points: Sequence[dict[str, Any]], summaries: Sequence[Summary]) -> None:
    headings = (*points[0], "tokens", "repeated", *_FINISH_REASONS)
    table = Table(*(Column(Text(name), justify="right") for name in headings), box=None)
    for point, summary in zip(points, summaries, strict=True):
        cells = [json.dumps(value, ensure_ascii=False) for value in point.values()]
        cells.append(f"{summary.completion_tokens / max(summary.finish_reasons.total(), 1):.1f}")
        cells.append(f"{summary.repeats / max(summary.completion_tokens, 1):.1%}")
        table.add_row(
            *(Text(escape_control_characters(cell)) for cell in cells),
            *(f"{summary.get_share(reason):.0%}" for reason in _FINISH_REASONS),
        )
    Console(width=10_000).print(table)
