"""Checks that an assistant's message, rendered by a chat template, parses back to the same message.

    python -m scripts.check_chat_templates DIRECTORY

DIRECTORY holds `.jinja` files, such as `trl/chat_templates` in github.com/huggingface/trl. A message is
skipped if the template rejects it or drops a part of it. The exit status is 1 if another does not parse back.
"""

import copy
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

import jaxgen
from jaxgen.text.chat_template import ChatTemplate, find_template_variables
from jaxgen.text.prompts import PromptEncoder
from jaxgen.text.responses.parser import Response
from jaxgen.text.vocabulary import Vocabulary

QUESTION = [{"role": "user", "content": "Plan my trip."}]
ARGUMENTS = {
    "city": 'Tromsø, "north"\n  <b>{of}</b> 69°',
    "postcode": "9008",
    "nights": 3,
    "budget": 1250.5,
    "is_flexible": True,
    "note": None,
    "stops": ["Bodø", {"hours": 2}],
    "traveller": {"age": 41, "pets": []},
}
TYPES = ("string", "string", "integer", "number", "boolean", ["string", "null"], "array", "object")
PROPERTIES = {name: {"type": kind} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for name, parameters in {
        "book_trip": {"type": "object", "properties": PROPERTIES},
        "get_time": {"type": "object", "properties": {}},
    }.items()
]
CALLS = [
    {"type": "function", "function": {"name": "book_trip", "arguments": ARGUMENTS}},
    {"type": "function", "function": {"name": "get_time", "arguments": {}}},
]
END_OF_TURN = re.compile(
    r"(<\|(im_end|eot_id|return|call|end|endoftext)\|>\n?|<end_of_turn>\n|<.end▁of▁sentence.>)+\Z"
)


def list_responses() -> Iterator[Response]:
    parts = itertools.product((None, "First the dates.\n\nThen a < b."), (None, "Booking it now."), range(3))
    return (
        Response(thought, content, CALLS[:count]) for thought, content, count in parts if content or count
    )


def render_response(template: ChatTemplate, source: str, response: Response) -> str | None:
    """Returns what a model would generate for `response`, or None if the template cannot express it."""
    thought, content, calls = response
    message: dict[str, Any] = {"role": "assistant", "content": content or ""}
    if calls:
        message["tool_calls"] = calls
    if thought and (field := re.search(r"\.(reasoning_content|thinking)\b", source)):
        message[field[1]] = thought
    elif thought and "</think>" in source:
        message["content"] = f"<think>\n{thought}\n</think>{message['content']}"
    elif thought:
        return None
    if calls and content and "message.thinking" in source:  # gpt-oss writes such content as a thought.
        return None
    try:
        prompt = template.render(QUESTION, add_generation_prompt=True)
        text = template.render([*QUESTION, message], add_generation_prompt=False)
    except jaxgen.JaxgenError:
        return None
    generated = text[len(os.path.commonprefix([prompt, text])) :]  # noqa: RUF071
    parts = filter(None, (thought, content, *(call["function"]["name"] for call in calls)))
    return (
        END_OF_TURN.sub("", generated)
        if text.startswith(prompt) and all(part in generated for part in parts)
        else None
    )


def check_template(path: Path, tokenizer: Any, vocabulary: Vocabulary) -> bool:
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = source = path.read_text()
    reads_tools = "tools" in find_template_variables(tokenizer, jaxgen.GenerationConfig())
    config = jaxgen.GenerationConfig(tools=TOOLS * reads_tools)
    parser = (
        PromptEncoder(tokenizer, vocabulary, len(tokenizer), 2**16).encode(QUESTION, config).response_parser
    )
    assert parser
    checked, failure_count = [], 0
    for expected in list_responses():
        if (text := render_response(ChatTemplate(tokenizer, config), source, expected)) is not None:
            checked.append(expected)
            if (actual := parser.parse(text, config, is_cut=False)) != expected:
                failure_count += 1
                print(f"{path.name}: {text!r} parses to {actual}, expected {expected}")
    print(
        f"{path.name}: {len(checked) - failure_count} of {len(checked)} messages parse back; "
        f"{sum(bool(response.reasoning) for response in checked)} have reasoning, "
        f"{sum(bool(response.tool_calls) for response in checked)} have tool calls"
    )
    return bool(checked) and not failure_count


def main(directory: str) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    results = [
        check_template(path, tokenizer, vocabulary) for path in sorted(Path(directory).glob("*.jinja"))
    ]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
