"""Entry points: `jaxgen.run`, and the functions behind the commands `run` and `generate`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from jaxgen.api.language_model import LanguageModel
from jaxgen.api.model_plan import ModelPlan
from jaxgen.checkpoints.checkpoint import Checkpoint
from jaxgen.engine.completion import Completion
from jaxgen.engine.requests import draw_seed
from jaxgen.errors import JaxgenError
from jaxgen.jobs.cluster.hosts import check_hosts_connected, connect_hosts
from jaxgen.jobs.config.job import ConfigSource, Job, JobConfig, PromptingConfig
from jaxgen.jobs.output.summary import Summary
from jaxgen.jobs.runner import JobRunner
from jaxgen.jobs.sweep import run_sweep
from jaxgen.locations import identify_file, resolve_location
from jaxgen.settings.defaults import Layer
from jaxgen.settings.model import Location, ModelOptions
from jaxgen.text.chat import as_chat
from jaxgen.text.chat_template import read_chat_template
from jaxgen.transforms.base import Transform

_PERFORMANCE_OPTIONS = ("mesh", "batch_size", "cache_tokens", "speculation", "draft_model")


class _LoadedModelConfig(JobConfig):
    model: Location | None = None  # type: ignore[assignment]


def run(
    config: ConfigSource,
    *,
    lm: LanguageModel | None = None,
    transforms: Sequence[Transform] = (),
    **overrides: Any,
) -> Summary | list[Summary]:
    """Runs or resumes the job in a YAML file or a mapping. Other keywords override its options.

    `lm` is a model that is already loaded. The config then needs no `model`, and must not contradict `lm`.
    Raises, after writing the records, if no row succeeded or if a row failed under `strict`. A `sweep`
    returns a list of summaries.
    """
    job = Job.read(_LoadedModelConfig if lm else JobConfig, config, Layer("keywords", overrides))
    if lm and job.config.task != "select":
        _check_model_options(job.config, lm)
        job = dataclasses.replace(job, config=job.config.model_copy(update={"model": lm.identity["name"]}))
    return run_job(job, lm, transforms)


def run_job(
    job: Job[JobConfig], lm: LanguageModel | None = None, transforms: Sequence[Transform] = ()
) -> Summary | list[Summary]:
    (check_hosts_connected if lm else connect_hosts)(job.config)
    return run_sweep(job, lm, transforms) if job.config.sweep else JobRunner(job, lm, transforms).run()


def complete_prompt(job: Job[PromptingConfig], text: str) -> list[Completion]:
    model_plan, chat = ModelPlan(job.config), job.config.chat
    builder = model_plan.builder
    if chat is None and (chat := bool(builder.tokenizer.chat_template)):
        logging.getLogger("jaxgen").warning(
            "Using the checkpoint's chat template. `chat=false` turns it off."
        )
    config = builder.resolve_settings(job.generation, inherit=job.config.checkpoint_defaults).config
    seed = draw_seed() if config.seed is None else config.seed
    requests = builder.build_requests(as_chat(text) if chat else text, config, index=0, seed=seed)
    samples = sorted(model_plan.language_model.run(requests), key=lambda completion: completion.sample)
    for sample in samples:
        if sample.error:
            raise JaxgenError(sample.error)
    return samples


def _check_model_options(config: JobConfig, lm: LanguageModel) -> None:
    """Rejects a model option that affects the records and that `lm` was not loaded with."""
    for name in ModelOptions.model_fields:
        value, actual = getattr(config, name), lm.identity.get("name" if name == "model" else name)
        if name in _PERFORMANCE_OPTIONS or name not in config.model_fields_set or value is None:
            continue
        if name == "model" or (name == "tokenizer" and actual is None):
            files = (identify_file(*resolve_location(path)) for path in (value, lm.identity["name"]))
            is_same = len(set(files)) == 1
        elif name in ("tokenizer", "adapter"):
            is_same = Checkpoint.open(value).compute_fingerprint(include_weights=name == "adapter") == actual
        elif name == "chat_template":
            is_same = read_chat_template(value) == lm.tokenizer.chat_template
        elif name == "revision":
            is_same = value in (actual or "main", lm.identity.get("commit"))
        else:
            is_same = (value or None) == actual
        if not is_same:
            raise JaxgenError(
                f"`{name}` is {value!r} in the config, but {actual!r} in `lm`. "
                f"Remove `{name}` from the config, or omit `lm`."
            )
