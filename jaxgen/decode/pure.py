"""Generation as one pure function. It drives the engine's step, over a fixed block table."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgen.cache.paged import Cache
from jaxgen.decode.auxiliary import SecondModel
from jaxgen.decode.graph_definition import GraphDefinition
from jaxgen.decode.pure_cache import Sources, prefill_cache
from jaxgen.decode.rows import Prompts, take_rows
from jaxgen.decode.step import State, StepConfig, scan_steps, start_slots
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Kernels
from jaxgen.models.protocol import Model
from jaxgen.sharding import constrain
from jaxgen.transforms.base import History, PerRow, TokenTable, Transform
from jaxgen.transforms.healing import Healing
from jaxgen.transforms.length import MaxLength
from jaxgen.transforms.rules import Rules

_INTERNAL_OPTIONS = {"bound_length", "early_stopping", "ids", "seed", "stream"}


class Inputs(struct.PyTreeNode):
    """Prompts and per-row options, from `LanguageModel.prepare`. There is a row for each sample."""

    prompts: Prompts
    # A search has one of each for all its beams.
    embeddings: Float[Array, "prompts length embed"] | None
    sources: Sources | None
    has_own_seed: Bool[Array, "rows"]
    rules: Rules
    table: TokenTable
    auxiliary_tokens: tuple[Int[Array, "rows buffer"], ...]  # The prompts of each `ModelTransform`.
    second_models: tuple[SecondModel, ...]
    # The devices may need more rows than were requested, and a search has one for each beam.
    results: tuple[int, ...] = struct.field(pytree_node=False)
    chunk: int = struct.field(pytree_node=False)
    graph_definition: GraphDefinition = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)
    use_cascade: bool = struct.field(pytree_node=False)
    # The buffer's capacity after the longest prompt. None if it holds the whole context.
    max_new_tokens: int | None = struct.field(pytree_node=False, default=None)

    def with_options(self, **values: ArrayLike) -> Self:
        """Replaces options, with a number or one for each result. They can be traced."""
        dictionaries = (options for options in self.prompts.options if isinstance(options, dict))
        names = {name for options in dictionaries for name in options if not name.startswith("_")}
        if unknown := values.keys() - names:
            raise JaxgenError(
                f"`{min(unknown)}` cannot be replaced. Its rule must be on in `prepare`, and these are: "
                f"{', '.join(sorted(names - _INTERNAL_OPTIONS))}."
            )

        def replace_values(options: PerRow) -> PerRow:
            if not isinstance(options, dict):
                return options
            return options | {
                name: self._broadcast(values[name], options[name]) for name in values.keys() & options
            }

        # Under `jit`, a concrete value must stay concrete to be checked.
        with jax.ensure_compile_time_eval():
            prompts = self.prompts._replace(options=tuple(map(replace_values, self.prompts.options)))
            if "max_new_tokens" in values:
                self._check_buffer(prompts)
        return self.replace(prompts=prompts)

    def with_prompts(
        self, tokens: Int[ArrayLike, "results length"], lengths: Int[ArrayLike, "results"]
    ) -> Self:
        """Replaces the prompts of a decoder with token ids, padded on the right. They can be traced."""
        prompts, tokens = self.prompts, jnp.asarray(tokens)
        if self.sources:
            raise JaxgenError("`with_prompts` needs a decoder-only model, and this one has an encoder.")
        if prompts.auxiliaries:
            raise JaxgenError(
                "`with_prompts` cannot replace the prompts of `guidance_scale` or a ModelTransform. "
                "Call `prepare` with the new prompts."
            )
        if (padding := prompts.tokens.shape[1] - tokens.shape[1]) < 1:
            raise JaxgenError(
                f"`tokens` has {tokens.shape[1]} columns, and the buffer has {prompts.tokens.shape[1]}. "
                "Call `prepare` with a larger `prompt_length`."
            )
        if any(isinstance(transform, Healing) for transform in self.rules.transforms):
            raise JaxgenError(
                "Token ids are never healed, so `prepare` these inputs with `token_healing=False`."
            )
        tokens = self._broadcast(jnp.pad(tokens, ((0, 0), (0, padding))), prompts.tokens)
        with jax.ensure_compile_time_eval():
            length = jnp.where(prompts.length > 0, self._broadcast(lengths, prompts.length), 0)
            prompts = prompts._replace(tokens=tokens, prompt_length=length, length=length)
            if not isinstance(length, jax.core.Tracer):
                self._check_buffer(prompts)
        return self.replace(prompts=prompts)

    def start(self, kind: type[Transform]) -> tuple[Transform, PerRow, History]:
        """Returns one of the transforms with its initial state and history, for a loop of your own."""
        prompts = self.prompts
        history = History(
            prompts.tokens,
            prompts.length,
            prompts.length + prompts.pending_count,
            prompts.healing_byte_count,
            self.table,
        )
        for transform, options in zip(self.rules.transforms, prompts.options, strict=True):
            if type(transform) is kind:
                return transform, transform.start(options, history), history
        raise JaxgenError(f"No option that was given to `prepare` turns {kind.__name__} on.")

    def _check_buffer(self, prompts: Prompts) -> None:
        """Raises if a row's concrete `max_new_tokens` does not fit after its prompt."""
        kinds = list(map(type, self.rules.transforms))
        limits, capacity = prompts.options[kinds.index(MaxLength)]["max_new_tokens"], self.max_new_tokens
        if capacity is None or isinstance(limits, jax.core.Tracer):
            return
        longest = jnp.stack(prompts.sequence_lengths).max(axis=0)
        free = prompts.tokens.shape[1] - longest - prompts.pending_count - prompts.healing_byte_count
        free = jnp.full(len(limits), capacity) if isinstance(free, jax.core.Tracer) else free
        limits, free = (array[np.array(self.results)] for array in (limits, free))
        if (limits > free).any():
            row = (limits - free).argmax()
            raise JaxgenError(
                f"`max_new_tokens` is {limits[row]}, but the buffer holds only {free[row]} after the prompt. "
                "Call `prepare` with a larger `max_new_tokens` or `prompt_length`."
            )

    def _broadcast(self, values: ArrayLike, like: Array) -> Array:
        """Turns a value, or one for each result, into one for each device row."""
        by_result = jnp.broadcast_to(jnp.asarray(values, like.dtype), (len(self.results), *like.shape[1:]))
        return by_result[np.searchsorted(self.results, np.arange(len(like)), side="right") - 1]


