"""Every generation option, declared once."""

import json
import reprlib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jaxgen.errors import JaxgenError
from jaxgen.settings.foreign import explain_foreign, is_unsupported_but_off
from jaxgen.settings.schema import Options, option

MAX_STOPS = 64
MAX_STOP_BYTES = 256
STRUCTURES = ("choices", "regex", "json_schema")
MAX_BEAMS = 64
MAX_SAMPLES = 2**16  # For one prompt. Its completions are held in memory together.
MAX_SEQUENCES = 4096  # In a list of biased or banned token sequences, or of EOS ids.
MAX_SEQUENCE_TOKENS = 64
MAX_TOP_LOGPROBS = 64
MAX_COUNT = 2**30  # Counts, and sums of two, are int32 on the device.


def unwrap_scalar(value: Any) -> Any:
    """Converts a NumPy or JAX scalar to a Python one."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _reject_bool(value: Any) -> Any:
    if isinstance(value := unwrap_scalar(value), bool):
        raise ValueError("expected a number")
    return value


def _to_sequence(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return (value,) if isinstance(value, str | int) else value


def _parse_schema(value: Any) -> Any:
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    return json.loads(value) if isinstance(value, str) else value


def _to_pairs(value: Any) -> Any:
    return tuple(value.items()) if isinstance(value, dict) else value


def _check_stops(stops: tuple[str, ...]) -> tuple[str, ...]:
    if "" in stops:
        raise JaxgenError("`stop_strings` contains an empty string, which would stop every row at once.")
    longest = max((len(stop.encode()) for stop in stops), default=0)
    if len(stops) > MAX_STOPS or longest > MAX_STOP_BYTES:
        raise JaxgenError(
            f"`stop_strings` takes at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each, "
            f"got {len(stops)} of up to {longest} bytes."
        )
    return stops


def _check_tool_choice(value: Any) -> Any:
    match value:
        case "auto" | "none" | "required":
            return value
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    raise JaxgenError(
        '`tool_choice` must be `auto`, `none`, `required`, {"type": "function", "function": {"name": ...}} '
        f"or an `allowed_tools` object, got {reprlib.repr(value)}."
    )


def requires_tool_call(tool_choice: Any) -> bool:
    match tool_choice:
        case "required" | {"function": _} | {"allowed_tools": {"mode": "required"}}:
            return True
    return False


Count = Annotated[int, Field(ge=0, lt=MAX_COUNT), BeforeValidator(_reject_bool)]
PositiveCount = Annotated[Count, Field(ge=1)]
SampleCount = Annotated[PositiveCount, Field(le=MAX_SAMPLES)]
TopLogprobCount = Annotated[Count, Field(le=MAX_TOP_LOGPROBS)]
Number = Annotated[float, BeforeValidator(_reject_bool)]
Probability = Annotated[Number, Field(ge=0, le=1)]
TokenIds = Annotated[tuple[Count, ...], BeforeValidator(_to_sequence)]
EosTokenIds = Annotated[TokenIds, Field(max_length=MAX_SEQUENCES)]
TokenSequence = Annotated[TokenIds, Field(min_length=1, max_length=MAX_SEQUENCE_TOKENS)]
Biases = Annotated[tuple[tuple[TokenSequence, Number], ...], BeforeValidator(_to_pairs)]
NegativePrompt = str | TokenIds | tuple[dict[str, Any], ...]
Stops = Annotated[tuple[str, ...], BeforeValidator(_to_sequence), AfterValidator(_check_stops)]


class GenerationConfig(Options):
    """How to generate. Names are those of transformers, and None means the default.

    A config passed to `generate` stands alone: it takes only special tokens from the checkpoint.

    >>> GenerationConfig(max_new_tokens=8, stop_strings="\\n").stop_strings
    ('\\n',)
    """

    max_new_tokens: PositiveCount | None = option(
        None, "Maximum new tokens. Without a limit: 256, or the rest of the context for a chat."
    )
    max_length: PositiveCount | None = option(None, "The same limit, counted with the prompt.")
    min_new_tokens: Count | None = option(None, "Suppress EOS and stop strings for this many new tokens.")
    min_length: Count | None = option(None, "The same minimum, counted with the prompt.")

    do_sample: bool = option(False, "Sample. Turned on by a temperature or a filter, unless you set it.")
    temperature: Number = option(1.0, "Divides the logits. 0 is always greedy.", ge=0)
    top_k: Count = option(0, "Keep the k likeliest tokens. 0 keeps all.")
    top_p: Probability = option(
        1.0, "Keep the fewest likeliest tokens that have this much total probability."
    )
    min_p: Probability = option(0.0, "Drop tokens below this fraction of the likeliest token's probability.")
    typical_p: Probability = option(
        1.0, "Keep this much probability, of the tokens whose surprisal is nearest to the entropy.", gt=0
    )
    epsilon_cutoff: Probability = option(0.0, "Drop tokens below this probability.", lt=1)
    eta_cutoff: Probability = option(
        0.0, "The same, or below its square root times `exp(-entropy)` if that is less.", lt=1
    )
    seed: int | None = option(
        None, "Makes samples repeatable. Without it, each call draws one.", ge=0, lt=2**64
    )
    num_return_sequences: SampleCount = option(1, "Completions for each prompt.")

    num_beams: PositiveCount = option(1, "Above 1, search with this many beams.", le=MAX_BEAMS)
    length_penalty: Number = option(1.0, "A beam's score is divided by its length to this power.")
    early_stopping: bool | Literal["never"] = option(
        False,
        "End a search at `num_beams` results; `false`: once no better is likely; `never`: or possible.",
    )

    guidance_scale: Number = option(1.0, "Classifier-free guidance: above 1, favours what the prompt adds.")
    negative_prompt: NegativePrompt | None = option(
        None,
        "What guidance steers away from: text, token ids or messages. By default the prompt's last token.",
    )

    repetition_penalty: Number = option(
        1.0, "Above 1, discourages tokens that the row already contains.", gt=0
    )
    prompt_ignore_length: Count | Literal["all"] = option(
        0, "Leave this many prompt tokens, or `all`, out of the repetition penalty."
    )
    presence_penalty: Number = option(0.0, "Subtracted once from the logit of each generated token.")
    frequency_penalty: Number = option(0.0, "Subtracted from a token's logit for each time it was generated.")

    encoder_repetition_penalty: Number = option(1.0, "Above 1, favours the tokens of the input.", gt=0)
    no_repeat_ngram_size: Count = option(0, "Ban repeated n-grams of this many tokens.")
    sequence_bias: Biases = option(
        (),
        "Pairs of token ids and a number to add to the logit that completes them.",
        max_length=MAX_SEQUENCES,
    )
    bad_words_ids: tuple[TokenSequence, ...] = option(
        (), "Token sequences never to complete.", max_length=MAX_SEQUENCES
    )
    suppress_tokens: TokenIds = option((), "Ids never to choose.")
    begin_suppress_tokens: TokenIds = option((), "Ids not to choose first.")

    stop_strings: Stops = option((), "End a row when its new text contains one of these.")
    include_stop_string: bool = option(False, "Keep the stop string in the text.")
    skip_special_tokens: bool = option(True, "Hide special tokens in the text. Off by default with `tools`.")
    token_healing: bool | Literal["auto"] = option(
        "auto", "Let the model write the prompt's last token again. `auto`: when it is all whitespace."
    )
    truncate: Literal["left", "right"] | None = option(
        None, "Truncate a prompt that does not fit from this side. A chat loses its oldest turns first."
    )

    choices: tuple[str, ...] | None = option(None, "The answer must be one of these.", min_length=1)
    regex: str | None = option(None, "The whole answer must match this.")
    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_parse_schema)] = option(
        None, "The answer must be JSON that fits this. In Python, a pydantic class does too."
    )
    choice_logprobs: bool = option(False, "Report the log-probability of each of `choices`.")

    logprobs: bool = option(
        False, "Report the model's log-probability of each new token, before any transform."
    )
    top_logprobs: TopLogprobCount = option(0, "Report the model's likeliest tokens at each new one.")
    prompt_logprobs: bool = option(False, "Report those of the prompt's tokens too.")
    sampler_logprobs: bool = option(False, "Report the log-probability with which each new token was drawn.")

    language: str | None = option(
        None, "Whisper: the language spoken, as a code or a name. By default detected."
    )
    task: Literal["transcribe", "translate"] | None = option(None, "Whisper: `translate` writes English.")

    system: str | None = option(None, "System message for chats that have none.")
    tools: tuple[dict[str, Any], ...] = option((), "Tool schemas for the chat template.")
    tool_choice: Annotated[str | dict[str, Any], BeforeValidator(_check_tool_choice)] = option(
        "auto", "OpenAI's values: `auto`, `none`, `required`, a named function, or `allowed_tools`."
    )
    parallel_tool_calls: bool = option(True, "Allow more than one tool call in an answer.")
    thinking_token_budget: Count | None = option(None, "Close a thought after this many tokens.")
    chat_template_kwargs: dict[str, Any] = option({}, "More variables for the chat template.")
    continue_final_message: bool = option(
        True, "Continue a final assistant message, instead of starting a new turn. Off in OpenAI batch files."
    )
    split_special_tokens: bool = option(
        True, "Encode a special token in a message or in a `template`'s value as plain text."
    )

    bos_token_id: Count | None = option(None, "Starts an empty prompt. By default the checkpoint's.")
    eos_token_id: EosTokenIds | None = option(
        None, "Ids that end a row; `[]` for none. By default the checkpoint's."
    )
    pad_token_id: Count | None = option(None, "Never needed, because no row is padded with a token.")
    decoder_start_token_id: Count | None = option(None, "Starts an encoder-decoder's answer.")
    forced_bos_token_id: Count | None = option(None, "Forced after a prompt of one token.")
    forced_eos_token_id: EosTokenIds | None = option(None, "Forced as the last token that the limit allows.")

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        super().__init__(
            **{
                name: fields[name].default if value is None and name in fields else unwrap_scalar(value)
                for name, value in values.items()
                if not is_unsupported_but_off(name, value)
            }
        )

    @property
    def structure(self) -> str | None:
        """The option that constrains the answer, if any."""
        if self.tool_choice != "auto" and requires_tool_call(self.tool_choice):
            return "tool_choice"
        for name in STRUCTURES:  # A job asks several times for each row, and a generator is slower.
            if getattr(self, name) is not None:
                return name
        return None

    @classmethod
    def explain_unknown(cls, name: str) -> str:
        return explain_foreign(name) or super().explain_unknown(name)
