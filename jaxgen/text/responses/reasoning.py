"""Finds where a prompt leaves the response, and splits the generated text into a thought and an answer."""

import enum
import re

from jaxgen.text.responses.formats import ReasoningFormat

_TEMPLATE_TAIL_LENGTH = 64


class Phase(enum.Enum):
    """What the model writes first."""

    START = enum.auto()  # It chooses whether to think.
    THOUGHT = enum.auto()
    SEPARATOR = enum.auto()  # The prompt ends with the closing marker.
    ANSWER = enum.auto()


def find_phase(reasoning: ReasoningFormat | None, head: str, prefill: str) -> Phase:
    """`head` is the template's output, up to the text `prefill` that the assistant's message continues."""
    if reasoning is None:
        return Phase.ANSWER
    tail = head[-_TEMPLATE_TAIL_LENGTH:]
    markers = filter(None, (reasoning.opening, reasoning.closing, reasoning.answer_header))
    marker = next((marker for marker in markers if tail.rstrip().endswith(marker)), None)
    response = (tail[tail.rindex(marker) :] if marker else "") + prefill
    if response.endswith(reasoning.closing):
        return Phase.SEPARATOR
    if response.lstrip().startswith(reasoning.opening) and reasoning.closing not in response:
        return Phase.THOUGHT
    has_ended_thought = reasoning.answer_header and response.endswith(reasoning.separator)
    return Phase.START if has_ended_thought or not response.strip() else Phase.ANSWER


def split_thought(
    text: str, reasoning: ReasoningFormat, phase: Phase, *, is_constrained: bool, is_cut: bool
) -> tuple[str | None, str | None]:
    """Returns the thought and the answer, which is a suffix of `text`, or None if it was not reached.

    A constrained answer keeps its leading whitespace, and any marker in it is its own text.
    """
    thoughts: list[str] = []
    answer: str | None = text
    while answer is not None and phase is not Phase.ANSWER:
        if phase is Phase.THOUGHT:
            thought, closing, answer = answer.partition(reasoning.closing)
            thoughts.append(thought.strip())
            answer, phase = answer if closing else None, Phase.SEPARATOR
        elif phase is Phase.SEPARATOR:
            answer = _remove_separator(answer, reasoning, is_constrained)
            # Only a format with an answer header can tell a second thought from an answer.
            phase = Phase.START if reasoning.answer_header else Phase.ANSWER
        elif answer.lstrip().startswith(reasoning.opening):
            answer, phase = answer.lstrip().removeprefix(reasoning.opening), Phase.THOUGHT
        elif is_cut and _is_partial_marker(answer, reasoning):
            answer = None
        else:
            answer, phase = answer.removeprefix(reasoning.answer_header), Phase.ANSWER
    return "\n\n".join(filter(None, thoughts)) or None, answer


def _remove_separator(text: str, reasoning: ReasoningFormat, is_constrained: bool) -> str:
    if not reasoning.is_separator_optional:
        return text.removeprefix(reasoning.separator)
    return re.sub(rf"\A\n{{0,{len(reasoning.separator)}}}", "", text) if is_constrained else text.lstrip()


def _is_partial_marker(text: str, reasoning: ReasoningFormat) -> bool:
    markers = (reasoning.opening, reasoning.separator, reasoning.answer_header)
    return any(marker.startswith(text.lstrip()) for marker in markers)
