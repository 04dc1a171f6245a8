"""The sequences of a row: its own, and an auxiliary one for each `ModelTransform`.

An auxiliary sequence is another prompt, followed by the row's new tokens. Sequences on the same model run in
one forward pass: in each attention group, their rows follow one another in the tokens and the block table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jaxgen.cache.tokens import Tokens
from jaxgen.decode.graph_definition import GraphDefinition, Weights
from jaxgen.kernels.interface import Kernels
from jaxgen.models.protocol import Model


class AuxiliaryPrompts(NamedTuple):
    """What the decode step needs of the prompts of one transform's auxiliary sequences."""

    length: Int[Array, "rows"]  # 0 for a row that has no such sequence.
    replaced_length: Int[Array, "rows"]  # Of the row's own prompt.
    last_token: Int[Array, "rows"]

    @property
    def offset(self) -> Int[Array, "rows"]:
        """A new token's position in the auxiliary sequence, minus that in the row."""
        return self.length - self.replaced_length

    def convert_tokens(self, tokens: Tokens) -> Tokens:
        """Returns the last token of each auxiliary sequence, given that of each row."""
        return tokens.replace(
            ids=jnp.where(tokens.positions < self.replaced_length, self.last_token, tokens.ids),
            positions=jnp.where(
                (tokens.positions >= 0) & (self.length > 0), tokens.positions + self.offset, -1
            ),
            lengths=tokens.positions + 1 + self.offset,
        )


class SecondModel(struct.PyTreeNode):
    """A transform's model, in a form that is cheap to flatten for each call of a program."""

    weights: Weights
    graph_definition: GraphDefinition = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)

    def build_model(self) -> Model:
        return self.graph_definition.build_model(self.weights)


class SequenceLayout(NamedTuple):
    """Converts between pytrees for each sequence and pytrees for each model."""

    model_indices: tuple[int, ...]  # By sequence. The row's own is first, and its model is 0.
    group_count: int

    def join[T](self, by_sequence: Sequence[T]) -> list[T]:
        def concatenate(*arrays: Array) -> Array:
            by_group = [array.reshape(self.group_count, -1, *array.shape[1:]) for array in arrays]
            return jax.lax.collapse(jnp.concatenate(by_group, axis=1), 0, 2)

        return [
            jax.tree.map(concatenate, *trees) if len(trees) > 1 else trees[0]
            for trees in group_by_model(by_sequence, self.model_indices)
        ]

    def select[T](self, joined: T, sequence: int) -> T:
        """Returns one sequence's part of its model's pytree."""
        model_index = self.model_indices[sequence]
        count, index = self.model_indices.count(model_index), self.model_indices[:sequence].count(model_index)

        def select_rows(array: Array) -> Array:
            by_sequence = array.reshape(self.group_count, count, -1, *array.shape[1:])
            return jax.lax.collapse(by_sequence[:, index], 0, 2)

        return jax.tree.map(select_rows, joined) if count > 1 else joined


def group_by_model[T](by_sequence: Sequence[T], model_indices: Sequence[int]) -> list[list[T]]:
    groups: list[list[T]] = [[] for _ in range(max(model_indices) + 1)]
    for model_index, item in zip(model_indices, by_sequence, strict=True):
        groups[model_index].append(item)
    return groups
