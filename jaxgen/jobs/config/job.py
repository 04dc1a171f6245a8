"""A job's options, and the precedence of overrides over its config file."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.text import read_schema_option, read_yaml
from jaxgen.settings.defaults import Layer
from jaxgen.settings.foreign import OPTION_ALIASES
from jaxgen.settings.model import Location, ModelOptions
from jaxgen.settings.options import Count, GenerationConfig, Number, PositiveCount
from jaxgen.settings.schema import Options, option
from jaxgen.text.chat import CHAT_OPTIONS

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

STANDARD_STREAM = "-"
OPTION_COLUMNS = ("generation", *CHAT_OPTIONS)
MAX_SWEEP_COMBINATIONS = 10_000
_SweepValues = Annotated[list[Any], Field(min_length=1)]
_OUTPUT_NAME = re.compile(r"(.+)(\.(?:jsonl|ndjson)(?:\.gz)?|\.parquet)$", re.IGNORECASE)


class PromptingConfig(ModelOptions):
    """The options that `run`, `plan` and `generate` share."""

    chat: bool | None = option(
        None, "Wrap plain prompts as a user turn. A job must say, if the checkpoint has a chat template."
    )
    checkpoint_defaults: bool = option(True, "Use the checkpoint's options as defaults for `generation`.")
    generation: dict[str, Any] = option({}, "Generation options.")

    @classmethod
    def explain_unknown(cls, name: str) -> str:
        alias = OPTION_ALIASES.get(name, name)
        if alias in GenerationConfig.model_fields:
            return f"Unknown option `{name}`. Did you mean `generation.{alias}`?"
        return super().explain_unknown(name)


class Cluster(Options):
    coordinator: str = option(..., "The address and port of host 0.", pattern=r".+:\d+$")
    hosts: PositiveCount = option(..., "How many processes run the job.")
    host: Count = option(..., "The index of this process, from 0.")

    def model_post_init(self, _: object) -> None:
        if self.host >= self.hosts:
            raise JaxgenError(
                f"`distributed.host` counts from 0, so it must be below {self.hosts}, got {self.host}."
            )


def _parse_cluster(value: Any) -> Any:
    return Cluster.parse(value) if isinstance(value, Mapping) else value


def _parse_shard(value: Any) -> Any:
    match = re.fullmatch(r"(\d+) ?/ ?(\d+)", str(value))
    if value is not None and not (match and int(match[1]) < int(match[2])):
        raise JaxgenError(
            f"`shard` cannot be {value!r}. Shards count from 0, so those of 16 are 0/16 to 15/16."
        )
    return match and (int(match[1]), int(match[2]))


def _check_output(location: str) -> str:
    if location != STANDARD_STREAM and not location.endswith("/") and is_directory_output(location):
        raise JaxgenError(
            f"`output` must end in .jsonl, .jsonl.gz or .parquet, or in / for a directory, or be `-`, "
            f"got {location!r}."
        )
    return location


def _check_input(locations: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if isinstance(locations, tuple) and (not locations or STANDARD_STREAM in locations):
        raise JaxgenError(
            f"A list in `input` must name one or more files, and not `-`, got {list(locations)}."
        )
    return locations


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise JaxgenError(f"`encoding` cannot be {name!r}: Python has no text codec of that name.") from None
    return name


def _check_option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    if not set(names).issubset(OPTION_COLUMNS):
        raise JaxgenError(f"`option_columns` can list {', '.join(OPTION_COLUMNS)}, got {list(names)}.")
    return names


def _check_sweep(sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if (count := math.prod(map(len, sweep.values()))) > MAX_SWEEP_COMBINATIONS:
        raise JaxgenError(f"`sweep` has {count:,} combinations, and the limit is {MAX_SWEEP_COMBINATIONS:,}.")
    return sweep


def is_directory_output(output: str) -> bool:
    return output != STANDARD_STREAM and not _OUTPUT_NAME.fullmatch(output)


def label_output(output: str, label: str) -> str:
    if is_directory_output(output):
        return f"{output.rstrip('/')}.{label}/"
    return _OUTPUT_NAME.sub(lambda match: f"{match[1]}.{label}{match[2]}", output)


def format_shard_output(output: str, shard: int, shards: int) -> str:
    return label_output(output, f"shard-{shard}-of-{shards}")


class JobConfig(PromptingConfig):
    input: Annotated[Location | tuple[Location, ...], AfterValidator(_check_input)] = option(
        ..., "The rows: a file, a directory, a glob, a URL or a list of those, or `-` for standard input."
    )
    output: Annotated[Location, AfterValidator(_check_output)] = option(
        ..., "A .jsonl, .jsonl.gz or .parquet file, a directory that ends in `/`, or `-` for standard output."
    )
    input_format: Literal["jsonl", "json", "csv", "tsv", "parquet", "txt"] | None = option(
        None, "By default inferred from the file extension. Standard input is `jsonl`."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] = option(
        "utf-8", "The text encoding of the input."
    )
    quoted_cells: bool | None = option(
        None, 'Whether `"` quotes a CSV or TSV cell. By default it does, and an ambiguous TSV is refused.'
    )
    option_columns: Annotated[tuple[str, ...], AfterValidator(_check_option_columns)] | None = option(
        None,
        "The columns that hold a row's options; `[]` makes all columns data. "
        "By default `generation`, `system`, `tools` and `chat_template_kwargs`.",
    )
    prompt_column: str | None = option(
        None,
        "The field that holds the prompt. By default `prompt`, `messages`, `prompt_ids`, `audio` "
        "or `conversations`.",
    )
    template: str | None = option(None, "Builds the prompt from a row's fields, as in `Q: {{ question }}`.")
    filter: str | None = option(None, "Run only the rows for which this Jinja expression is true.")
    group_by: str | None = option(None, "An expression that groups the rows. Only each group's best is kept.")
    maximize: str | None = option(None, "With `group_by`, the expression that is highest for the best row.")
    task: Literal["generate", "score", "select"] = option(
        "generate", "`score` gives the log-probability of continuations. `select` copies rows, with no model."
    )
    continuation_column: str = option(
        "continuation", "Under `task: score`, holds a continuation, or a list of them."
    )
    continuations: Annotated[tuple[str, ...] | None, BeforeValidator(_wrap_string)] = option(
        None, "Under `task: score`, the continuations of every row.", min_length=1
    )
    sweep: Annotated[dict[str, _SweepValues], AfterValidator(_check_sweep)] = option(
        {}, "Lists of values for generation options and `template`. Each combination gets its own output."
    )
    limit: PositiveCount | None = option(
        None, "Run only the first rows. A later run with a higher limit resumes after them."
    )
    token_ids: bool = option(False, "Add `prompt_token_ids` and `token_ids` to each record.")
    strict: bool = option(
        False, "Fail if any row ends as an error, or if the token limit cuts a structured output."
    )
    overwrite: bool = option(
        False, "Replace a finished output, or another job's. It stays until the new run succeeds."
    )
    retry: Annotated[tuple[Literal["length", "error"], ...], BeforeValidator(_wrap_string)] = option(
        (), "Rerun the saved rows that ended for these reasons, under the current options, and keep the rest."
    )
    save_every: Number = option(5, "Seconds between saves.", gt=0, le=60)
    shard: Annotated[tuple[int, int] | None, BeforeValidator(_parse_shard)] = option(
        None, "Run one independent shard, as in `3/16`. Shards count from 0."
    )
    distributed: Annotated[Cluster | bool | None, BeforeValidator(_parse_cluster)] = option(
        None,
        "`false`, `true`, or `coordinator`, `hosts` and `host`. By default on for a TPU and under `srun`.",
    )
    host_timeout: Number = option(60, "Seconds without a heartbeat after which a host counts as lost.", ge=3)

    @model_validator(mode="before")
    @classmethod
    def _allow_selection_without_model(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"model": ""} | values if values.get("task") == "select" else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.group_by is None) != (self.maximize is None):
            raise JaxgenError("`group_by` and `maximize` need each other. Set both, or neither.")
        if self.continuations and self.task != "score":
            raise JaxgenError(f"`continuations` needs `task: score`, got {self.task!r}.")
        if self.continuations and "continuation_column" in self.model_fields_set:
            raise JaxgenError("Give `continuations` or `continuation_column`, not both.")
        if self.retry and self.output == STANDARD_STREAM:
            raise JaxgenError("`retry` needs the saved rows of an `output`, got `-`.")
        if self.sweep and self.task == "select":
            raise JaxgenError("`sweep` needs a model, and `task: select` runs none.")
        return self

    @property
    def input_locations(self) -> tuple[str, ...]:
        return (self.input,) if isinstance(self.input, str) else self.input

    @property
    def own_output(self) -> str:
        return format_shard_output(self.output, *self.shard) if self.shard else self.output

    def indices(self, row_count: int) -> range:
        """Returns the row indices below `row_count` that belong to this job's shard."""
        shard_index, shard_count = self.shard or (0, 1)
        return range(shard_index, row_count, shard_count)


