"""The transforms that a batch runs with, in their order.

Every transform that a module of this package defines is built in, so a new rule needs no registration.
"""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from flax import struct
from jax.sharding import Mesh

from jaxgen.errors import JaxgenError
from jaxgen.transforms.base import ModelTransform, Request, Stage, Transform, static
from jaxgen.transforms.beams import BeamSearch
from jaxgen.transforms.logprobs import LogprobRecorder
from jaxgen.transforms.sampling import Greedy, Sampler


def _find_built_in_transforms() -> Iterator[type[Transform]]:
    for entry in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for name, value in vars(importlib.import_module(entry.name)).copy().items():
            is_public_class = isinstance(value, type) and value.__module__ == entry.name and name[0] != "_"
            if is_public_class and Transform in value.__mro__[1:] and not issubclass(value, Greedy):
                yield value


_BUILT_IN = sorted(_find_built_in_transforms(), key=lambda kind: kind.stage)
_FIRST_MASK_INDEX = sum(kind.stage < Stage.MASK for kind in _BUILT_IN)
_MODEL_TRANSFORMS = {key: kind for key, kind in enumerate(_BUILT_IN) if issubclass(kind, ModelTransform)}


class Rules(struct.PyTreeNode):
    """Its structure keys a compiled program. Option values do not: they are in the rows' states."""

    built_in: tuple[Transform | None, ...] = (None,) * len(_BUILT_IN)
    user_transforms: tuple[Transform, ...] = ()
    selector: Greedy = struct.field(default_factory=Greedy)
    notes: LogprobRecorder = struct.field(default_factory=LogprobRecorder)
    embed: int = static(0)  # The width of prompts' embeddings, if any prompt has them.
    model_indices: tuple[int, ...] = static(())  # For each user's transform. See `detach_models`.

    @classmethod
    def from_user_transforms(cls, transforms: Sequence[Transform]) -> Self:
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise JaxgenError(f"`transforms` must hold instances of jaxgen.Transform, not {transform!r}.")
            transform.validate()
        return cls(user_transforms=tuple(transforms), model_indices=(0,) * len(transforms))

    def detach_models(self, own_model: object) -> tuple[Self, list[Any]]:
        """Returns the rules with indices in place of models, and the models. `own_model` is the first.

        A program's key then keeps no model's weights alive, and serves any model of the same shape.
        """
        transforms, indices, models = list(self.user_transforms), list(self.model_indices), {own_model: 0}
        for index, transform in enumerate(transforms):
            if isinstance(transform, ModelTransform) and transform.model is not None:
                indices[index] = models.setdefault(transform.model, len(models))
                transforms[index] = transform.replace(model=None)
        return self.replace(user_transforms=tuple(transforms), model_indices=tuple(indices)), list(models)

    @property
    def model_transforms(self) -> dict[int, ModelTransform]:
        """In order, each by a key that stays the same when the rules are extended."""
        entries = enumerate((*self.built_in, *self.user_transforms))
        return {key: transform for key, transform in entries if isinstance(transform, ModelTransform)}

    @property
    def sequence_models(self) -> tuple[int, ...]:
        """The model index of a row's own sequence, and then of each of `model_transforms`."""
        indices = (0,) * len(_BUILT_IN) + self.model_indices
        return (0, *(indices[key] for key in self.model_transforms))

    @property
    def internal_reports(self) -> set[str]:
        return {name for transform in self.transforms for name in transform.internal_reports}

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The user's transforms come after the penalties, so that no mask is ever undone."""
        penalties, masks = self.built_in[:_FIRST_MASK_INDEX], self.built_in[_FIRST_MASK_INDEX:]
        ordered = (*penalties, *self.user_transforms, *masks, self.selector)
        return tuple(transform for transform in ordered if transform is not None)

    @property
    def beams(self) -> int:
        return self.selector.beams if isinstance(self.selector, BeamSearch) else 1

    def load_tables(self, requests: Sequence[Request], mesh: Mesh) -> Self:
        return self.replace(
            built_in=tuple(transform and transform.load_tables(requests, mesh) for transform in self.built_in)
        )

    def extend_for(self, request: Request) -> Self:
        """Returns these rules with capacity for `request`, whose `num_beams` must equal the others'."""
        embeddings = request.prompt.embeddings
        return self.replace(
            built_in=tuple(
                _merge_capacities(current, kind.create_for(request))
                for kind, current in zip(_BUILT_IN, self.built_in, strict=True)
            ),
            selector=_merge_capacities(
                self.selector, BeamSearch.create_for(request) or Sampler.create_for(request)
            ),
            notes=_merge_capacities(self.notes, LogprobRecorder.create_for(request)),
            embed=self.embed if embeddings is None else embeddings.shape[1],
        )


def create_model_transforms(request: Request) -> dict[int, ModelTransform]:
    """Returns the built-in ones that `request` turns on, by their keys in `Rules.model_transforms`."""
    return {key: rule for key, kind in _MODEL_TRANSFORMS.items() if (rule := kind.create_for(request))}


def _merge_capacities(current: Any, needed: Any) -> Any:
    """Returns `current` with the larger of each capacity, and keeps any tables."""
    if needed is None or type(current) is not type(needed):
        return current if needed is None else needed
    grown = {
        name: size
        for name, size in vars(needed).items()
        if size is not None and size > getattr(current, name)
    }
    return current.replace(**grown) if grown else current
