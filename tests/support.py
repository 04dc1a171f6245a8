"""Stubs and helpers that several test files use."""

import contextlib
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxgen
from jaxgen.api import model_plan
from jaxgen.cache.spec import ModelSpec
from jaxgen.checkpoints.checkpoint import Checkpoint
from jaxgen.engine.programs import Programs
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.selection import KernelChoice
from jaxgen.planning.memory import MemoryPlan
from jaxgen.settings.defaults import CheckpointDefaults
from jaxgen.sharding import ShardingRules

ROOT = Path(__file__).parent.parent
GPT2 = "openai-community/gpt2"
NEO = "EleutherAI/gpt-neo-125m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-small"
BART = "facebook/bart-large-cnn"
ONE_DEVICE = {"data": 1}
CONTEXT = 128


@functools.cache
def reference(name):
    return json.loads((Path(__file__).parent / "references" / f"{name}.json").read_text())


def get_token_ids(completions):
    return [completion.token_ids for completion in completions]


class ProgramCall(NamedTuple):
    jitted: object
    weights: list
    arguments: tuple
    table: np.ndarray | None  # A copy of a decode chunk's block table, which the call donates.

    def trace(self):
        return self.jitted.trace(self.weights, *self.arguments)


@contextlib.contextmanager
def record_calls(name):
    """Collects every call of the engine's program with this name."""
    calls, run = [], Programs.run

    def run_and_record(self, function, weights, *arguments, donate=True):
        if function.__name__ == name:
            table = np.array(arguments[0].cache.table) if name == "decode_chunk" else None
            calls.append(ProgramCall(self.jit(function, donate), weights, arguments, table))
        return run(self, function, weights, *arguments, donate=donate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Programs, "run", run_and_record)
        yield calls


def use_xla_matmul_with(monkeypatch, attention):
    """Makes `load` choose an accelerator's back ends."""
    choice = KernelChoice(Kernels(XlaMatmul(), attention), {})
    monkeypatch.setattr(model_plan, "choose_model_kernels", lambda *_: choice)


def count_live_tokens(calls):
    return sum((call.arguments[1].positions >= 0).sum() for call in calls)


@contextlib.contextmanager
def record_compilations():
    """Collects an entry for each program that is compiled."""
    compiled = []

    def listen(event, *_, **about):
        if event.endswith("backend_compile_duration"):
            compiled.append(about)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_records(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


class Scripted(struct.PyTreeNode):
    """A model that has the same logits everywhere, but favours the token scripted for each position."""

    base: jax.Array
    script: jax.Array
    spec: ModelSpec = struct.field(pytree_node=False)

    def __call__(self, tokens, cache):
        return tokens.positions[:, None], cache

    def logits(self, hidden):
        return self.base + 100.0 * (self.script[hidden] == jnp.arange(len(self.base)))


@functools.cache
def create_request_builder(name, rows=8):
    tokenizer = Checkpoint.open(name).read_tokenizer()
    defaults = CheckpointDefaults.from_files(None, {}, tokenizer)
    return model_plan.create_request_builder(
        create_spec(len(tokenizer)), create_memory_plan(rows), tokenizer, defaults
    )


def create_memory_plan(rows):
    return MemoryPlan(
        max_batch_size=rows,
        page_count=4 * rows,
        row_pages=4 * rows - 1,
        page_size=64,
        page_bytes=512,
        context_length=CONTEXT,
    )


def create_spec(vocab_size):
    sizes = {"layers": 1, "kv_heads": 1, "head_dim": 1, "cache_dtype": jnp.float32, "embed": 4}
    return ModelSpec(vocab_size=vocab_size, padding=128 - vocab_size % 128, context_length=CONTEXT, **sizes)


def create_stub_model(name=GPT2, *, script=(), after=1, logits=None, rows=8):
    """A scripted model with a real tokenizer. The script starts after `after` tokens.

    `logits` maps ids to their logits, and masks all others.
    """
    builder = create_request_builder(name, rows)
    spec = create_spec(len(builder.tokenizer))
    base = np.zeros(spec.logit_count, np.float32)
    if logits is not None:
        base[:] = -np.inf
        base[list(logits)] = list(logits.values())
    by_position = np.full(CONTEXT, -1)
    by_position[after - 1 : after - 1 + len(script)] = script
    model = Scripted(jnp.asarray(base), jnp.asarray(by_position), spec)
    kernels = Kernels(XlaMatmul(), XlaPagedAttention())
    return jaxgen.LanguageModel(
        model, builder, ShardingRules().create_mesh(), create_memory_plan(rows), kernels, {"name": "stand-in"}
    )


def generate_scripted(script, name=GPT2, prompt=(100,), **options):
    """What comes of a model that writes `script`."""
    options.setdefault("max_new_tokens", len(script))
    return create_stub_model(name, script=script, after=len(prompt)).generate([list(prompt)], **options)[0]


class Spy(jaxgen.Transform):
    """Copies the logits that reach it, after the penalties, to `Spy.seen`: [step][row][id]."""

    seen = []  # noqa: RUF012

    def apply(self, state, logits, history):
        jax.debug.callback(lambda values: Spy.seen.append(np.array(values)), logits)
        return logits


def record_logits(lm, prompts, **options):
    Spy.seen.clear()
    lm.generate(prompts, transforms=[Spy()], **options)
    jax.effects_barrier()
    return list(Spy.seen)
