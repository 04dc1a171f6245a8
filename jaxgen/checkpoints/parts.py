"""Maps a model's parameters to the checkpoint tensors, or parts of tensors, that they are made of."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxgen.checkpoints.formats.matrix import QuantisedMatrix, Tensor
from jaxgen.checkpoints.tensors import LowRankUpdate
from jaxgen.errors import JaxgenError
from jaxgen.models.layers import FUSED
from jaxgen.models.parameters import get_named_parameters
from jaxgen.models.sources import Source, Sources
from jaxgen.models.transformer import Transformer

EMBEDDING_PATH, HEAD_PATH = "embedding.weight", "head.weight"
_LAYER_INDEX = re.compile(r"\d+")


@dataclass(frozen=True)
class Part:
    """A stored tensor, or a range of its outputs, viewed as [outputs, *inputs]."""

    names: tuple[str, ...]  # The names that checkpoints give the tensor.
    name: str  # The one to save it under.
    tensor: Tensor | None  # None stands for zeros.
    stored_shape: tuple[int, ...]
    transposed: bool = False
    output_range: range | None = None  # None stands for all.
    update: LowRankUpdate | None = None
    expert: int | None = None  # The index of `tensor` in the stored one, which stacks `expert_count` of them.
    expert_count: int | None = None

    @property
    def outputs(self) -> range:
        return self.output_range or range(self.stored_shape[-1 if self.transposed else 0])

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.stored_shape[:: -1 if self.transposed else 1][1:]

    def has_same_source(self, other: "Part") -> bool:
        return self.tensor == other.tensor and self.update is other.update

    def with_tensor(self, tensor: Tensor) -> "Part":
        if self.transposed and isinstance(tensor, QuantisedMatrix):
            tensor = tensor.transpose()
        expert_count = None
        if self.expert is not None:
            if len(tensor.shape) < 2 or self.expert >= (expert_count := tensor.shape[0]):
                raise JaxgenError(
                    f"The tensor `{tensor.name}` has shape {list(tensor.shape)}, "
                    f"so it lacks expert {self.expert}, which the config requires."
                )
            tensor = tensor.select(self.expert)
        return dataclasses.replace(
            self, tensor=tensor, stored_shape=tensor.shape or (1,), expert_count=expert_count
        )


type Parts = dict[str, list[Part]]  # By parameter path. Several are concatenated along the FUSED axis.


class Region(NamedTuple):
    """The values that the tensor of `part` has at `stored_index`, and a parameter's shard has in `view`."""

    part: Part
    stored_index: tuple[slice, ...]
    view: np.ndarray


def find_parts(
    model: Transformer, sources: Sources, tensors: Mapping[str, Tensor], *, is_tied: bool
) -> Parts:
    """The result has a head even if `model` ties it, since a checkpoint or an adapter may untie it.

    If `is_tied`, either of the embedding and the head stands in for the other where that is not stored.
    """
    shapes = {path: parameter.shape for path, parameter in get_named_parameters(model).items()}
    shapes.setdefault(HEAD_PATH, shapes[EMBEDDING_PATH])
    sources = {"head": sources["embedding"]} | sources
    is_tied = is_tied or sources["head"][0].optional
    fallbacks = {HEAD_PATH: "embedding", EMBEDDING_PATH: "head"} if is_tied else {}

    def find_part(path: str, source: Source, source_count: int) -> Part:
        if source.alternative and not any(name in tensors for name in list_names(source, path)):
            is_stored = any(name in tensors for name in list_names(source.alternative, path))
            source = source.alternative if is_stored else source
        names = list_names(source, path)
        name = next((name for name in names if name in tensors), None)
        fallback_names = list_names(sources[fallbacks[path]][0], path) if path in fallbacks else ()
        part = Part(
            names, name or names[0], None, (), source.transposed, source.outputs, expert=source.expert
        )
        if stored_name := name or next((name for name in fallback_names if name in tensors), None):
            return part.with_tensor(tensors[stored_name])
        if source.optional and path.endswith(".bias"):
            return dataclasses.replace(part, stored_shape=(math.prod(shapes[path]) // source_count,))
        if source.optional and source.bare:
            return dataclasses.replace(part, stored_shape=(1, model.arch.vocab_size))
        raise JaxgenError(f"The checkpoint has no tensor `{names[0]}`, which its config requires.")

    parts = {}
    for path in shapes:
        module_sources = get_sources(sources, path)
        parts[path] = [find_part(path, source, len(module_sources)) for source in module_sources]
    return parts


def get_sources(sources: Sources, path: str) -> list[Source]:
    return sources[_LAYER_INDEX.sub("{}", path.rpartition(".")[0])]


def list_names(source: Source, path: str) -> tuple[str, ...]:
    module, _, kind = path.rpartition(".")
    suffix, layer_indices = "" if source.bare else f".{kind}", _LAYER_INDEX.findall(module)
    if source.expert is not None:
        suffix = "_bias" if kind == "bias" else ""
    names = [name.format(*layer_indices) + suffix for name in (source.name, *source.aliases)]
    # A checkpoint of the base model, without a head, lacks the first component of each name.
    return tuple(dict.fromkeys(form for name in names for form in (name, name.partition(".")[2])))


def list_regions(
    parameter: nnx.Param, parts: Sequence[Part], shard: np.ndarray, index: tuple[slice, ...]
) -> Iterator[Region]:
    """Divides `shard`, which is `parameter[index]`, into runs of outputs that are adjacent in one tensor.

    `index` may split any number of axes. No region covers the padding of a vocabulary.
    """
    output_rank = len(parameter.shape) - len(parts[0].input_shape)
    output_shape = parameter.shape[:output_rank]
    # Number the outputs of all parts consecutively, and lay those numbers out as the parameter is.
    offsets = np.cumsum([0, *(len(part.outputs) for part in parts)])
    axis = parameter.axes.index(FUSED) if FUSED in parameter.axes else 0
    part_shape = (*output_shape[:axis], -1, *output_shape[axis + 1 :])
    numbers_by_part = np.split(np.arange(math.prod(output_shape)), offsets[1:-1])
    numbers = np.concatenate([numbers.reshape(part_shape) for numbers in numbers_by_part], axis)
    numbers = numbers[index[:output_rank]].ravel()

    part_indices = np.searchsorted(offsets, numbers, side="right") - 1
    breaks = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(part_indices) != 0)) + 1
    rows = shard.reshape(len(numbers), *shard.shape[output_rank:])
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(numbers)]):
        if (part_index := part_indices[start]) < len(parts):
            part = parts[part_index]
            outputs = part.outputs[numbers[start] - offsets[part_index] :][: stop - start]
            stored_index = (slice(outputs.start, outputs[-1] + 1, outputs.step), *index[output_rank:])
            if part.transposed:
                yield Region(part, stored_index[::-1], rows[start:stop].T)
            else:
                yield Region(part, stored_index, rows[start:stop])
