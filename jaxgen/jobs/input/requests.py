"""Builds engine requests from the rows of a job's input."""

import contextlib
import functools
import json
import logging
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxgen.engine.requests import RequestBuilder
from jaxgen.engine.scorer import ScoreRequest, check_score_options
from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import OPTION_COLUMNS, Job, JobConfig
from jaxgen.jobs.input.prompts import PromptFinder, decode_json_cell, extract_continuations
from jaxgen.jobs.input.row import is_null
from jaxgen.jobs.input.sandbox import TemplateLimitError
from jaxgen.jobs.input.stats import InputStats
from jaxgen.jobs.openai.requests import BatchRequestBuilder
from jaxgen.settings.defaults import Layer
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.chat import CHAT_OPTIONS, as_chat
from jaxgen.text.chat_template import check_chat_options
from jaxgen.text.prompts import PromptInput
from jaxgen.transforms.base import Request

_TRUNCATE_ADVICE = re.compile(r", or set `truncate`[^.]*")
_DATA_COLUMN_HINT = "If the column is data, leave it out of `option_columns`, as in `option_columns=[]`."


class RowRequests:
    """Turns rows into requests. A row's options take precedence over the job's."""

    def __init__(
        self, job: Job[JobConfig], finder: PromptFinder, builder: RequestBuilder, *, is_openai: bool
    ) -> None:
        config = job.config
        self._job, self._finder, self._builder, self._is_openai = job, finder, builder, is_openai
        self._inherits = config.checkpoint_defaults and config.task == "generate"
        self.settings = builder.resolve_settings(job.generation, inherit=self._inherits)
        data_columns = set(finder.columns)
        if config.task == "score":
            check_score_options(name for layer in job.generation for name in layer.values)
            data_columns.add(config.continuation_column)
        default_columns = tuple(name for name in OPTION_COLUMNS if name not in data_columns)
        self._option_columns = default_columns if config.option_columns is None else config.option_columns
        self._chat_columns = [name for name in CHAT_OPTIONS if name in self._option_columns]
        self._resolve_cached = functools.lru_cache(1024)(self._resolve_json)

    def check_input(self, stats: InputStats) -> None:
        """Rejects a job that is ambiguous for this input, before any weights are loaded."""
        self._check_chat(stats.has_plain_prompts)
        if self._is_openai:
            return
        if self._job.config.option_columns is None:
            self._check_option_columns(stats)
        assert stats.first_valid_row
        try:
            self._finder.extract_prompt(stats.first_valid_row.fields)
        except TemplateLimitError as error:  # Every row would take as long to fail.
            raise JaxgenError(f"{stats.first_valid_row.location}: {error}") from None
        except JaxgenError:
            pass  # The row gets an error record.

    def _check_chat(self, has_plain_prompts: bool) -> None:
        chat, config, tokenizer = self._job.config.chat, self.settings.config, self._builder.tokenizer
        chat_option = next((name for name in CHAT_OPTIONS if getattr(config, name)), None)
        if chat or chat_option:
            check_chat_options(tokenizer, config)
        if has_plain_prompts and chat is None and tokenizer.chat_template:
            raise JaxgenError(
                "This checkpoint has a chat template, and the input has plain prompts. Set `chat: true` "
                "to send each as a user message, or `chat: false` to continue the text as it is."
            )
        if has_plain_prompts and chat_option and not chat:
            raise JaxgenError(f"`{chat_option}` needs `chat: true`, because the input has plain prompts.")

    def _check_option_columns(self, stats: InputStats) -> None:
        """A column in every row, as a table's are, can be data that has an option's name by chance."""
        for name in filter(stats.common_columns.__contains__, self._chat_columns):
            others = [other for other in self._option_columns if other != name and other in stats.columns]
            as_data = f"`option_columns=[{', '.join(others)}]`"
            if getattr(self.settings.config, name):
                raise JaxgenError(
                    f"The job sets `generation.{name}`, and every row has a column `{name}` that would "
                    f"override it. Set {as_data} if the column is data, or "
                    f"`option_columns=[{', '.join([*others, name])}]` if it is each row's option."
                )
            if self._job.config.chat or not stats.has_plain_prompts:
                logging.getLogger("jaxgen").warning(
                    "Using the column `%s` as each row's option. If it is data, set %s.", name, as_data
                )

    def prefetch_prompts(self, rows: Iterable[Mapping[str, Any]]) -> None:
        if not self._job.config.chat:
            self._builder.encoder.prefetch_prompts(self._finder.list_prompt_cells(rows))

    def build_requests(self, fields: Mapping[str, Any], index: int, seed: int) -> list[Request]:
        if self._is_openai:
            batch_builder = BatchRequestBuilder(self._builder, self.settings, self._resolve_config)
            return batch_builder.build_requests(fields, index, seed)
        prompt, row_options = self._read_row(fields)
        config = self._resolve_config(row_options)
        own_seed = config.seed if "seed" in row_options else None
        return self._builder.build_requests(prompt, config, index=index, seed=seed, own_seed=own_seed)

    def build_score_requests(self, fields: Mapping[str, Any], index: int) -> list[ScoreRequest]:
        prompt, row_options = self._read_row(fields)
        config = self._resolve_config(row_options)
        check_score_options(row_options)
        try:
            return [
                self._builder.build_score_request(prompt, item, config, index=index)
                for item in self.get_continuations(fields)
            ]
        except JaxgenError as error:  # A score has no `truncate`.
            raise JaxgenError(_TRUNCATE_ADVICE.sub("", str(error))) from None

    def get_continuations(self, fields: Mapping[str, Any]) -> Sequence[Any]:
        config = self._job.config
        return config.continuations or extract_continuations(fields, config.continuation_column)

    def count_samples(self, fields: Mapping[str, Any] | None) -> int:
        """Returns the number of records for a row, also for one that failed. It never raises."""
        is_score = self._job.config.task == "score"
        with contextlib.suppress(JaxgenError):
            if is_score:
                return len(self.get_continuations(fields or {}))
            if count := self._read_generation_column(fields or {}).get("num_return_sequences"):
                return GenerationConfig(num_return_sequences=count).num_return_sequences
        return 1 if is_score else self.settings.config.num_return_sequences

    def _read_row(self, fields: Mapping[str, Any]) -> tuple[PromptInput, dict[str, Any]]:
        prompt = self._finder.extract_prompt(fields)
        if self._job.config.chat:
            prompt = as_chat(prompt)
        row_options = self._read_generation_column(fields)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            for name in self._chat_columns:
                if name not in row_options and (value := _read_option_column(fields, name)):
                    row_options[name] = value
        return prompt, row_options

    def _read_generation_column(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        if "generation" not in fields or "generation" not in self._option_columns:
            return {}
        options = _read_option_column(fields, "generation") or {}
        if not isinstance(options, Mapping):
            raise JaxgenError(
                f"`generation` must be a JSON object, got {type(options).__name__}: {reprlib.repr(options)}. "
                f"{_DATA_COLUMN_HINT}"
            )
        # Parquet and data frames write a null for each option that only other rows have.
        return {name: value for name, value in options.items() if value is not None}

    def _resolve_config(self, row_options: dict[str, Any]) -> GenerationConfig:
        return (
            self._resolve_cached(json.dumps(row_options, default=str))
            if row_options
            else self.settings.config
        )

    def _resolve_json(self, row_options: str) -> GenerationConfig:
        layers = [Layer("row", json.loads(row_options)), *self._job.generation]
        return self._builder.resolve_settings(layers, inherit=self._inherits).config


def _read_option_column(fields: Mapping[str, Any], name: str) -> Any:
    value = fields.get(name)
    if not value or is_null(value):
        return None
    try:
        return value if name == "system" else decode_json_cell(name, value)
    except JaxgenError as error:
        raise JaxgenError(f"{error} {_DATA_COLUMN_HINT}") from None
