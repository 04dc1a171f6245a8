"""Small chat templates, one for each response format, and scripted models that use them."""

# ruff: noqa: RUF001 (DeepSeek's markers have fullwidth bars)

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import tokenizers
import transformers

import jaxgen
from jaxgen.api import model_plan
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.settings.defaults import CheckpointDefaults
from jaxgen.sharding import ShardingRules
from tests.support import Scripted, create_memory_plan, create_spec

CONTEXT = 384
QUESTION = [{"role": "user", "content": "Q"}]
EOS = "<|eos|>"
MARKERS = """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|python_tag|>
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>
<｜tool▁sep｜>""".split()  # noqa: SIM905
# How a tokenizer has the markers: as special tokens, as other added tokens, or only as their bytes.
MARKER_STYLES = ("special", "added", "bytes")
# With these, a random model often thinks, and soon stops.
THINKING_LOGITS = {"<think>": 3, "<|channel|>": 3, "</think>": 4, "<|end|>": 4}


def create_template(assistant, call, *, generation_prompt="", header="[bot]", reads_tools=True):
    """`assistant` renders the message `m` before its calls, and `call` renders each function `f`."""
    return (
        "{% if tools %}[tools]{% endif %}" * reads_tools
        + "{% for m in messages %}{% if m.role != 'assistant' %}[{{ m.role }}]{{ m.content }}{% else %}"
        + header
        + assistant
        + "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + header
        + generation_prompt
        + "{% endif %}"
    )


_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_JSON_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
TEMPLATES = {
    "plain": create_template("{{ m.content }}", ""),
    "hermes": create_template(_THOUGHT, _JSON_CALL, generation_prompt=_NO_THOUGHT + "{% endif %}"),
    "qwen_xml": create_template(
        _THOUGHT,
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        generation_prompt=_NO_THOUGHT + "{% else %}<think>\n{% endif %}",
    ),
    "glm": create_template(
        "{{ '\n' }}<think>{{ m.reasoning_content }}</think>\n{{ m.content }}",
        "<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>\n"
        "<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n{% endfor %}</tool_call>",
        generation_prompt="{% if enable_thinking is false %}{{ '\n' }}<think></think>{% endif %}",
    ),
    "deepseek": create_template(
        _THOUGHT,
        "{{ '<｜tool▁calls▁begin｜>' if loop.first else '\n' }}"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}"
        "\n```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>"
        "{{ '<｜tool▁calls▁end｜>' * loop.last }}",
        generation_prompt="<think>\n",
        reads_tools=False,
    ),
    "llama": create_template(
        "{{ m.content }}",
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        header="<|start_header_id|>",
    ),
    "harmony": create_template(
        "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>"
        "<|start|>assistant{% endif %}"
        "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        header="<|start|>assistant",
    ),
}


def create_tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def create_call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@functools.cache
def create_builder(template_name, style="special"):
    """Its tokens are bytes, a few pairs and the markers. All styles have one size, so they share programs."""
    merges = [("Ċ", "Ċ"), (">", "Ċ"), ("<", "/"), ("n", "o")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=EOS,
        pad_token=f"<|{'pad' * 10}|>",
        chat_template=TEMPLATES[template_name],
    )
    markers = [f"<unused{index}>" for index in range(len(MARKERS))] if style == "bytes" else MARKERS
    tokenizer.add_tokens(markers, special_tokens=style != "added")
    defaults = CheckpointDefaults.from_files(None, {}, tokenizer)
    return model_plan.create_request_builder(*_create_spec_and_plan(len(tokenizer)), tokenizer, defaults)


def create_model(
    template_name, text="", style="special", *, chat=QUESTION, logits=(), plan_changes=(), **options
):
    """Returns a model that tries to write `text` after `chat`. `logits` maps a token's text to a bias."""
    builder = create_builder(template_name, style)
    spec, plan = _create_spec_and_plan(len(builder.tokenizer))
    start = len(builder.encoder.encode(chat, jaxgen.GenerationConfig(**options)).token_ids) - 1
    script, base = np.full(CONTEXT, -1), np.zeros(spec.logit_count, np.float32)
    token_ids = builder.encoder.tokenize(text)
    script[start : start + len(token_ids)] = token_ids
    for token, logit in dict(logits).items():
        base[builder.encoder.tokenize(token)] = logit
    return jaxgen.LanguageModel(
        Scripted(jnp.asarray(base), jnp.asarray(script), spec),
        builder,
        ShardingRules().create_mesh(),
        dataclasses.replace(plan, **dict(plan_changes)),
        Kernels(XlaMatmul(), XlaPagedAttention()),
        {"name": "scripted"},
    )


def generate_response(template_name, text, style="special", *, chat=QUESTION, logits=(), **options):
    """Returns the completion of a model that tries to write `text` and then EOS."""
    lm = create_model(template_name, text + EOS, style, chat=chat, logits=logits, **options)
    return lm.generate([chat], **options)[0]


def render_response(template_name, reasoning, content, tool_calls=()):
    """Returns the text that the template writes for a message, after its generation prompt."""
    render = functools.partial(create_builder(template_name).tokenizer.apply_chat_template, tokenize=False)
    message = {"role": "assistant", "content": content or "", "reasoning_content": reasoning or ""}
    prompt, text = (
        render(QUESTION, add_generation_prompt=True),
        render([*QUESTION, message | {"tool_calls": tool_calls}]),
    )
    assert text.startswith(prompt)
    return text[len(prompt) :].removesuffix(EOS)


def get_parts(completion):
    return completion.reasoning, completion.content, completion.tool_calls


def _create_spec_and_plan(vocab_size):
    plan = dataclasses.replace(
        create_memory_plan(8), page_count=64, row_pages=63, context_length=CONTEXT, speculation=False
    )
    return dataclasses.replace(create_spec(vocab_size), context_length=CONTEXT), plan
