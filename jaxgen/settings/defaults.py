"""A checkpoint's generation defaults, each with the file that sets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from jaxgen.settings.foreign import UNSUPPORTED, is_unsupported_but_off
from jaxgen.settings.options import GenerationConfig

SPECIAL_TOKEN_OPTIONS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
_WHISPER_OPTIONS = ("language", "task", "suppress_tokens", "begin_suppress_tokens")


class Layer(NamedTuple):
    """Option values from one source, such as a row, the command line or a checkpoint's file."""

    source: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class CheckpointDefaults:
    special_tokens: tuple[Layer, ...] = ()  # Highest first. These apply to every config.
    options: Layer = field(default_factory=lambda: Layer("checkpoint", {}))

    @classmethod
    def from_files(
        cls, generation_config: Mapping[str, Any] | None, config: Mapping[str, Any], tokenizer: object
    ) -> Self:
        files = [Layer("config.json", config)]
        if generation_config is not None:
            files.insert(0, Layer("generation_config.json", generation_config))
        from_tokenizer = {name: getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id")}
        from_tokenizer["pad_token_id"] = getattr(tokenizer, "pad_token_id", None)
        special_tokens = tuple(
            Layer(source, {name: values[name] for name in SPECIAL_TOKEN_OPTIONS if _is_set(values.get(name))})
            for source, values in (*files, Layer("tokenizer", from_tokenizer))
        )
        source, values = files[0]
        options = {name: value for name, value in values.items() if _is_option(name, value)}
        if config.get("model_type") == "whisper":
            whisper_options = {name: options.pop(name) for name in _WHISPER_OPTIONS if name in options}
            special_tokens += (Layer(source, _parse_forced_decoder_ids(values, tokenizer) | whisper_options),)
        return cls(special_tokens, Layer(source, options))


def _parse_forced_decoder_ids(values: Mapping[str, Any], tokenizer: Any) -> dict[str, str]:
    """Older checkpoints give their language and task as forced token ids."""
    ids = [token for _, token in values.get("forced_decoder_ids") or () if token is not None]
    names = [
        token.strip("<|>") for token in tokenizer.convert_ids_to_tokens(ids) if token != "<|notimestamps|>"
    ]
    return {"task" if name in ("transcribe", "translate") else "language": name for name in names}


def _is_set(token_id: object) -> bool:
    # Older checkpoints write -1 for "none".
    return token_id is not None and token_id != -1


def _is_option(name: str, value: object) -> bool:
    """False for metadata, and for a value that has no effect."""
    if name in SPECIAL_TOKEN_OPTIONS or value is None:
        return False
    if name == "token_healing":  # transformers' flag is another algorithm, and is saved as false.
        return value is True
    if name in UNSUPPORTED:
        return not is_unsupported_but_off(name, value)
    return name in GenerationConfig.model_fields and value not in (
        [],
        GenerationConfig.model_fields[name].default,
    )
