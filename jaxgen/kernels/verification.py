"""Checks an accelerator's kernels against XLA on random inputs, before a model runs on them."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxgen.cache.paged import Cache, count_pages
from jaxgen.cache.spec import FP8, ModelSpec
from jaxgen.cache.tokens import Tokens
from jaxgen.errors import get_first_line
from jaxgen.kernels.attend import compute_attention, create_zeroed_layers, route
from jaxgen.kernels.grouped_matmul import XlaGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertWeight, GroupedMatmul
from jaxgen.kernels.interface import Kernels, PagedAttention
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.operands import Heads, Scoring
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.quantised import Quantised, quantise
from jaxgen.kernels.selection import KernelChoice
from jaxgen.sharding import count_shards, to_host

_TRIAL_LENGTHS = (3, 0, 61, 0, 0, 0, 0, 440)  # Of each group's rows. With 8 of padding they make 512.
_TRIAL_TOKENS, _TRIAL_EXPERTS, _TRIAL_WIDTH = 200, 4, 1024
_ATTENTION_TOLERANCE = 0.05  # Between bfloat16's rounding and the effect of one wrong key in a short row.
_MATMUL_TOLERANCE = 0.2  # Outputs have unit variance. Rounding stays below 0.05, and a wrong row exceeds 1.


def verify_kernels(choice: KernelChoice, spec: ModelSpec, mesh: Mesh) -> Kernels:
    """Returns the kernels to run, and logs each fallback of attention or experts."""
    (_, attention, grouped_matmul), is_accelerator = choice.kernels, mesh.devices.flat[0].platform != "cpu"
    if is_accelerator and "paged_attention" not in choice.fallback_reasons:
        reason = find_attention_mismatch(attention, spec, mesh)
        choice = choice.replace_backend(
            "paged_attention", XlaPagedAttention() if reason else attention, reason
        )
    if is_accelerator and grouped_matmul and "grouped_matmul" not in choice.fallback_reasons:
        reason = find_grouped_matmul_mismatch(grouped_matmul)
        choice = choice.replace_backend(
            "grouped_matmul", XlaGroupedMatmul() if reason else grouped_matmul, reason
        )
    for operation in ("paged_attention", "grouped_matmul"):
        if reason := choice.fallback_reasons.get(operation):
            logging.getLogger("jaxgen").warning("%s falls back to XLA, because %s.", operation, reason)
    return choice.kernels


@functools.cache
def find_attention_mismatch(backend: PagedAttention, spec: ModelSpec, mesh: Mesh) -> str | None:
    """Runs one trial for each distinct shape of heads."""
    layers = {(layer.kv_heads, layer.heads, layer.head_dim): layer for layer in spec.attention_specs}
    for layer in layers.values():
        try:
            actual, expected = (
                to_host(_run_attention_trial(candidate, layer, mesh), mesh)
                for candidate in (backend, XlaPagedAttention())
            )
        except Exception as error:  # Compilers and drivers raise many types.
            return f"{backend.name} failed: {get_first_line(error)}"
        if (
            not (difference := np.abs(actual - expected).max()) < _ATTENTION_TOLERANCE
        ):  # NaN is a mismatch too.
            return f"{backend.name} differs from it by {difference:.2g}"
    return None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_attention_trial(backend: PagedAttention, spec: ModelSpec, mesh: Mesh) -> Array:
    """Runs a ragged prefill and then a decode step, on random heads."""
    group_count, lengths = count_shards(mesh, "pages"), np.array(_TRIAL_LENGTHS)
    row_count, width = len(lengths), count_pages(max(lengths) + 1, backend.page_size)
    table = np.tile(np.arange(row_count * width)[::-1].reshape(row_count, width), (group_count, 1))
    prefill_positions = np.pad(np.concatenate(list(map(np.arange, lengths))), (0, 8), constant_values=-1)
    prefill_rows = np.pad(np.repeat(np.arange(row_count), lengths), (0, 8))
    part_count = (spec.heads or spec.kv_heads) // spec.kv_heads + 2
    sinks = jnp.ones((spec.kv_heads, part_count - 2)) if spec.has_sinks else None

    (pages,), outputs = create_zeroed_layers(spec, row_count * width, mesh, backend), []
    for local_positions, rows in (
        (prefill_positions, prefill_rows),
        (np.where(lengths > 0, lengths, -1), None),
    ):
        positions = jnp.tile(local_positions, group_count)
        tokens = Tokens(positions, positions, None if rows is None else jnp.tile(rows, group_count))
        heads = jax.random.normal(
            jax.random.key(0), (len(positions), spec.kv_heads, part_count, spec.head_dim)
        )
        cache = Cache((pages,), jnp.asarray(table), mesh, Kernels(XlaMatmul(), backend))
        attended, pages = compute_attention(
            Heads(heads, sinks=sinks), pages, route(tokens, cache), Scoring(spec.head_dim**-0.5)
        )
        outputs.append(jnp.where(positions[:, None, None, None] >= 0, attended, 0))
    return jnp.concatenate(outputs)


@functools.cache
def find_grouped_matmul_mismatch(backend: GroupedMatmul) -> str | None:
    try:
        difference = float(_measure_difference(backend))
    except Exception as error:  # Compilers and drivers raise many types.
        return f"{backend.name} failed: {get_first_line(error)}"
    return None if difference < _MATMUL_TOLERANCE else f"{backend.name} differs from it by {difference:.2g}"


@functools.partial(jax.jit, static_argnums=0)
def _measure_difference(backend: GroupedMatmul) -> Array:
    """The trial has padding tokens, groups of more than one tile, and an expert that no token chooses."""
    values = jax.random.normal(jax.random.key(0), (_TRIAL_EXPERTS + 1, _TRIAL_WIDTH, _TRIAL_WIDTH))
    inputs = jnp.sign(values[0, :_TRIAL_TOKENS])  # Exact in fp8 too.
    dense = (values[1:] * _TRIAL_WIDTH**-0.5).astype(jnp.bfloat16)
    is_fp8 = backend.storage_dtypes[0] == jnp.dtype(FP8).name
    weight: ExpertWeight = (
        Quantised(*quantise(dense, FP8, jnp.bfloat16), quantises_inputs=True) if is_fp8 else dense
    )
    chosen = jnp.resize(jnp.array([3, 0, -1, 3, 2]), (_TRIAL_TOKENS, 1))

    def run_trial(candidate: GroupedMatmul) -> Array:
        groups = candidate.plan(chosen, _TRIAL_EXPERTS)
        return groups.scatter(candidate(inputs, weight, groups))

    return jnp.abs(run_trial(backend) - run_trial(XlaGroupedMatmul())).max()
