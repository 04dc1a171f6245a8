"""The `body` of a batch request: validation, and translation to generation options."""

import abc
import reprlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxgen.errors import JaxgenError
from jaxgen.settings.foreign import OPTION_ALIASES
from jaxgen.settings.options import (
    MAX_SAMPLES,
    MAX_SEQUENCES,
    Count,
    Number,
    SampleCount,
    TokenIds,
    TopLogprobCount,
)
from jaxgen.settings.schema import Options

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"

# Parameters of a server's routing, billing, caching or transport, which do not change a completion.
_IGNORED = frozenset(
    """cache_salt guided_decoding_backend kv_transfer_params metadata model prediction priority
    prompt_cache_key prompt_cache_options prompt_cache_retention request_id safety_identifier service_tier
    session_id spaces_between_special_tokens store stream stream_options user""".split()  # noqa: SIM905
)
_UNSUPPORTED = frozenset(
    """allowed_token_ids audio chat_template logits_processors logprob_token_ids moderation prompt_embeds
    suffix web_search_options""".split()  # noqa: SIM905
)
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_ANY_OBJECT = {"type": "object"}


class Body(Options, abc.ABC):
    """The parameters that are more than a generation option under another name. `options` has the rest."""

    options: dict[str, Any]
    n: SampleCount | None = None
    best_of: SampleCount | None = None
    use_beam_search: bool = False
    max_tokens: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop_token_ids: TokenIds = ()
    ignore_eos: bool = False
    logit_bias: dict[Count, Number] | None = Field(None, max_length=MAX_SEQUENCES)
    bad_words: tuple[Annotated[str, Field(min_length=1)], ...] = Field((), max_length=MAX_SEQUENCES // 2)
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    truncate_prompt_tokens: Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    prompt_logprobs: TopLogprobCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    @abc.abstractmethod
    def prompts(self) -> list[Any]: ...

    @property
    @abc.abstractmethod
    def top_logprob_count(self) -> int | None:
        """The number of alternatives to report for each token. None for the job's `top_logprobs`."""

    @property
    def returns_logprobs(self) -> bool | None:
        """None for the job's `logprobs`."""
        return None if self.top_logprob_count is None else True

    @property
    def selects_best(self) -> bool:
        return (self.best_of or 1) > (self.n or 1)

    def to_options(self) -> dict[str, Any]:
        """Returns the generation options that depend on neither the job nor the checkpoint."""
        options = self.options | self._get_structure_options()
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if options.get("stop_strings") == "":
            options["stop_strings"] = []
        if self.max_tokens is not None:
            options["max_new_tokens"] = self.max_tokens
        if self.max_tokens == 0:  # The engine generates at least one token, which the response omits.
            options |= {"max_new_tokens": 1, "min_new_tokens": 0, "token_healing": False}
        if self.seed is not None:
            options["seed"] = self.seed % 2**64
        if self.logit_bias is not None:
            options["sequence_bias"] = [[[token], bias] for token, bias in self.logit_bias.items()]
        if self.truncate_prompt_tokens:
            options["truncate"] = self.truncation_side
        if self.selects_best:
            options["logprobs"] = True
        elif self.returns_logprobs is not None:
            options["logprobs"] = self.returns_logprobs
        if self.prompt_logprobs is not None:
            options["prompt_logprobs"] = True
        if counts := [count for count in (self.top_logprob_count, self.prompt_logprobs) if count is not None]:
            options["top_logprobs"] = max(counts)
        return options

    def _get_structure_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name, value in (self.structured_outputs or {}).items():
            if name in _STRUCTURED_OUTPUTS and value is not None:
                options[_STRUCTURED_OUTPUTS[name]] = value
            elif name == "json_object" and value:
                options["json_schema"] = _ANY_OBJECT
            elif value:
                raise JaxgenError(f"`structured_outputs.{name}` is not supported, got {reprlib.repr(value)}.")
        match self.response_format:
            case None | {"type": "text"}:
                return options
            case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
                return options | {"json_schema": schema}
            case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"name": _}}:
                return options | {"json_schema": _ANY_OBJECT}
        raise JaxgenError(
            "`response_format` must have the type `text`, `json_object`, or `json_schema` with a "
            f"`json_schema` object, got {reprlib.repr(self.response_format)}."
        )


class CompletionsBody(Body):
    prompt: Any
    logprobs: TopLogprobCount | None = None
    add_special_tokens: Literal[True] = True

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if is_batch else [self.prompt]

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs

    def to_options(self) -> dict[str, Any]:
        if len(self.prompts) * (self.best_of or self.n or 1) > MAX_SAMPLES:
            raise JaxgenError(f"`n` times the {len(self.prompts):,} prompts is over {MAX_SAMPLES:,} samples.")
        if any(
            isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) for prompt in self.prompts
        ):
            raise JaxgenError(f"`prompt` must be text or token ids. For messages, set `url` to {CHAT_URL}.")
        echoes_logprobs = self.echo and self.logprobs is not None
        return super().to_options() | ({"prompt_logprobs": True} if echoes_logprobs else {})


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    add_special_tokens: Literal[False] = False
    modalities: tuple[Literal["text"], ...] = ()
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: Literal["auto", "none"] | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    verbosity: str | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def top_logprob_count(self) -> int | None:
        return self.top_logprobs

    @property
    def returns_logprobs(self) -> bool | None:
        return True if self.top_logprobs else self.logprobs

    def to_options(self) -> dict[str, Any]:
        role = self.messages[-1].get("role")
        if self.continue_final_message and role != "assistant":
            raise JaxgenError(f"`continue_final_message` needs a final `assistant` message, got {role!r}.")
        if not self.add_generation_prompt and not self.continue_final_message:
            raise JaxgenError("`add_generation_prompt: false` needs `continue_final_message: true`.")
        options = self._get_tool_options() | {"continue_final_message": self.continue_final_message}
        return super().to_options() | {name: value for name, value in options.items() if value is not None}

    def _get_tool_options(self) -> dict[str, Any]:
        """Also reads the deprecated `functions` and `function_call`."""
        tools, choice = self.tools, self.tool_choice or self.function_call
        if tools is None and self.functions is not None:
            tools = [{"type": "function", "function": function} for function in self.functions]
        if self.tool_choice is None and isinstance(choice, dict):
            choice = {"type": "function", "function": choice}
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


def is_batch_file(columns: Collection[str]) -> bool:
    return "custom_id" in columns and "body" in columns


def parse_body(row: Mapping[str, Any]) -> Body:
    url, body = row.get("url"), row.get("body")
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise JaxgenError(f"`url` must be {CHAT_URL} or {COMPLETIONS_URL}, got {reprlib.repr(url)}.")
    if not isinstance(body, Mapping):
        raise JaxgenError(f"`body` must be a JSON object, got {reprlib.repr(body)}.")
    parameters = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
    for name in sorted(_UNSUPPORTED.intersection(parameters)):
        if (value := parameters.pop(name)) not in ("", []):
            raise JaxgenError(f"`{name}` is not supported, got {reprlib.repr(value)}.")
    if "max_completion_tokens" in parameters:
        parameters["max_tokens"] = parameters.pop("max_completion_tokens")
    body_class = ChatBody if url == CHAT_URL else CompletionsBody
    names = [name for name in parameters if name in body_class.model_fields and name != "options"]
    fields = {name: parameters.pop(name) for name in names}
    options = {OPTION_ALIASES.get(name, name): value for name, value in parameters.items()}
    return body_class(options=options, **fields)
