"""The one decode step, a scanned chunk of steps, and the prefill before them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxgen.cache.paged import Cache
from jaxgen.cache.tokens import Tokens
from jaxgen.decode.auxiliary import SecondModel, SequenceLayout
from jaxgen.decode.beam_pages import BeamPages
from jaxgen.decode.beams import Search, advance_search, start_search
from jaxgen.decode.rows import Progress, Prompts, Rows, advance_rows, start_rows, take_rows
from jaxgen.decode.speculation import Drafted, DraftTokens, look_up_ngrams, verify_draft_tokens
from jaxgen.kernels.recurrence import commit_states
from jaxgen.models.protocol import Model
from jaxgen.sharding import constrain, count_shards, partition
from jaxgen.transforms.base import Logits, TokenTable
from jaxgen.transforms.rules import Rules

CHUNK_STEPS = 16
MAX_DRAFT_COUNT = 7
_MAX_SAMPLER_BLOCK_ROWS = 16


class StepConfig(struct.PyTreeNode):
    """What stays the same from step to step, besides the model."""

    rules: Rules
    table: TokenTable
    draft_count: int = struct.field(pytree_node=False, default=0)  # Draft tokens for each row.
    second_models: tuple[SecondModel, ...] = ()

    def get_layout(self, mesh: Mesh) -> SequenceLayout:
        return SequenceLayout(self.rules.sequence_models, count_shards(mesh, "pages"))


class Slots(NamedTuple):
    """Everything that is kept for each row. All its arrays start with the row axis."""

    rows: Rows
    search: Search | None

    @property
    def is_live(self) -> Bool[Array, "rows"]:
        """Whether a row needs a forward pass."""
        return self.rows.progress.running & (self.search.is_alive if self.search else True)

    @property
    def progress(self) -> Progress:
        """With the scores of a beam search among its reports."""
        progress = self.rows.progress
        if not self.search:
            return progress
        return progress.replace(reports=progress.reports | {"score": self.search.result_score})


class State(NamedTuple):
    slots: Slots
    caches: tuple[Cache, ...]  # For each model. They hold every token of a sequence but its last.

    @property
    def cache(self) -> Cache:
        """That of the rows' own model."""
        return self.caches[0]


def start_slots(config: StepConfig, prompts: Prompts, page_size: int) -> Slots:
    rules = config.rules
    rows = start_rows(rules, config.table, prompts)
    page_sizes = [page_size, *(second.kernels.attention.page_size for second in config.second_models)]
    by_sequence = (page_sizes[index] for index in rules.sequence_models)
    return Slots(rows, start_search(rules, rows, by_sequence) if rules.beams > 1 else None)


def step(model: Model, state: State, config: StepConfig) -> State:
    """Runs each row's last token and any draft tokens through the model, and appends what follows."""
    (rows, search), cache, mesh = state.slots, state.cache, state.cache.mesh
    progress, layout = rows.progress, config.get_layout(mesh)
    tokens = Tokens(
        ids=progress.get_history(config.table).last,
        positions=jnp.where(state.slots.is_live, progress.length - 1, -1),
        lengths=progress.length,
        embeddings=rows.last_embedding,
    )
    sequences = [tokens, *(auxiliary.convert_tokens(tokens) for auxiliary in rows.auxiliaries)]
    draft = None
    if config.draft_count:
        if isinstance(model, Drafted):
            draft, cache = _run_draft_model(model, config, rows, tokens, cache)
        else:
            draft = look_up_ngrams(
                progress, config.draft_count, is_selective=cache.kernels.matmul.skips_padding
            )
        sequences = [_append_draft_tokens(tokens, draft) for tokens in sequences]

    logits, caches = _run_models(model, config, sequences, [cache, *state.caches[1:]], search)
    if search:
        search = search.replace(
            log_mass=cache.kernels.matmul.compute_logsumexp(logits[0], state.slots.is_live)
        )
    logits = [values.reshape(len(progress.length), -1, values.shape[1]) for values in logits]
    accepts_blocks = all(transform.accepts_row_blocks for transform in config.rules.user_transforms)
    choose = _choose_in_blocks if cache.kernels.matmul.skips_padding and accepts_blocks else _choose_tokens
    slots = _shard_by_row(choose, config, mesh, Slots(rows, search), logits, draft)
    if config.draft_count:
        accepted_counts = layout.join([slots.progress.length - progress.length] * len(sequences))
        caches = list(map(commit_states, caches, accepted_counts))
    if slots.search:
        is_running = layout.join([slots.progress.running] * len(sequences))
        caches = list(map(BeamPages.copy_open_pages, layout.join(slots.search.pages), caches, is_running))
    return State(slots, tuple(caches))


