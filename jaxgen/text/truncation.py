"""Truncates a prompt to a token budget, without cutting markup or part of a character."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Literal

from jaxgen.text.chat import SYSTEM_ROLES, ChatMessage
from jaxgen.text.tokenization import TextTokenizer
from jaxgen.text.vocabulary import Vocabulary

type Side = Literal["left", "right"]


def truncate_tokens(ids: Sequence[int], budget: int, side: Side, vocabulary: Vocabulary) -> list[int]:
    """Returns the indices of the tokens to keep. Special tokens are kept, even if they exceed `budget`."""
    candidates = [index for index, token in enumerate(ids) if token not in vocabulary.special]
    excess = min(len(ids) - budget, len(candidates))
    cut, step = (excess, 1) if side == "left" else (len(candidates) - excess, -1)
    while 0 < cut < len(candidates) and vocabulary.starts_mid_character(ids[candidates[cut]]):
        cut += step
    dropped = set(candidates[:cut] if side == "left" else candidates[cut:])
    return [index for index in range(len(ids)) if index not in dropped]


def truncate_chat(
    messages: list[ChatMessage],
    count_excess: Callable[[list[ChatMessage]], int],
    side: Side,
    tokenizer: TextTokenizer,
) -> list[ChatMessage]:
    """Drops the oldest turns, then cuts the longest messages from `side`, until `count_excess` is at most 0.

    The last user message is cut only if cutting the messages after it is not enough, and system messages
    only if they cannot fit at all. If the markup alone is over budget, the result still is.
    """
    questions = [index for index, message in enumerate(messages) if message.role == "user"] or [0]
    # After the last user message, each tool call with its results counts as a turn.
    tool_calls = [
        index for index in range(questions[-1], len(messages)) if "tool_calls" in messages[index].fields
    ]
    turn_starts = questions + tool_calls[1:]

    def drop_before(start: int) -> list[ChatMessage]:
        return [
            message
            for index, message in enumerate(messages)
            if index >= start or index == questions[-1] or message.role in SYSTEM_ROLES
        ]

    first_turn = bisect.bisect_left(
        turn_starts, True, key=lambda start: count_excess(drop_before(start)) <= 0
    )
    if first_turn < len(turn_starts):
        return drop_before(turn_starts[first_turn])

    kept = drop_before(turn_starts[-1])
    cut = functools.partial(_cut_longest, kept, count_excess=count_excess, side=side, tokenizer=tokenizer)
    last_user = max((index for index, message in enumerate(kept) if message.role == "user"), default=None)
    not_system = [index for index, message in enumerate(kept) if message.role not in SYSTEM_ROLES]
    return (
        cut([index for index in not_system if index != last_user])
        or cut(not_system)
        or cut(range(len(kept)))
        or kept
    )


def _cut_longest(
    messages: list[ChatMessage],
    indices: Sequence[int],
    count_excess: Callable[[list[ChatMessage]], int],
    side: Side,
    tokenizer: TextTokenizer,
) -> list[ChatMessage] | None:
    """Caps the messages at `indices` to one length in tokens. Returns None if no positive length fits."""
    spans = {index: tokenizer.get_token_spans(messages[index].content.text) for index in indices}

    def cap_message(index: int, limit: int) -> ChatMessage:
        message = messages[index]
        if len(spans.get(index, ())) <= limit:
            return message
        # The cut is at the far end of the first token dropped, which may share a character with the next.
        if side == "left":
            content = message.content.slice(spans[index][-limit - 1][1], len(message.content.text))
        else:
            content = message.content.slice(0, spans[index][limit][0])
        return message._replace(content=content)

    @functools.cache
    def cap_messages(limit: int) -> tuple[list[ChatMessage], int]:
        capped = [cap_message(index, limit) for index in range(len(messages))]
        return capped, count_excess(capped)

    if not indices or cap_messages(1)[1] > 0:
        return None
    # A cap above the free tokens cannot fit, and the highest that can is usually the answer.
    highest = min(max(map(len, spans.values())), 1 - cap_messages(1)[1])
    if cap_messages(highest)[1] > 0:
        highest = bisect.bisect_left(range(1, highest), True, key=lambda limit: cap_messages(limit)[1] > 0)
    return cap_messages(highest)[0]
