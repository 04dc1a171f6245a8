"""Gives a request the prompts of its `ModelTransform`s, and the length limit that they imply."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxgen.errors import JaxgenError
from jaxgen.text.chat import CHAT_OPTIONS
from jaxgen.text.prompts import EMBEDDED, Prompt, PromptEncoder, PromptInput
from jaxgen.transforms.base import ModelTransform, Request

if TYPE_CHECKING:
    from jaxgen.engine.requests import RequestBuilder


def get_model_builder(transform: ModelTransform, own: "RequestBuilder") -> "RequestBuilder":
    """Returns the builder of the transform's model. `own` is that of the rows' model."""
    builder = own if transform.model is None else getattr(transform.model, "builder", None)
    if not isinstance(builder, type(own)):
        raise JaxgenError(
            f"The `model` of {type(transform).__name__} must come from `jaxgen.load` or "
            f"`jaxgen.from_model`, got a {type(transform.model).__name__}."
        )
    if own.spec.source_length or builder.spec.source_length:
        raise JaxgenError(f"{type(transform).__name__} needs decoder-only models, and one has an encoder.")
    return builder


def add_prompts(request: Request, transforms: Mapping[int, ModelTransform], own: "RequestBuilder") -> Request:
    """The row then ends where the first of its sequences fills a context, or its share of a KV cache."""
    builders = {key: get_model_builder(transform, own) for key, transform in transforms.items()}
    encoders = [own.encoder, *(builder.encoder for builder in builders.values())]

    def get_max_length(builder: "RequestBuilder", prompt: Prompt) -> int:
        sequence_count = sum(encoder is builder.encoder for encoder in encoders)
        length = builder.get_max_length(prompt, request.config.num_beams, sequence_count)
        length = min(length, own.plan.context_length)  # All block tables have the row's buffer length.
        if length <= prompt.length:
            raise JaxgenError(
                f"The prompt has {prompt.length:,} tokens, and each of the row's {len(encoders)} sequences "
                f"has room for {length:,}. Shorten it, or raise `cache_tokens`."
            )
        return length + len(request.prompt.token_ids) - len(prompt.token_ids)

    max_length, prompts = get_max_length(own, request.prompt), {}
    for key, builder in builders.items():
        try:
            prompts[key] = _encode_prompt(transforms[key].get_prompt(request), request, builder.encoder)
            max_length = min(max_length, get_max_length(builder, prompts[key]))
        except JaxgenError as error:
            raise JaxgenError(f"The prompt of {type(transforms[key]).__name__}: {error}") from None
    return dataclasses.replace(request, auxiliary_prompts=prompts, max_length=max_length)


def _encode_prompt(prompt_input: PromptInput, request: Request, encoder: PromptEncoder) -> Prompt:
    config, healed_bytes = request.config, request.prompt.healed_bytes
    items = prompt_input if isinstance(prompt_input, list | tuple) else ()
    if not (items and isinstance(items[0], Mapping)):
        config = config.model_copy(update=dict.fromkeys(CHAT_OPTIONS))
    has_embeddings = request.prompt.embeddings is not None and EMBEDDED in items
    if has_embeddings or (prompt := encoder.encode(prompt_input, config)).embeddings is not None:
        raise JaxgenError("It must be text, token ids or chat messages, but it has embeddings.")
    if prompt.healed_bytes not in (b"", healed_bytes):  # The row would not generate those bytes again.
        prompt = encoder.encode(prompt_input, config.model_copy(update={"token_healing": False}))
    return Prompt(prompt.token_ids, healed_bytes)