def _run_models(
    own_model: Model, config: StepConfig, sequences: list[Tokens], caches: list[Cache], search: Search | None
) -> tuple[list[Logits], list[Cache]]:
    """Runs one forward pass of each model. Returns each sequence's logits, and the updated caches."""
    mesh, models = caches[0].mesh, [own_model, *(second.build_model() for second in config.second_models)]
    layout, hidden_states, updated = config.get_layout(mesh), [], []
    for index, (tokens, cache) in enumerate(zip(layout.join(sequences), caches, strict=True)):
        tokens = tokens.replace(embeddings=None) if index else tokens
        resolved = cache.map_tables(layout.join(search.pages)[index].resolve_table) if search else cache
        hidden, resolved = models[index](constrain(tokens, mesh, "tokens"), resolved)
        hidden_states.append(hidden)
        updated.append(cache.replace(layers=resolved.layers))
    # Splitting a model's logits instead of its hidden states would copy them.
    logits = [
        _resize_logits(
            compute_logits(models[index], layout.select(hidden_states[index], sequence)), config.table
        )
        for sequence, index in enumerate(layout.model_indices)
    ]
    return constrain(logits, mesh, "tokens", "vocab"), updated


def _append_draft_tokens(tokens: Tokens, draft: DraftTokens) -> Tokens:
    ids = jnp.hstack([tokens.ids[:, None], jnp.maximum(draft, 0)])
    is_live = (tokens.positions[:, None] >= 0) & jnp.pad(draft >= 0, ((0, 0), (1, 0)), constant_values=True)
    positions = jnp.where(is_live, tokens.positions[:, None] + jnp.arange(ids.shape[1]), -1)
    repeated = jax.tree.map(lambda leaf: leaf.repeat(ids.shape[1], axis=0), tokens)
    return repeated.replace(ids=ids.ravel(), positions=positions.ravel())


def _shard_by_row[T](function: Callable[..., T], config: StepConfig, mesh: Mesh, *per_row: object) -> T:
    """Each device works on rows of its own. Left to itself, XLA would gather the logits of all."""
    specs = (partition(), partition(), *[partition("rows")] * len(per_row))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=partition("rows"), check_vma=False)
    return sharded(config.rules, config.table, *per_row)


def _choose_tokens(
    rules: Rules,
    table: TokenTable,
    slots: Slots,
    logits: list[Float[Array, "rows tokens vocab"]],
    draft: DraftTokens | None,
    block: Int[Array, "block"] | slice = slice(None),
) -> Slots:
    """Returns the next state of the rows in `block`. `logits` has an entry for each sequence."""
    slots, draft = take_rows((slots, draft), block)
    rows, search = slots

    def get_logits(index: Int[Array, ""] | int) -> list[Logits]:
        # The logits of padding are undefined, and transforms should see finite ones.
        masks = slots.is_live, *(slots.is_live & (auxiliary.length > 0) for auxiliary in rows.auxiliaries)
        return [
            jnp.where(mask[:, None], values[block, index], 0)
            for mask, values in zip(masks, logits, strict=True)
        ]

    if search:
        return Slots(*advance_search(rules, table, rows, search, *get_logits(0)))
    if draft is None:
        return Slots(advance_rows(rules, table, rows, *get_logits(0)), None)
    return Slots(verify_draft_tokens(rules, table, rows, get_logits, draft), None)


