"""Validates a job without loading weights, and describes it for its manifest."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from jaxgen.api.language_model import LanguageModel
from jaxgen.api.model_plan import ModelPlan
from jaxgen.engine.requests import draw_seed
from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import STANDARD_STREAM, Job, JobConfig, is_directory_output
from jaxgen.jobs.input.files import InputFiles
from jaxgen.jobs.input.prompts import PromptFinder
from jaxgen.jobs.input.requests import RowRequests
from jaxgen.jobs.input.row import InputRow
from jaxgen.jobs.input.selection import RowSelector
from jaxgen.jobs.input.stats import scan_input
from jaxgen.jobs.openai import is_batch_file
from jaxgen.jobs.output.manifest import RECORD_OPTIONS, Manifest, describe_transform
from jaxgen.jobs.output.store import OutputStore
from jaxgen.locations import identify_file, wrap_io_errors
from jaxgen.planning.hardware import Hardware
from jaxgen.transforms.base import Transform

_PACKAGES = ("jaxgen", "jax", "jaxlib", "flax", "transformers", "tokenizers")


class PreparedInput:
    """A job's scanned input. It is all that `task: select` needs."""

    def __init__(self, config: JobConfig, earlier: Manifest | None = None) -> None:
        """`earlier` is the manifest of a run that this one may resume."""
        self.config, self.finder = config, PromptFinder(config)
        self.files = InputFiles(config, self.finder.header)
        _check_output_is_not_input(config, self.files)
        self.read_rows = RowSelector(config, self.files.read_rows).read_rows
        rows: Iterator[InputRow] = self.read_rows()
        if is_directory_output(config.output):
            from jaxgen.jobs.output.input_types import InputTypes

            self.input_types = InputTypes(self.files.read_schemas())
            rows = self.input_types.observe_rows(rows)
        known_row_count = earlier["input"]["rows"] if earlier else 0
        self.input_stats = scan_input(rows, self.finder.is_plain, config.limit, known_row_count)
        if config.template is not None:
            self.finder.check_columns(self.input_stats.columns)

    @property
    def indices(self) -> range:
        """The indices of the rows in this job's output."""
        return self.config.indices(self.input_stats.row_count)

    @property
    def seed(self) -> int:
        return 0

    def create_manifest(self, transforms: Sequence[Transform]) -> Manifest:
        """Every host must call it, since checksums of sharded arrays are collectives."""
        row_count = max(self.input_stats.digests)
        manifest = {
            **self._describe_model(),
            "input": {
                "bytes": self.files.sizes,
                "rows": row_count,
                "sha256": self.input_stats.digests[row_count],
            },
            "job": {name: getattr(self.config, name) for name in RECORD_OPTIONS}
            | {"transforms": [type(transform).__qualname__ for transform in transforms]}
            | {"transform_fields": list(map(describe_transform, transforms))},
            "seed": self.seed,
            "started": int(time.time()),
            "rows": len(self.indices),
            "versions": {package: version(package) for package in _PACKAGES},
            "summary": None,  # Set when every row of the input is in the output.
        }
        return json.loads(json.dumps(manifest))  # Tuples become lists, as in a stored manifest.

    def _describe_model(self) -> Manifest:
        return {"model": {}, "generation": {}}


class PreparedJob(PreparedInput):
    def __init__(
        self,
        job: Job[JobConfig],
        model: LanguageModel | ModelPlan | None = None,
        *,
        earlier: Manifest | None = None,
        hardware: Hardware | None = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        super().__init__(job.config, earlier)
        config, finder = self.config, self.finder
        self.is_openai = finder.uses_default_columns and is_batch_file(self.input_stats.columns)
        if not self.is_openai:
            finder.check_columns(self.input_stats.columns)
        elif config.task == "score":
            raise JaxgenError(f"`task` cannot be 'score' for the OpenAI batch file {config.input}.")
        elif config.output.lower().endswith((".parquet", "/")):
            raise JaxgenError(f"`output` must be JSON Lines for an OpenAI batch file, got {config.output}.")

        if config.task == "score" and not (
            config.continuations or config.continuation_column in self.input_stats.columns
        ):
            raise JaxgenError(
                f"No row has `{config.continuation_column}` to score. "
                "Set `continuation_column` or `continuations`."
            )

        self.model = model or ModelPlan(config, hardware, commit=_get_pinned_commit(config, earlier))
        builder = self.model.builder.with_transforms(transforms)
        self.requests = RowRequests(job, finder, builder, is_openai=self.is_openai)
        self.requests.check_input(self.input_stats)

    @property
    def seed(self) -> int:
        """The configured seed, or else a new random one."""
        seed = self.requests.settings.config.seed
        return draw_seed() if seed is None else seed

    def _describe_model(self) -> Manifest:
        model, settings = self.model, self.requests.settings
        checksum = {"weights_checksum": model.weights_checksum} if isinstance(model, LanguageModel) else {}
        return {
            "model": model.identity | checksum,
            "generation": {
                name: {"value": value, "source": settings.sources.get(name, "default")}
                for name, value in settings.config
            },
        }


def _get_pinned_commit(config: JobConfig, earlier: Manifest | None) -> str | None:
    """A job that continues keeps its model's commit, even if `revision` has moved since."""
    requested = {"name": config.model, "revision": config.revision}
    starts_over = earlier and earlier["summary"] and config.overwrite and not config.retry
    if earlier and not starts_over and requested.items() <= earlier["model"].items():
        return earlier["model"].get("commit")
    return None


def _check_output_is_not_input(config: JobConfig, files: InputFiles) -> None:
    if config.output == STANDARD_STREAM:
        return
    for store in map(OutputStore, {config.output, config.own_output}):
        with wrap_io_errors(f"Cannot access {store.output}"):
            outputs = {identify_file(store.fs, path) for path in [store.path, *store.list_output_files()]}
            is_input = not outputs.isdisjoint(_identify_inputs(config, files, store))
        if is_input:
            raise JaxgenError(
                f"`output` {store.output} is the same file as `input` {', '.join(config.input_locations)}."
            )


def _identify_inputs(config: JobConfig, files: InputFiles, store: OutputStore) -> list[object]:
    if config.input == STANDARD_STREAM:
        try:
            status = os.fstat(sys.stdin.fileno())
        except OSError:  # Standard input has been replaced by an object in memory.
            return []
        return [(status.st_dev, status.st_ino)]
    # Without a manifest, no job wrote the file that has the output's name.
    skipped = files.skipped_files if files.skipped_files and not store.has_manifest() else []
    return [identify_file(*file) for file in files.files + skipped]
