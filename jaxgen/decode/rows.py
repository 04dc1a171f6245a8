"""The state of running rows: how it starts, and how a token is sampled and appended. It is rule-agnostic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxgen.decode.auxiliary import AuxiliaryPrompts
from jaxgen.errors import JaxgenError
from jaxgen.transforms.base import Finish, History, Logits, ModelTransform, PerRow, TokenTable
from jaxgen.transforms.rules import Rules
from jaxgen.transforms.sampling import Pick

type Embeddings = Float[Array, "prompts length embed"] | None


class Prompts(NamedTuple):
    """Rows to start. One that has run before holds the tokens that it generated after its prompt."""

    tokens: Int[Array, "rows buffer"]
    prompt_length: Int[Array, "rows"]  # 0 leaves the slot empty.
    length: Int[Array, "rows"]
    healing_byte_count: Int[Array, "rows"]
    pending_count: Int[Array, "rows"]  # Tokens of the prompt that the model has yet to choose.
    last_embedding: Float[Array, "rows embed"] | None
    options: tuple[PerRow, ...]  # One entry for each transform.
    auxiliaries: tuple[AuxiliaryPrompts, ...]  # One entry for each `ModelTransform`.

    @property
    def sequence_lengths(self) -> list[Int[Array, "rows"]]:
        return [self.length, *(auxiliary.length for auxiliary in self.auxiliaries)]


class Progress(struct.PyTreeNode):
    """All that the host reads of the rows. It stops changing when a row ends."""

    tokens: Int[Array, "rows buffer"]
    length: Int[Array, "rows"]
    prompt_length: Int[Array, "rows"]
    healing_byte_count: Int[Array, "rows"]
    finish: Int[Array, "rows"]
    reports: dict[str, Array]
    notes: dict[str, Array]  # Each is [rows, buffer, ...], with an entry at each token that was chosen.

    @property
    def running(self) -> Bool[Array, "rows"]:
        return self.finish == Finish.RUNNING

    def get_history(self, table: TokenTable) -> History:
        return History(self.tokens, self.length, self.prompt_length, self.healing_byte_count, table)


class Rows(struct.PyTreeNode):
    progress: Progress
    states: tuple[PerRow, ...]
    last_embedding: Float[Array, "rows embed"] | None
    auxiliaries: tuple[AuxiliaryPrompts, ...]


def start_rows(rules: Rules, table: TokenTable, prompts: Prompts) -> Rows:
    """Starts every transform from the prompts, then replays any tokens that the rows generated before."""
    length = prompts.prompt_length
    history = History(
        prompts.tokens, length, length + prompts.pending_count, prompts.healing_byte_count, table
    )
    states = tuple(
        t.start(options, history) for t, options in zip(rules.transforms, prompts.options, strict=True)
    )
    finish = jnp.where(length > 0, Finish.RUNNING, Finish.LENGTH).astype(jnp.int32)
    notes = rules.notes.create_buffers(prompts.tokens.shape)
    progress = Progress(
        prompts.tokens,
        length,
        history.prompt_length,
        prompts.healing_byte_count,
        finish,
        _collect_reports(rules, states),
        notes,
    )

    def needs_replay(rows: Rows) -> Bool[Array, "rows"]:
        return rows.progress.running & (rows.progress.length < prompts.length)

    def replay(rows: Rows) -> Rows:
        token = jnp.take_along_axis(prompts.tokens, rows.progress.length[:, None], axis=1, mode="clip")[:, 0]
        return select_rows(
            needs_replay(rows), append_tokens(rules, table, rows, Pick(token, needs_replay(rows)), {}), rows
        )

    started = Rows(progress, states, prompts.last_embedding, prompts.auxiliaries)
    return jax.lax.while_loop(lambda rows: needs_replay(rows).any(), replay, started)


def apply_transforms(
    rules: Rules, table: TokenTable, rows: Rows, logits: Logits, *other_logits: Logits
) -> Logits:
    """`other_logits` are those of the auxiliary sequences. A draft model's steps have none."""
    history, pairs = rows.progress.get_history(table), list(zip(rules.transforms, rows.states, strict=True))
    model_pairs = ((transform, state) for transform, state in pairs if isinstance(transform, ModelTransform))
    for (model_transform, state), other in zip(model_pairs, other_logits, strict=False):
        logits = model_transform.combine_logits(state, logits, other, history)
    for transform, state in pairs:
        logits = transform.apply(state, logits, history)
    return jnp.where(table.sizes > 0, logits, -jnp.inf)


