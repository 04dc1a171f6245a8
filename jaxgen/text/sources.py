"""Prompts for encoder-decoders: the input goes to the encoder, and the decoder gets its start tokens."""

import dataclasses
from dataclasses import dataclass

from jaxgen.errors import JaxgenError
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.prompts import Prompt, PromptEncoder, PromptInput


@dataclass(frozen=True)
class SourceEncoder(PromptEncoder):
    """Encodes prompts for an encoder-decoder. `context_length` is the encoder's."""

    def check_options(self, config: GenerationConfig) -> None:
        super().check_options(config)
        get_decoder_start_token(config)

    def encode(self, prompt: PromptInput, config: GenerationConfig, suffix: str = "") -> Prompt:
        source = dataclasses.replace(super().encode(prompt, config), response_parser=None)
        return Prompt(
            [get_decoder_start_token(config)],
            drops_leading_space=True,
            truncated=source.truncated,
            source=source,
        )

    def _get_token_budget(self, config: GenerationConfig) -> int:
        return self.context_length

    def _get_healed_bytes(self, ids: list[int], config: GenerationConfig) -> bytes:
        return b""


def get_decoder_start_token(config: GenerationConfig) -> int:
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if start is None:
        raise JaxgenError("The checkpoint has no decoder start token. Set `decoder_start_token_id`.")
    return start
