"""Output records, one for each sample, and their JSON encoding."""

import base64
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgen.engine.completion import Completion
from jaxgen.engine.scorer import Score
from jaxgen.jobs.input.row import InputRow
from jaxgen.settings.options import GenerationConfig
from jaxgen.text.vocabulary import Vocabulary

type Record = dict[str, Any]

_OPTIONAL_FIELDS = (
    "score",
    "logprobs",
    "sampler_logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "prompt_top_logprobs",
    "choice_logprobs",
    "reports",
)
_CHAT_FIELDS = ("reasoning", "content", "tool_calls")
# Terminals interpret DEL and the C1 controls, and many readers split lines at U+2028 and U+2029.
_UNSAFE_CHARACTERS = re.compile("[\x7f-\x9f\u2028\u2029]")


class RowCounters(NamedTuple):
    """One row's contribution to the summary. Parts store it as a JSON array, so add fields at the end."""

    row_index: int
    prompt_tokens: int
    completion_tokens: int
    finish_reasons: Sequence[str]
    error: str | None
    repeats: int = 0  # Repeated 4-grams within each sample.
    incomplete: str | None = None  # The row's location, if the token limit cut a structured output.


class RowResult(NamedTuple):
    """A finished row. Its records are saved atomically."""

    counters: RowCounters
    records: list[bytes]  # Encoded as JSON.
    attempt: int = 0  # For a row that was read from a part: the last attempt that ran it.
    saved_time: float = 0  # Likewise: the Unix time at which it was saved, if that is known.


class SampleFields(NamedTuple):
    """What the record of any task says about one sample."""

    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    error: str | None
    token_ids: list[int] | None = None
    content: str | None = None  # Without the reasoning, for a chat.


def count_row(
    row: InputRow, samples: Sequence[Completion], prompt_tokens: int, *, is_incomplete: bool
) -> RowCounters:
    error = next((f"{row.location}: {sample.error}" for sample in samples if sample.error), None)
    reasons = [sample.finish_reason for sample in samples]
    token_count = repeats = 0
    for ids in (sample.token_ids for sample in samples):
        token_count += len(ids)
        repeats += count_repeats(ids)
    incomplete = row.location if is_incomplete else None
    return RowCounters(samples[0].index, prompt_tokens, token_count, reasons, error, repeats, incomplete)


def count_repeats(ids: Sequence[int]) -> int:
    return max(len(ids) - 3, 0) - len(set(zip(ids, ids[1:], ids[2:], ids[3:], strict=False)))


def is_incomplete(content: str, finish_reason: str, config: GenerationConfig) -> bool:
    """Returns whether the token limit cut a structured output, and not merely the EOS after it."""
    if finish_reason != "length" or config.structure is None:
        return False
    if config.structure == "tool_choice":
        return True
    if config.choices is not None:
        return content not in config.choices
    if config.json_schema is not None:
        try:
            return type(json.loads(content)) in (int, float)  # A number may have had more digits.
        except (ValueError, RecursionError):
            return True
    return True


def create_record(
    row: InputRow, sample: Completion, prompt_tokens: int, vocabulary: Vocabulary, *, token_ids: bool
) -> Record:
    return {
        "index": sample.index,
        "id": _get_row_id(row),
        "sample": sample.sample,
        "text": sample.text,
        **({name: getattr(sample, name) for name in _CHAT_FIELDS} if sample.is_chat else {}),
        "finish_reason": sample.finish_reason,
        "stop": sample.stop,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(sample.token_ids),
        **({"truncated": sample.truncated} if sample.truncated else {}),
        **({"prompt_token_ids": sample.prompt_token_ids, "token_ids": sample.token_ids} if token_ids else {}),
        **{name: value for name in _OPTIONAL_FIELDS if (value := getattr(sample, name)) is not None},
        **(_decode_top_tokens(sample, vocabulary) if sample.top_logprobs is not None else {}),
        "error": sample.error and f"{row.location}: {sample.error}",
        "input": row.fields,
    }


