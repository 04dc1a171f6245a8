"""Splits a model into its weights, a flat mapping of arrays, and everything else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax

from jaxgen.errors import JaxgenError
from jaxgen.models.protocol import Model

type Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class GraphDefinition:
    structure: Any
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def from_model(cls, model: Model) -> Self:
        leaves, structure = jax.tree.flatten_with_path(model)
        names = (
            jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
            for path, _ in leaves
        )
        return cls(structure, tuple(names), tuple(leaf.shape for _, leaf in leaves))

    def extract_weights(self, model: Model) -> Weights:
        return dict(zip(self.names, jax.tree.leaves(model), strict=True))

    def build_model(self, weights: Mapping[str, jax.Array]) -> Model:
        if mismatches := weights.keys() ^ set(self.names):
            name = min(mismatches)
            raise JaxgenError(f"The weights {'hold an unknown' if name in weights else 'lack'} `{name}`.")
        for name, shape in zip(self.names, self.shapes, strict=True):
            if weights[name].shape != shape:
                raise JaxgenError(
                    f"The weight `{name}` has shape {weights[name].shape}, but the model's has {shape}."
                )
        return self.structure.unflatten(weights[name] for name in self.names)