class Generated(NamedTuple):
    """New tokens range from `prompt_length` up to `length`. The prompt before them is the healed one."""

    tokens: Int[Array, "results buffer"]
    prompt_length: Int[Array, "results"]
    length: Int[Array, "results"]
    finish: Int[Array, "results"]  # A `Finish`.
    logprobs: Float[Array, "results buffer"]  # The model's, and 0 outside the new tokens.
    notes: dict[str, Array]  # On request: `sampler_logprobs`, `top_logprobs` and `top_ids`, laid out alike.
    reports: dict[str, Array]  # A beam's `score`, the `stop` that matched, and those of your transforms.

    @property
    def is_new(self) -> Bool[Array, "results buffer"]:
        position = jnp.arange(self.tokens.shape[-1])
        return (position >= self.prompt_length[..., None]) & (position < self.length[..., None])


@jax.jit
def generate(weights: Mapping[str, Array], inputs: Inputs, key: PRNGKeyArray) -> Generated:
    """Generates until every row has ended. `jax.random.key(n)` gives the engine's tokens for `seed=n`."""
    weights, inputs = jax.lax.stop_gradient((weights, inputs))
    model, mesh = inputs.graph_definition.build_model(weights), inputs.mesh
    prompts = constrain(_apply_key(inputs, key), mesh, "rows")
    config = StepConfig(inputs.rules, inputs.table, second_models=inputs.second_models)
    state = State(
        start_slots(config, prompts, inputs.kernels.attention.page_size),
        _prefill_caches(model, config, inputs, prompts),
    )
    state = jax.lax.while_loop(
        lambda state: state.slots.progress.running.any(),
        lambda state: scan_steps(model, state, config),
        state,
    )

    rows = take_rows(state.slots.progress, jnp.array(inputs.results))
    notes = dict(rows.notes)
    generated = Generated(
        rows.tokens, rows.prompt_length, rows.length, rows.finish, notes.pop("logprobs"), {}, rows.reports
    )

    def mask_prompt(values: Array) -> Array:
        return jnp.where(jnp.expand_dims(generated.is_new, range(2, values.ndim)), values, 0)

    return generated._replace(
        logprobs=mask_prompt(generated.logprobs), notes=jax.tree.map(mask_prompt, notes)
    )


def _prefill_caches(model: Model, config: StepConfig, inputs: Inputs, prompts: Prompts) -> tuple[Cache, ...]:
    mesh, layout = inputs.mesh, config.get_layout(inputs.mesh)
    models = [
        (model, inputs.kernels),
        *((second.build_model(), second.kernels) for second in inputs.second_models),
    ]
    tokens = layout.join([prompts.tokens, *constrain(inputs.auxiliary_tokens, mesh, "rows")])
    lengths = layout.join(prompts.sequence_lengths)
    embeddings = layout.join([None if index else inputs.embeddings for index in layout.model_indices])
    caches = (
        prefill_cache(model, kernels, mesh, ids, length, vectors, inputs.sources, inputs.chunk)
        for (model, kernels), ids, length, vectors in zip(models, tokens, lengths, embeddings, strict=True)
    )
    return tuple(cache.replace(use_cascade=inputs.use_cascade) for cache in caches)


def _apply_key(inputs: Inputs, key: PRNGKeyArray) -> Prompts:
    *others, selector = inputs.prompts.options
    if "seed" in selector:
        words = jax.random.key_data(key)[-2:]
        selector = selector | {"seed": jnp.where(inputs.has_own_seed[:, None], selector["seed"], words)}
    return inputs.prompts._replace(options=(*others, selector))
