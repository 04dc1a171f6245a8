"""Builds the output record for a row of a batch file."""

import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxgen.engine.completion import Completion
from jaxgen.jobs.openai.body import Body, ChatBody, parse_body
from jaxgen.text.vocabulary import Vocabulary


class _Position(NamedTuple):
    token: int
    logprob: float | None
    alternatives: Sequence[tuple[int, float]]


def build_response(
    row: object,
    samples: Sequence[Completion],
    prompt_tokens: int,
    error: str | None,
    model: str,
    created: int,
    vocabulary: Vocabulary,
) -> dict[str, Any]:
    """`samples` are in the order of `Completion.sample`."""
    row = row if isinstance(row, Mapping) else {}
    index, body = samples[0].index, None
    if not error:
        formatter = _Formatter(parse_body(row), vocabulary)
        body = formatter.format_body(samples, prompt_tokens, model, created)
    return {
        "id": f"batch_req_{index}",
        "custom_id": row.get("custom_id"),
        "response": {"status_code": 400 if error else 200, "request_id": f"req_{index}", "body": body},
        "error": error and {"code": "invalid_request", "message": error},
    }


@dataclass(frozen=True)
class _Formatter:
    request: Body
    vocabulary: Vocabulary

    def format_body(
        self, samples: Sequence[Completion], prompt_tokens: int, model: str, created: int
    ) -> dict[str, Any]:
        request, is_chat = self.request, isinstance(self.request, ChatBody)
        if request.max_tokens == 0:
            empty: dict[str, Any] = {
                "text": "",
                "content": "",
                "reasoning": None,
                "tool_calls": [],
                "token_ids": [],
            }
            samples = [replace(sample, finish_reason="length", **empty) for sample in samples]
        groups = itertools.batched(samples, len(samples) // len(request.prompts))
        choices = [
            self._format_choice(prompt, sample)
            for prompt, group in zip(request.prompts, groups, strict=True)
            for sample in self._select_best(group)
        ]
        completion_tokens = sum(len(sample.token_ids) for sample in samples)
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{created}-{samples[0].index}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": created,
            "model": model,
            "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            },
            **(self._format_prompt_fields(samples[0]) if is_chat else {}),
        }

    def _select_best(self, samples: Sequence[Completion]) -> Sequence[Completion]:
        """`best_of` keeps the `n` samples with the highest log-probability per token."""
        if not self.request.selects_best:
            return samples
        return sorted(samples, key=lambda sample: -statistics.fmean(sample.logprobs or [0]))[
            : self.request.n or 1
        ]

    def _format_choice(self, prompt: Any, sample: Completion) -> dict[str, Any]:
        request = self.request
        positions = _list_positions(sample.token_ids, sample.logprobs, sample.top_logprobs)
        if isinstance(request, ChatBody):
            choice: dict[str, Any] = {"message": self._format_message(request, sample)}
            format_logprobs = self._format_chat_logprobs
        else:
            text = self._strip_stop_token(sample.text, sample)
            if request.echo:
                text = (prompt if isinstance(prompt, str) else self.vocabulary.decode(prompt)) + text
                positions = _list_prompt_positions(sample) + positions
            choice = {"text": text, **self._format_prompt_fields(sample)}
            format_logprobs = self._format_completions_logprobs
        # `best_of` and `prompt_logprobs` make the engine record more than the choice is to show.
        has_logprobs = sample.logprobs is not None and (request.returns_logprobs or not request.selects_best)
        count = request.top_logprob_count or (None if request.prompt_logprobs is None else 0)
        return choice | {
            "logprobs": format_logprobs(positions, count) if has_logprobs else None,
            "finish_reason": _get_finish_reason(sample),
            **({"token_ids": sample.token_ids} if request.return_token_ids else {}),
        }

    def _format_message(self, request: ChatBody, sample: Completion) -> dict[str, Any]:
        content = sample.content and self._strip_stop_token(sample.content, sample)
        prefill = request.messages[-1].get("content")
        if request.echo and request.continue_final_message and isinstance(prefill, str):
            content = prefill + (content or "")
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if sample.reasoning and request.include_reasoning:  # vLLM's name, and the one that templates read.
            message |= {"reasoning": sample.reasoning, "reasoning_content": sample.reasoning}
        calls = [
            {
                "id": f"call_{sample.index}_{sample.sample}_{index}",
                "type": "function",
                "function": _format_function(call["function"]),
            }
            for index, call in enumerate(sample.tool_calls)
        ]
        return message | ({"tool_calls": calls} if calls else {})

    def _strip_stop_token(self, text: str, sample: Completion) -> str:
        """A token of `stop_token_ids` is left out of the text, as a stop string is."""
        if (
            sample.finish_reason == "eos"
            and sample.token_ids[-1] in self.request.stop_token_ids
            and not self.request.options.get("include_stop_string")
        ):
            return text.removesuffix(self.vocabulary.decode(sample.token_ids[-1:]))
        return text

    def _format_prompt_fields(self, sample: Completion) -> dict[str, Any]:
        """Returns vLLM's `prompt_token_ids` and `prompt_logprobs`, if requested."""
        fields: dict[str, Any] = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = sample.prompt_token_ids
        if (count := self.request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [
                None if position.logprob is None else self._format_prompt_position(position, count)
                for position in _list_prompt_positions(sample)
            ]
        return fields

    def _format_prompt_position(self, position: _Position, count: int) -> dict[str, Any]:
        ranks = {token: rank for rank, (token, _) in enumerate(position.alternatives, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self._format_token(token),
            }
            for token, logprob in [position[:2], *position.alternatives[:count]]
        }

    def _format_chat_logprobs(self, positions: Sequence[_Position], count: int | None) -> dict[str, Any]:
        def format_entry(token: int, logprob: float | None) -> dict[str, Any]:
            piece = self.vocabulary.get_piece(token)
            return {"token": self._format_token(token), "logprob": logprob, "bytes": list(piece)}

        return {
            "content": [
                format_entry(token, logprob) | {"top_logprobs": [format_entry(*pair) for pair in top[:count]]}
                for token, logprob, top in positions
            ]
        }

    def _format_completions_logprobs(
        self, positions: Sequence[_Position], count: int | None
    ) -> dict[str, Any]:
        def format_alternatives(alternatives: Sequence[tuple[int, float]]) -> dict[str, float]:
            logprobs: dict[str, float] = {}
            for token, logprob in alternatives:
                name = self._format_token(token)  # Ids can share their bytes, as `<0x41>` and `A` do.
                logprobs[f"token_id:{token}" if name in logprobs else name] = logprob
            return logprobs

        tokens = [position.token for position in positions]
        return {
            "tokens": list(map(self._format_token, tokens)),
            "token_logprobs": [position.logprob for position in positions],
            "top_logprobs": [
                None if logprob is None else format_alternatives(top[:count]) for _, logprob, top in positions
            ],
            "text_offset": self.vocabulary.get_character_offsets(tokens),
        }

    def _format_token(self, token: int) -> str:
        if self.request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        piece = self.vocabulary.get_piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + piece.decode("ascii", errors="backslashreplace")


def _get_finish_reason(sample: Completion) -> str:
    if sample.finish_reason == "length":
        return "length"
    return "tool_calls" if sample.tool_calls else "stop"


def _format_function(function: Mapping[str, Any]) -> dict[str, str]:
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _list_positions(
    tokens: Sequence[int],
    logprobs: Sequence[float | None] | None,
    top_logprobs: Sequence[Sequence[tuple[int, float]] | None] | None,
) -> list[_Position]:
    """Returns a position for each of `tokens`, or none if `logprobs` were not recorded."""
    alternatives = (top or () for top in top_logprobs or [None] * len(tokens))
    return list(map(_Position, tokens, logprobs or (), alternatives))


def _list_prompt_positions(sample: Completion) -> list[_Position]:
    return _list_positions(sample.prompt_token_ids, sample.prompt_logprobs, sample.prompt_top_logprobs)