def create_score_result(
    row: InputRow,
    index: int,
    continuations: Sequence[Any],
    scores: Sequence[Score],
    prompt_tokens: int,
    *,
    token_ids: bool,
) -> RowResult:
    records: list[Record] = []
    for sample, score in enumerate(scores):
        values = {name: getattr(score, name) for name in ("logprob", "is_greedy", "token_logprobs")}
        error = None if math.isfinite(score.logprob) else f"{row.location}: The logits were not finite."
        records.append(
            {"index": index, "id": _get_row_id(row), "sample": sample, "continuation": continuations[sample]}
            | ({} if error else values)
            | {"prompt_tokens": prompt_tokens, "completion_tokens": len(score.token_ids)}
            | ({"token_ids": score.token_ids} if token_ids else {})
            | {"error": error, "input": row.fields}
        )
    errors = [record["error"] for record in records]
    counters = RowCounters(
        index,
        prompt_tokens,
        sum(len(score.token_ids) for score in scores),
        ["error" if error else "scored" for error in errors],
        next(filter(None, errors), None),
    )
    return RowResult(counters, list(map(encode_json, records)))


def create_selection_result(row: InputRow, index: int, text: str | None) -> RowResult:
    error = row.error and f"{row.location}: {row.error}"
    record = {
        "index": index,
        "id": _get_row_id(row),
        "sample": 0,
        "text": text,
        "error": error,
        "input": row.fields,
    }
    return RowResult(
        RowCounters(index, 0, 0, ["error" if error else "selected"], error), [encode_json(record)]
    )


def list_samples(record: Record) -> list[SampleFields]:
    """Reads a stored record. An OpenAI response has several samples, which divide its tokens evenly."""
    if "response" not in record:
        error, is_score = record["error"], record.get("logprob") is not None
        return [
            SampleFields(
                record.get("text")
                or (f"{record.get('continuation')}: {record['logprob']:.3f}" if is_score else ""),
                record.get("finish_reason") or ("error" if error else "scored" if is_score else "selected"),
                record.get("prompt_tokens") or 0,
                record.get("completion_tokens") or 0,
                error,
                record.get("token_ids"),
                record.get("content") or ("" if record.get("reasoning") else None),
            )
        ]
    if record["error"]:
        return [SampleFields("", "error", 0, 0, record["error"]["message"])]
    choices, usage = (record["response"]["body"][name] for name in ("choices", "usage"))
    return [
        SampleFields(
            choice.get("text") or choice.get("message", {}).get("content") or "",
            "length" if choice["finish_reason"] == "length" else "stop",
            usage["prompt_tokens"],
            (usage["completion_tokens"] + number) // len(choices),
            None,
        )
        for number, choice in enumerate(choices)
    ]


def create_failed_sample(index: int, sample: int, error: str) -> Completion:
    return Completion(
        text="",
        token_ids=[],
        prompt_token_ids=[],
        finish_reason="error",
        error=error,
        index=index,
        sample=sample,
    )


def encode_json(value: object) -> bytes:
    """Encodes `value` as one line of valid JSON, with null for NaN and infinities."""
    try:
        text = _encode(value)
    except ValueError:
        text = _encode(_replace_non_finite(value))
    if not text.isascii() or "\x7f" in text:
        text = _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.


def _decode_top_tokens(sample: Completion, vocabulary: Vocabulary) -> Record:
    """Returns the text of each entry of `top_logprobs`. A byte of a partial character is an escape."""
    fields = {"top_tokens": sample.top_logprobs, "prompt_top_tokens": sample.prompt_top_logprobs}
    return {
        name: [
            top and [vocabulary.get_piece(token).decode(errors="backslashreplace") for token, _ in top]
            for top in steps
        ]
        for name, steps in fields.items()
        if steps is not None
    }


def _get_row_id(row: InputRow) -> Any:
    return row.fields.get("id") if isinstance(row.fields, dict) else None


def _replace_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _convert_to_string(value: object) -> str:
    """Converts the Parquet types that JSON lacks: binary, decimals, dates and times."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_convert_to_string).encode
