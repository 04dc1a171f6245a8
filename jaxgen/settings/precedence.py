"""Merges the user's options with a checkpoint's by precedence, and records each value's source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.settings.defaults import SPECIAL_TOKEN_OPTIONS, CheckpointDefaults, Layer
from jaxgen.settings.foreign import SAMPLING_ONLY, UNSUPPORTED
from jaxgen.settings.options import STRUCTURES, GenerationConfig, requires_tool_call

# Two ways to give one setting: the highest layer that gives either wins.
_ALIASES = (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"))


@dataclass(frozen=True)
class Settings:
    """Resolved options."""

    config: GenerationConfig
    sources: Mapping[str, str]  # Options left at our default are absent.
    inherited: Mapping[str, Any]  # What the checkpoint added, special tokens aside.


def resolve_settings(user: Sequence[Layer], checkpoint: CheckpointDefaults, *, inherit: bool) -> Settings:
    """Merges `user`, highest layer first, with the checkpoint's special tokens and, if `inherit`, options."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}

    def apply_defaults(source: str, layer: Mapping[str, Any]) -> None:
        overridden = {
            name
            for aliases in (*_ALIASES, STRUCTURES)
            if not values.keys().isdisjoint(aliases)
            for name in aliases
        }
        for name, value in layer.items():
            if name not in values and name not in overridden:
                values[name], sources[name] = value, source

    for source, layer in user:
        apply_defaults(source, _validate_layer(layer))
    _check_minimum(values)
    for name, (value, cause) in _find_implied_options(values).items():
        apply_defaults(f"implied by {cause}", {name: value})
    for source, layer in checkpoint.special_tokens:
        apply_defaults(source, layer)
    inherited: dict[str, Any] = {}
    if inherit:
        source, layer = checkpoint.options
        layer = {name: value for name, value in layer.items() if name not in _find_overridden_aliases(layer)}
        inherited = {name: value for name, value in layer.items() if name not in values}
        apply_defaults(source, layer)
        inherited = {name: value for name, value in inherited.items() if name in values}

    if values.get("temperature") == 0:
        values["do_sample"], sources["do_sample"] = False, "implied by temperature"
    for name in () if values.get("do_sample") else inherited.keys() & SAMPLING_ONLY:
        del values[name], inherited[name], sources[name]
    for name in inherited.keys() & UNSUPPORTED.keys():
        raise JaxgenError(
            f"The checkpoint's {sources[name]} sets `{name}`, which is not supported. Set it to null, or "
            "make your options stand alone with a GenerationConfig or `checkpoint_defaults: false`."
        )

    config = GenerationConfig(**values)
    _check_mode(config, sources)
    return Settings(config, sources, inherited)


def check_token_ids(settings: Settings, vocab_size: int) -> None:
    config = settings.config
    lists = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
    values = {name: getattr(config, name) for name in (*SPECIAL_TOKEN_OPTIONS, *lists)}
    values["sequence_bias"] = tuple(ids for ids, _ in config.sequence_bias)
    if settings.sources.get("pad_token_id") == "tokenizer":  # Often added after training, and never used.
        del values["pad_token_id"]
    for name, value in values.items():
        if (max_id := _get_max_id(value)) >= vocab_size:
            raise JaxgenError(
                f"`{name}` {'is' if name in SPECIAL_TOKEN_OPTIONS else 'contains'} {max_id} (from "
                f"{settings.sources[name]}), but the model's ids end at {vocab_size - 1}."
            )


def _get_max_id(ids: int | tuple | None) -> int:
    return max(map(_get_max_id, ids), default=0) if isinstance(ids, tuple) else ids or 0


def _check_mode(config: GenerationConfig, sources: Mapping[str, str]) -> None:
    if config.num_beams == 1:
        if config.num_return_sequences > 1 and not config.do_sample:
            raise JaxgenError(
                f"`num_return_sequences` is {config.num_return_sequences}, which needs sampling or beams: "
                "greedy completions are identical."
            )
        return
    beams = f"`num_beams` is {config.num_beams} (from {sources['num_beams']})"
    for name in ("do_sample", "sampler_logprobs"):
        if getattr(config, name):
            raise JaxgenError(
                f"{beams} and `{name}` is on ({sources[name]}), but sampling within beam search is not "
                "supported. Turn one of them off."
            )
    if config.num_return_sequences > config.num_beams:
        raise JaxgenError(
            f"{beams}, which is fewer than `num_return_sequences` ({config.num_return_sequences})."
        )


def _validate_layer(layer: Mapping[str, Any]) -> dict[str, Any]:
    parsed = GenerationConfig.parse(layer).get_explicit_values()
    # A null means our default, so it must not read as a request for sampling.
    values = {name: None if value is None else parsed.get(name, value) for name, value in layer.items()}
    if len(structures := [name for name in STRUCTURES if values.get(name) is not None]) > 1:
        raise JaxgenError(f"Set `{structures[0]}` or `{structures[1]}`, not both.")
    for name in _find_overridden_aliases(values):
        raise JaxgenError(f"Set `{name}` or `{name[:3]}_new_tokens`, not both: they are one setting.")
    return {
        name: value
        for name, value in values.items()
        if value is not None or name not in SPECIAL_TOKEN_OPTIONS
    }


def _find_overridden_aliases(layer: Mapping[str, Any]) -> list[str]:
    return [second for first, second in _ALIASES if None not in (layer.get(first), layer.get(second))]


def _check_minimum(user: Mapping[str, Any]) -> None:
    for maximum, minimum in zip(*_ALIASES, strict=True):
        if user.get(maximum) and (user.get(minimum) or 0) > user[maximum]:
            raise JaxgenError(f"`{minimum}` ({user[minimum]}) is above `{maximum}` ({user[maximum]}).")


def _find_implied_options(user: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Returns each implied option's value, and the name of the option that implies it."""
    implied: dict[str, tuple[Any, str]] = {}
    implies_sampling = {
        "temperature": bool(user.get("temperature")),
        "top_k": bool(user.get("top_k")),
        "top_p": user.get("top_p") not in (None, 1),
        "typical_p": user.get("typical_p") not in (None, 1),
        **{name: bool(user.get(name)) for name in ("min_p", "epsilon_cutoff", "eta_cutoff")},
    }
    if "do_sample" not in user and (cause := next((k for k, on in implies_sampling.items() if on), None)):
        implied |= {"do_sample": (True, cause), "num_beams": (1, cause)}
    elif (user.get("num_beams") or 1) > 1:
        implied["do_sample"] = (False, "num_beams")
    cause = next((name for name in STRUCTURES if user.get(name) is not None), None)
    if cause := "tool_choice" if requires_tool_call(user.get("tool_choice")) else cause:
        # A checkpoint's minimum or n-gram ban could leave a pattern no token.
        implied |= {"min_new_tokens": (0, cause), "no_repeat_ngram_size": (0, cause)}
    if user.get("tools") and user.get("tool_choice") != "none":
        implied["skip_special_tokens"] = (False, "tools")
    return implied