class PlanConfig(JobConfig):
    """`jaxgen plan` needs neither an input nor an output."""

    input: Annotated[Location | tuple[Location, ...], AfterValidator(_check_input)] = ()
    output: Annotated[Location, AfterValidator(_check_output)] = "unused.jsonl"


@dataclass(frozen=True)
class Job[C: PromptingConfig]:
    config: C
    generation: list[Layer]  # Highest precedence first.

    @classmethod
    def read(cls, config_class: type[C], source: ConfigSource, overrides: Layer) -> Self:
        if isinstance(source, Mapping):
            base = Layer("config", source)
        else:
            base = Layer(os.fspath(source), read_yaml(Path(source).expanduser()))
        values: dict[str, Any] = {}
        generation: list[Layer] = []
        for name, layer in (base, overrides):
            others, options = _split_generation_options(layer)
            options = read_schema_option(options)
            GenerationConfig.parse(options)  # Fails before anything is downloaded.
            generation.insert(0, Layer(name, options))
            for section in ("mesh", "distributed", "sweep"):
                if isinstance(values.get(section), Mapping) and isinstance(others.get(section), Mapping):
                    others[section] = {**values[section], **others[section]}
            values |= others
        return cls(config_class.parse(values), generation)


def _split_generation_options(layer: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the job options and the generation options. Chat options may also be at the top level."""
    others = dict(layer)
    options = others.pop("generation", None) or {}
    if not isinstance(options, Mapping):
        raise JaxgenError(f"`generation` must be a mapping of options, got {reprlib.repr(options)}.")
    return others, {name: others.pop(name) for name in CHAT_OPTIONS if name in others} | dict(options)
