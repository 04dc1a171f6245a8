"""Builds validated requests from prompts and options, without the weights."""

import copy
import dataclasses
import logging
import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from jaxgen.cache.spec import ModelSpec
from jaxgen.engine.auxiliary_prompts import add_prompts, get_model_builder
from jaxgen.engine.beams import get_max_search_length
from jaxgen.engine.longrope import RopeSwitch
from jaxgen.engine.scorer import ScoreRequest
from jaxgen.errors import JaxgenError
from jaxgen.planning.memory import MemoryPlan
from jaxgen.settings.defaults import CheckpointDefaults, Layer
from jaxgen.settings.options import GenerationConfig
from jaxgen.settings.precedence import Settings, check_token_ids, resolve_settings
from jaxgen.text.continuations import append_continuation, tokenize_choices
from jaxgen.text.patterns.constraints import check_constraint, get_automaton
from jaxgen.text.prompts import Prompt, PromptEncoder, PromptInput
from jaxgen.transforms.base import ModelTransform, Request, Transform
from jaxgen.transforms.rules import Rules, create_model_transforms

DEFAULT_NEW_TOKENS = 256


def draw_seed() -> int:
    return secrets.randbits(32)


def count_prompt_tokens(requests: Iterable[Request]) -> int:
    """Counts each prompt once, however many samples it has."""
    return sum((prompt.source or prompt).length for prompt in {request.prompt for request in requests})


class RequestBuilder:
    def __init__(
        self, encoder: PromptEncoder, defaults: CheckpointDefaults, spec: ModelSpec, plan: MemoryPlan
    ) -> None:
        self.encoder, self.tokenizer, self.vocabulary = encoder, encoder.tokenizer, encoder.vocabulary
        self._defaults, self.spec, self.plan = defaults, spec, plan
        self._reported: set[str] = set()
        self._model_transforms: Mapping[int, ModelTransform] = {}

    def with_transforms(self, transforms: Sequence[Transform]) -> Self:
        """Returns a builder whose requests have the auxiliary prompts of the user's `transforms`."""
        builder = copy.copy(self)
        builder._model_transforms = Rules.from_user_transforms(transforms).model_transforms
        for transform in builder._model_transforms.values():
            if not self.vocabulary.is_compatible_with(get_model_builder(transform, self).vocabulary):
                raise JaxgenError(f"The `model` of {type(transform).__name__} has another vocabulary.")
        return builder

    def resolve_settings(self, layers: Sequence[Layer], *, inherit: bool) -> Settings:
        """Resolves the user's `layers`, and logs once what the checkpoint adds to them."""
        settings = resolve_settings(layers, self._defaults, inherit=inherit)
        check_token_ids(settings, self.spec.vocab_size)
        self.encoder.check_options(settings.config)
        check_constraint(settings.config, self.vocabulary)
        if unreported := [
            f"{name}={value!r}" for name, value in settings.inherited.items() if name not in self._reported
        ]:
            self._reported.update(settings.inherited)
            logging.getLogger("jaxgen").warning(
                "From the checkpoint's %s: %s", self._defaults.options.source, ", ".join(unreported)
            )
        for stop in settings.config.stop_strings:
            if missing := self.vocabulary.find_unencodable_characters(stop):
                name = "newline" if missing[0] == "\n" else repr(missing[0])
                warnings.warn(
                    f"`stop_strings` entry {stop!r} can never match: this vocabulary has no {name}.",
                    stacklevel=4,
                )
        return settings

    def build_requests(
        self,
        prompt_input: PromptInput,
        config: GenerationConfig,
        *,
        index: int,
        seed: int,
        own_seed: int | None = None,
    ) -> list[Request]:
        """Returns a request for each sample, or one for all beams. `own_seed` replaces `seed` and `index`."""
        prompt = self.encoder.encode(prompt_input, config)
        _check_response_options(prompt, config)
        request = Request(
            prompt=prompt,
            config=config,
            vocabulary=self.vocabulary,
            max_new_tokens=self._get_max_new_tokens(prompt, config),
            min_new_tokens=config.min_new_tokens or max((config.min_length or 0) - prompt.length, 0),
            max_length=self.get_max_length(prompt, config.num_beams),
            index=index,
            sample=0,
            automaton=get_automaton(config, prompt, self.vocabulary, self.tokenizer),
            choices=tokenize_choices(self.encoder, prompt_input, prompt, config)
            if config.choice_logprobs
            else None,
            stream=(seed, index) if own_seed is None else (own_seed, 0),
        )
        for tokens, _ in request.choices.after_prompt if request.choices else ():
            _check_scored_length(tokens, self.plan.context_length)
        request = self.add_auxiliary_prompts(request, create_model_transforms(request))
        if config.num_return_sequences == 1 or config.num_beams > 1:
            return [request]
        samples = range(1, config.num_return_sequences)
        return [request, *(dataclasses.replace(request, sample=sample) for sample in samples)]

    def build_score_request(
        self, prompt_input: PromptInput, continuation: object, config: GenerationConfig, *, index: int
    ) -> ScoreRequest:
        config = config.model_copy(
            update={"token_healing": False, "truncate": None, "num_beams": 1, "max_length": None}
        )
        request = self.build_requests(prompt_input, config, index=index, seed=0)[0]
        tokens, first = append_continuation(self.encoder, prompt_input, request.prompt, continuation, config)
        _check_scored_length(tokens, request.max_length)
        return ScoreRequest(request, tokens, first)

    def add_auxiliary_prompts(self, request: Request, built_in: Mapping[int, ModelTransform]) -> Request:
        transforms = {**built_in, **self._model_transforms}
        return add_prompts(request, transforms, self) if transforms else request

    def _get_max_new_tokens(self, prompt: Prompt, config: GenerationConfig) -> int:
        if config.max_length is None:
            return config.max_new_tokens or (
                self.plan.context_length if prompt.is_chat else DEFAULT_NEW_TOKENS
            )
        if config.max_length <= prompt.length:
            raise JaxgenError(
                f"`max_length` is {config.max_length}, but the prompt alone has {prompt.length} tokens. "
                "Set `max_new_tokens` instead."
            )
        return config.max_length - prompt.length

    def get_max_length(self, prompt: Prompt, beams: int, sequence_count: int = 1) -> int:
        """`sequence_count` sequences of the row share this model's KV cache."""
        plan = self.plan.divide(sequence_count) if sequence_count > 1 else self.plan
        if beams == 1:
            return plan.context_length
        return get_max_search_length(prompt, beams, plan, RopeSwitch(self.spec.short_context))


def _check_response_options(prompt: Prompt, config: GenerationConfig) -> None:
    if prompt.response_parser:
        prompt.response_parser.check_options(config)
    elif config.thinking_token_budget is not None:
        raise JaxgenError("`thinking_token_budget` needs a chat, but this prompt is plain.")
    elif config.structure == "tool_choice":
        raise JaxgenError("`tool_choice` needs a chat, but this prompt is plain.")


def _check_scored_length(tokens: Sequence[int], max_length: int) -> None:
    if len(tokens) > max_length:
        raise JaxgenError(
            f"With its continuation the prompt has {len(tokens):,} tokens, and the context is {max_length:,}."
        )
