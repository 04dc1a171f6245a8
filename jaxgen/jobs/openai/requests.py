"""Builds the engine's requests for a row of a batch file."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxgen.engine.requests import RequestBuilder
from jaxgen.errors import JaxgenError
from jaxgen.jobs.openai.body import Body, ChatBody, parse_body
from jaxgen.settings.options import GenerationConfig
from jaxgen.settings.precedence import Settings
from jaxgen.text.chat_template import find_template_variables
from jaxgen.transforms.base import Request


@dataclass(frozen=True)
class BatchRequestBuilder:
    builder: RequestBuilder
    job_settings: Settings
    resolve_config: Callable[[dict[str, Any]], GenerationConfig]  # Merges a row's options over the job's.

    def build_requests(self, row: Mapping[str, Any], index: int, seed: int) -> list[Request]:
        """Samples are numbered consecutively over the row's prompts, as OpenAI numbers `choices`."""
        body = parse_body(row)
        options = body.to_options() | self._get_token_options(body)
        if isinstance(body, ChatBody):
            options = self._get_chat_options(body) | options
        config = self._resolve_samples(body, options)
        own_seed = config.seed if "seed" in options else None
        return [
            dataclasses.replace(request, sample=prompt_index * config.num_return_sequences + request.sample)
            for prompt_index, prompt in enumerate(body.prompts)
            for request in self.builder.build_requests(
                prompt, config, index=index, seed=seed, own_seed=own_seed
            )
        ]

    def _get_token_options(self, body: Body) -> dict[str, Any]:
        """Returns the options that extend the job's lists of token ids."""
        options: dict[str, Any] = {}
        job = self.job_settings.config
        if body.stop_token_ids or body.ignore_eos:
            eos_ids = () if body.ignore_eos else job.eos_token_id or ()
            options["eos_token_id"] = [*eos_ids, *body.stop_token_ids]
        if body.bad_words:
            words = [prefix + word.lstrip() for word in body.bad_words for prefix in ("", " ")]
            sequences = [self.builder.encoder.tokenize(word) for word in words]
            options["bad_words_ids"] = [*job.bad_words_ids, *filter(None, sequences)]
        return options

    def _get_chat_options(self, body: ChatBody) -> dict[str, Any]:
        job, options = self.job_settings, {}
        if "continue_final_message" not in job.sources:
            options["continue_final_message"] = False
        hints: dict[str, Any] = {"verbosity": body.verbosity, "reasoning_effort": body.reasoning_effort}
        if body.reasoning_effort:
            hints["enable_thinking"] = body.reasoning_effort != "none"
        variables = {
            name: value
            for name, value in hints.items()
            if value is not None and name in find_template_variables(self.builder.tokenizer, job.config)
        }
        if body.documents:
            variables["documents"] = body.documents
        if body.chat_template_kwargs is not None:
            return options | {"chat_template_kwargs": variables | body.chat_template_kwargs}
        if variables:
            return options | {"chat_template_kwargs": job.config.chat_template_kwargs | variables}
        return options

    def _resolve_samples(self, body: Body, options: dict[str, Any]) -> GenerationConfig:
        """Returns the row's config, with `num_return_sequences` samples for each prompt."""
        if body.best_of and body.best_of < (body.n or 1):
            raise JaxgenError(f"`best_of` ({body.best_of}) must be at least `n` ({body.n}).")
        count = body.best_of or body.n
        if body.use_beam_search:
            options = options | {"num_beams": count or 1, "do_sample": False}
        if count is None:
            return self.resolve_config(options)
        config = self.resolve_config(options | {"num_return_sequences": 1})
        is_greedy_by_choice = (
            config.temperature == 0 or "do_sample" in options or "do_sample" in self.job_settings.sources
        )
        if config.num_beams == 1 and not config.do_sample and is_greedy_by_choice:
            return config.model_copy(update={"num_return_sequences": count})  # Identical choices.
        sampling = {"do_sample": True} if count > 1 and config.num_beams == 1 else {}
        return self.resolve_config(options | sampling | {"num_return_sequences": count})