def _choose_in_blocks(
    rules: Rules, table: TokenTable, slots: Slots, logits: list[Array], draft: DraftTokens | None
) -> Slots:
    """Visits only the running rows, a block at a time, so that a block's logits stay in the CPU's cache."""
    running, beams = slots.progress.running, rules.beams
    block_rows = min(len(running) // 8, _MAX_SAMPLER_BLOCK_ROWS)
    block_size = beams * math.gcd(len(running) // beams, 1 << (max(block_rows // beams, 1).bit_length() - 1))
    blocks = jnp.argsort(~running, stable=True).reshape(-1, block_size)

    def choose_in_block(number: Int[Array, ""], slots: Slots) -> Slots:
        chosen = _choose_tokens(rules, table, slots, logits, draft, blocks[number])
        return jax.tree.map(
            lambda old, new: old.at[blocks[number]].set(new, unique_indices=True), slots, chosen
        )

    return jax.lax.fori_loop(0, -(-running.sum() // block_size), choose_in_block, slots)


def _run_draft_model(
    model: Drafted, config: StepConfig, rows: Rows, tokens: Tokens, cache: Cache
) -> tuple[DraftTokens, Cache]:
    """The draft model decodes under the same rules and random draws, so it often makes the same choices."""
    mesh, layout = cache.mesh, config.get_layout(cache.mesh)

    def draft_next_token(carry: tuple[Rows, Cache], _: None) -> tuple[tuple[Rows, Cache], Array]:
        rows, cache = carry
        progress = rows.progress
        last_tokens = tokens.replace(
            ids=progress.get_history(config.table).last,
            positions=jnp.where(progress.running, progress.length - 1, -1),
        )
        hidden, cache = model.run_draft(constrain(last_tokens, mesh, "tokens"), cache)
        logits = _resize_logits(compute_logits(model.draft, hidden), config.table)
        rows = _shard_by_row(advance_rows, config, mesh, rows, logits)
        return (rows, cache), jnp.maximum(rows.progress.get_history(config.table).last, 0)

    # The extra pass stores the last draft token in the draft model's cache.
    own_cache = cache.map_tables(lambda table: layout.select(table, 0))
    (_, own_cache), draft = jax.lax.scan(draft_next_token, (rows, own_cache), length=config.draft_count + 1)
    return draft[:-1].T, cache.replace(layers=own_cache.layers)


def _resize_logits(logits: Logits, table: TokenTable) -> Logits:
    """Models with one tokenizer can pad its vocabulary differently."""
    logits = logits[:, : len(table.sizes)]
    return jnp.pad(logits, ((0, 0), (0, len(table.sizes) - logits.shape[1])), constant_values=-jnp.inf)


def scan_steps(
    model: Model,
    state: State,
    config: StepConfig,
    exit_row_count: Int[Array, ""] | int = 0,
    max_new_tokens: Int[Array, ""] | int = CHUNK_STEPS,
) -> State:
    """Steps with no call to the host, until a row has `max_new_tokens` more or only `exit_row_count` run."""
    start_lengths = state.slots.progress.length

    def step_if_needed(state: State, _: None) -> tuple[State, None]:
        progress = state.slots.progress
        is_needed = (progress.running.sum() > exit_row_count) & (
            (progress.length - start_lengths).max() < max_new_tokens
        )
        return jax.lax.cond(
            is_needed, lambda state: step(model, state, config), lambda state: state, state
        ), None

    slots, caches = jax.lax.scan(step_if_needed, state, length=CHUNK_STEPS)[0]
    return State(constrain(slots, state.cache.mesh, "rows"), tuple(map(Cache.constrain_layers, caches)))


def run_forward(model: Model, cache: Cache, tokens: Tokens) -> tuple[Any, Cache]:
    """Stores `tokens`, and returns their hidden states."""
    hidden, cache = model(constrain(tokens, cache.mesh, "tokens"), cache)
    return hidden, cache.constrain_layers()


def prefill(model: Model, cache: Cache, tokens: Tokens) -> Cache:
    """Stores prompt tokens. A row's last one is left to `step`, so no logits are computed here."""
    return run_forward(model, cache, tokens)[1]


def compute_logits(model: Model, hidden: Any) -> Logits:
    """Returns the model's logits, with -inf for the padding that its head adds to the vocabulary."""
    # The barrier keeps the CPU from fusing a softmax into XLA's matmul, which makes that far slower.
    spec, logits = model.spec, jax.lax.optimization_barrier(model.logits(hidden).astype(jnp.float32))
    if spec.logit_count == spec.vocab_size:
        return logits
    return jnp.where(jnp.arange(spec.logit_count) < spec.vocab_size, logits, -jnp.inf)