def advance_rows(rules: Rules, table: TokenTable, rows: Rows, logits: Logits, *other_logits: Logits) -> Rows:
    """Picks each row's next token from the model's logits, and appends it."""
    final, state = apply_transforms(rules, table, rows, logits, *other_logits), rows.states[-1]
    picked = rules.selector.pick(state, final, rows.progress.get_history(table))
    notes = rules.notes.record_logprobs(jax.nn.log_softmax(logits), jnp.arange(len(logits)), picked.token)
    if rules.notes.sampler:
        notes["sampler_logprobs"] = rules.selector.logprob(state, final, picked.token)
    return append_tokens(rules, table, rows, picked, notes)


def append_tokens(rules: Rules, table: TokenTable, rows: Rows, picked: Pick, notes: dict[str, Array]) -> Rows:
    """Appends a token to each running row, and updates the finish reasons."""
    progress, token = rows.progress, picked.token
    before = progress.get_history(table)
    states = tuple(
        t.update(state, token, before) for t, state in zip(rules.transforms, rows.states, strict=True)
    )
    grows = progress.running & picked.valid
    index = jnp.arange(len(token)), jnp.where(grows, progress.length, progress.tokens.shape[1])
    history = before.append_token(token, grows)
    after = progress.replace(
        tokens=history.tokens,
        length=history.length,
        prompt_length=history.prompt_length,
        healing_byte_count=history.healing_byte_count,
        reports=select_rows(grows, _collect_reports(rules, states), progress.reports),
        notes=progress.notes
        | {name: progress.notes[name].at[index].set(new, mode="drop") for name, new in notes.items()},
    )
    finish = jnp.where(picked.valid, Finish.RUNNING, Finish.ERROR).astype(jnp.int32)
    for transform, state in zip(rules.transforms, states, strict=True):
        finish = jnp.maximum(finish, transform.finished(state, history) * int(transform.reason))
    # The states of ended rows keep changing. Nothing reads them, and freezing them would copy them.
    return rows.replace(
        progress=after.replace(finish=jnp.where(progress.running, finish, progress.finish)), states=states
    )


def select_rows[T](mask: Bool[Array, "rows"], on_true: T, on_false: T) -> T:
    """`jnp.where` along the row axis of every leaf."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), on_true, on_false
    )


def take_rows[T](tree: T, rows: Int[Array, "rows"] | slice | int) -> T:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def find_leaders(arrays: object, group_count: int) -> Int[Array, "rows"]:
    """Returns, for each row, the first of the adjacent rows on its group that equal it in all `arrays`."""
    leaves = jax.tree.leaves(arrays)
    index = jnp.arange(len(leaves[0]))
    repeats_previous = index % (len(index) // group_count) > 0
    for leaf in leaves:
        repeats_previous &= (leaf == jnp.roll(leaf, 1, axis=0)).reshape(len(index), -1).all(axis=1)
    return jax.lax.cummax(jnp.where(repeats_previous, 0, index))


def _collect_reports(rules: Rules, states: tuple[PerRow, ...]) -> dict[str, Array]:
    reports: dict[str, Array] = {}
    for transform, state in zip(rules.transforms, states, strict=True):
        report = transform.report(state)
        if taken := report.keys() & {*reports, *rules.internal_reports} - {*transform.internal_reports}:
            raise JaxgenError(
                f"{type(transform).__name__} reports `{min(taken)}`, as another rule does. Use another name."
            )
        reports |= report
    return reports
