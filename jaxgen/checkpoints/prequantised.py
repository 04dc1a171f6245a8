"""Decides which parameters of a quantised checkpoint stay quantised, and describes them as `Quantised`."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxgen.checkpoints.formats.interface import Format, Scheme
from jaxgen.checkpoints.formats.matrix import MatrixField, QuantisedMatrix
from jaxgen.checkpoints.parts import EMBEDDING_PATH, HEAD_PATH, Part, Parts, get_sources, list_names
from jaxgen.checkpoints.quantised import is_quantisable
from jaxgen.checkpoints.streaming import Target, stream_parameters
from jaxgen.errors import JaxgenError
from jaxgen.kernels.quantised import CODES_PER_WORD, PACKED_DTYPES, Quantised
from jaxgen.models.parameters import get_named_parameters
from jaxgen.models.sources import Source, Sources
from jaxgen.models.transformer import Transformer
from jaxgen.sharding import count_shards, put, sharding


def predict_schemes(model: Transformer, sources: Sources, format: Format | None) -> dict[str, Scheme]:
    """Returns the scheme of each parameter that stays quantised, from the config alone."""
    if format is None:
        return {}

    sources = {"head": sources["embedding"]} | sources

    def predict_scheme(path: str, source: Source) -> Scheme | None:
        class_name = "Embedding" if path == EMBEDDING_PATH else "Linear"
        modules = [name.removesuffix(".weight") for name in list_names(source, path) if name != "weight"]
        if any(format.is_ignored(module, class_name) for module in modules):
            return None
        return next(filter(None, (format.get_scheme(module, class_name) for module in modules)), None)

    return _choose_schemes(
        model, lambda path: {predict_scheme(path, source) for source in get_sources(sources, path)}
    )


def find_schemes(model: Transformer, parts: Parts) -> dict[str, Scheme]:
    """Returns the scheme of each parameter that stays quantised, from the stored tensors."""

    def list_schemes(path: str) -> set[Scheme | None]:
        matrices = [part.tensor for part in parts[path] if isinstance(part.tensor, QuantisedMatrix)]
        if len(matrices) < len(parts[path]):
            return {None}
        # One matmul reorders its inputs once. GPTQ gives one order to projections that share their inputs.
        orders = {
            np.asarray(matrix.input_order).tobytes() for matrix in matrices if matrix.scheme.has_input_order
        }
        return {matrix.scheme for matrix in matrices} if len(orders) <= 1 else {None}

    return _choose_schemes(model, list_schemes)


def _choose_schemes(
    model: Transformer, list_schemes: Callable[[str], set[Scheme | None]]
) -> dict[str, Scheme]:
    """Matrices that are fused, or are one layer's experts, stay quantised only if they share a scheme."""
    groups = defaultdict(list)
    for path, parameter in get_named_parameters(model).items():
        # A shared embedding is compared with its copies as plain values.
        is_shared = path in (EMBEDDING_PATH, HEAD_PATH) and (model.arch.tied_head or model.arch.encoder)
        if is_quantisable(path, parameter) and not is_shared:
            is_expert = "experts" in parameter.axes
            groups[path.rsplit(".", 2)[0] if is_expert else path, is_expert].append(path)

    result: dict[str, Scheme] = {}
    for (name, is_expert), paths in groups.items():
        scheme, *others = set().union(*map(list_schemes, paths))
        if scheme and not others:
            if is_expert and scheme.has_input_order:
                raise JaxgenError(
                    f"`{name}` is quantised in activation order (`desc_act` or `actorder`), "
                    "which is not supported for a mixture of experts."
                )
            result |= dict.fromkeys(paths, scheme)
    return result


def describe_quantised(path: str, parameter: nnx.Param, scheme: Scheme, mesh: AbstractMesh) -> Quantised:
    """Returns shapes with shardings. Groups shrink as far as needed to tile each device's inputs."""
    *output_shape, input_count = parameter.shape
    shard_count = count_shards(mesh, parameter.axes[-1])
    packing = CODES_PER_WORD if scheme.value_dtype in PACKED_DTYPES else 1
    if input_count % (packing * shard_count):
        raise JaxgenError(
            f"`{path}` has 4-bit weights, so each device needs a multiple of {packing} of its {input_count} "
            f"inputs, but `mesh.tensor` splits them {shard_count} ways."
        )
    group_count = input_count // math.gcd(scheme.group_size or 0, input_count // shard_count)

    input_order: Any = jax.ShapeDtypeStruct((input_count,), np.int32)

    def describe(dtype: DTypeLike, column_count: int) -> Any:
        return put(jax.ShapeDtypeStruct((*output_shape, column_count), dtype), mesh, *parameter.axes)

    return Quantised(
        describe(scheme.value_dtype, input_count // packing),
        describe(scheme.scale_dtype, group_count),
        describe(np.int8, group_count) if scheme.has_zero_points else None,
        put(input_order, mesh) if scheme.has_input_order else None,
        compute_dtype=np.dtype(parameter.dtype),
    )


def stream_quantised(
    parameters: Mapping[str, nnx.Param], parts: Parts, schemes: Mapping[str, Scheme], mesh: Mesh
) -> dict[str, Quantised]:
    """Streams each field of each `Quantised` to its shards, as a parameter of its own."""
    weights = {
        path: describe_quantised(path, parameters[path], scheme, mesh.abstract_mesh)
        for path, scheme in schemes.items()
    }

    def create_target(path: str, name: str) -> Target:
        shape, axes = getattr(weights[path], name), parameters[path].axes
        fields = [
            dataclasses.replace(part, transposed=False, expert=None).with_tensor(
                MatrixField(_get_matrix(part), name, weights[path].group_size, shape.shape[-1])  # type: ignore[arg-type]
            )
            for part in parts[path]
        ]
        return nnx.Param(shape, axes=axes), fields, sharding(mesh, *axes)

    targets = {
        f"{path}.{name}": create_target(path, name) for path in schemes for name in schemes[path].field_names
    }
    arrays = dict(stream_parameters(targets))
    return {
        path: weight.replace(
            **{name: arrays[f"{path}.{name}"] for name in schemes[path].field_names},
            input_order=put(_get_matrix(parts[path][0]).input_order, mesh),
        )
        for path, weight in weights.items()
    }


def _get_matrix(part: Part) -> QuantisedMatrix:
    assert isinstance(part.tensor, QuantisedMatrix)
    return part.tensor
