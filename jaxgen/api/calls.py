"""Builds requests from the arguments of a Python call. An invalid prompt raises before any computation."""

import contextlib
import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxgen.engine.requests import RequestBuilder
from jaxgen.engine.scorer import ScoreRequest, check_score_options
from jaxgen.errors import JaxgenError
from jaxgen.settings.defaults import Layer
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.prompts import PromptInput
from jaxgen.transforms.base import Request

type Prompts = str | Iterable[PromptInput]
type Configs = GenerationConfig | Sequence[GenerationConfig] | None


def build_generation_requests(
    builder: RequestBuilder,
    prompts: Prompts,
    config: Configs,
    options: Mapping[str, Any],
    *,
    seed: int,
    inherit: bool,
) -> list[Request]:
    """`seed` is for rows whose options give none."""
    prompt_list, resolved = _list_prompts(prompts), {}

    def resolve_config(prompt_config: object) -> GenerationConfig:
        if prompt_config is not None and not isinstance(prompt_config, GenerationConfig):
            raise JaxgenError(
                f"`config` must be a jaxgen.GenerationConfig, got a {type(prompt_config).__name__}."
            )
        if id(prompt_config) not in resolved:
            layers = [
                Layer("keywords", options),
                Layer("GenerationConfig", prompt_config.get_explicit_values() if prompt_config else {}),
            ]
            resolved[id(prompt_config)] = builder.resolve_settings(
                layers, inherit=inherit and prompt_config is None
            ).config
        return resolved[id(prompt_config)]

    per_prompt = isinstance(config, list | tuple)
    configs = (
        list(map(resolve_config, config))
        if isinstance(config, list | tuple)
        else [resolve_config(config)] * len(prompt_list)
    )
    if len(configs) != len(prompt_list):
        raise JaxgenError(f"There are {len(prompt_list)} prompts, but {len(configs)} configs.")
    requests = []
    for index, (prompt, prompt_config) in enumerate(zip(prompt_list, configs, strict=True)):
        own_seed = prompt_config.seed if per_prompt and "seed" not in options else None
        with _prefix_errors(index):
            requests += builder.build_requests(
                prompt,
                prompt_config,
                index=index,
                seed=seed if prompt_config.seed is None else prompt_config.seed,
                own_seed=own_seed,
            )
    return requests


def build_score_requests(
    builder: RequestBuilder, prompts: Prompts, continuations: str | Iterable, options: Mapping[str, Any]
) -> list[ScoreRequest]:
    config = builder.resolve_settings([Layer("keywords", options)], inherit=False).config
    check_score_options(options)
    _reject_table("continuations", continuations)
    continuation_list = [continuations] if isinstance(continuations, str) else list(continuations)
    prompt_list = [prompts] * len(continuation_list) if isinstance(prompts, str) else _list_prompts(prompts)
    if len(prompt_list) != len(continuation_list):
        raise JaxgenError(
            f"There are {len(prompt_list)} prompts, but {len(continuation_list)} continuations."
        )
    requests = []
    for index, (prompt, continuation) in enumerate(zip(prompt_list, continuation_list, strict=True)):
        with _prefix_errors(index):
            requests.append(builder.build_score_request(prompt, continuation, config, index=index))
    return requests


@contextlib.contextmanager
def _prefix_errors(index: int) -> Iterator[None]:
    try:
        yield
    except JaxgenError as error:
        raise JaxgenError(f"Prompt {index}: {error}") from None


def _list_prompts(prompts: Prompts) -> list[PromptInput]:
    if isinstance(prompts, str | os.PathLike):
        return [prompts]
    _reject_table("prompts", prompts)
    if isinstance(prompts, Iterable):
        prompt_list = list(prompts)
        first = prompt_list[0] if prompt_list else None
        if not (isinstance(first, numbers.Number) or (isinstance(first, Mapping) and "role" in first)):
            return prompt_list
    raise JaxgenError(
        f"`prompts` must be a list of prompts, got {reprlib.repr(prompts)}. "
        "Put a single list of token ids, messages or samples inside another list."
    )


def _reject_table(name: str, value: object) -> None:
    """Iterating a data frame or a mapping yields its columns or keys, not its rows."""
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        raise JaxgenError(f"`{name}` must be a list, got a {type(value).__name__}. Pass one column of it.")
