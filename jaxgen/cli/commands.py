"""The subcommands of `jaxgen`. Each parses its arguments and makes one call.

The modules that import JAX are imported last, so that help and config errors are fast.
"""

import sys
from importlib.metadata import version
from typing import Annotated

from cyclopts import App, Parameter

from jaxgen.errors import escape_control_characters
from jaxgen.jobs.config.job import Job, JobConfig, PlanConfig, PromptingConfig
from jaxgen.jobs.config.text import parse_overrides
from jaxgen.settings.defaults import Layer
from jaxgen.settings.options import GenerationConfig

app = App(
    name="jaxgen",
    help="Generate text from Hugging Face checkpoints in JAX.",
    version=lambda: version("jaxgen"),
)


def _format_options_help(config_class: type[PromptingConfig]) -> str:
    options = [*config_class.reference(), *GenerationConfig.reference("generation.")]
    return "\n".join(f"- `{name}={default}` {help}" for name, default, help in options)


def _read_job(arguments: tuple[str, ...], config_class: type[JobConfig] = JobConfig) -> Job[JobConfig]:
    has_file = bool(arguments) and (
        "=" not in arguments[0] or arguments[0].lower().endswith((".yaml", ".yml"))
    )
    overrides = Layer("command line", parse_overrides(arguments[has_file:]))
    return Job.read(config_class, arguments[0] if has_file else {}, overrides)


@app.command(help_epilogue=_format_options_help(JobConfig))
def run(*arguments: str) -> None:
    """Run a job: a file of prompts in, a file of completions out.

    Args:
        arguments: A YAML config, then any options to override as `name=value`. The config is optional.
    """
    job = _read_job(arguments)
    from jaxgen.jobs.api import run_job

    run_job(job)


@app.command
def plan(*arguments: str, hardware: str | None = None, compile: bool = False) -> None:
    """Check a job and its rows without loading weights, and show its options, mesh, memory and speed.

    Args:
        arguments: As for `run`, but `input` and `output` are optional.
        hardware: Plan for another machine, such as v5e-256 or 8xh100.
        compile: Also compile the job's programs, and report their kernels and memory.
    """
    hardware_arguments = [argument for argument in arguments if argument.startswith("hardware=")]
    job = _read_job(
        tuple(argument for argument in arguments if argument not in hardware_arguments), PlanConfig
    )
    if hardware_arguments:
        hardware = hardware_arguments[-1].removeprefix("hardware=")
    from jaxgen.jobs.reports.plan import describe_plan

    print(escape_control_characters(describe_plan(job, hardware, compile_programs=compile)))


@app.command
def status(output: str, /) -> None:
    """Show the progress, throughput, lengths, errors and a few samples of the job that writes OUTPUT."""
    from jaxgen.jobs.reports.status import describe_status

    print(escape_control_characters(describe_status(output)))


@app.command
def merge(output: str, /, *, overwrite: bool = False) -> None:
    """Merge the finished shards of OUTPUT into it.

    Args:
        output: The `output` that the shards were run with.
        overwrite: Replace it if it exists.
    """
    from jaxgen.jobs.cluster.shards import merge_shards

    print(
        escape_control_characters(f"{output}: {merge_shards(output, overwrite=overwrite)}"), file=sys.stderr
    )


@app.command(help_epilogue=_format_options_help(PromptingConfig))
def generate(
    model: str, prompt: Annotated[str, Parameter(allow_leading_hyphen=True)], /, *options: str
) -> None:
    """Print the completion of one prompt.

    Args:
        model: A checkpoint's hub name or directory.
        prompt: The text to continue, or a user's message if the checkpoint has a chat template.
        options: Options as `name=value`.
    """
    job = Job.read(PromptingConfig, {"model": model}, Layer("command line", parse_overrides(options)))
    from jaxgen.jobs.api import complete_prompt

    for sample in complete_prompt(job, prompt):
        print(escape_control_characters(sample.text) if sys.stdout.isatty() else sample.text)
