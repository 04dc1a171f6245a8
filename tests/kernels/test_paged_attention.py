"""Every `paged_attention` back end conforms to a float64 NumPy computation, in prefill and in decode.

On a CPU, the Hopper kernel runs in Pallas's interpreter, and the TPU kernel is a stub.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen.cache.paged import NO_PAGE
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.cpu import paged_attention as cpu_backend
from jaxgen.kernels.cpu.paged_attention import NumbaPagedAttention
from jaxgen.kernels.dense_attention import DenseRoute, compute_dense_attention
from jaxgen.kernels.gpu.paged_attention import HopperPagedAttention
from jaxgen.kernels.interface import AttentionMetadata
from jaxgen.kernels.operands import Heads, Normalisation, Rotation, Scoring
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.kernels.tpu.paged_attention import RaggedPagedAttention
from tests.kernels.guard_pages import guard_buffers, on_each_side
from tests.kernels.ragged_attention_stub import run_ragged_attention_stub

HAS_GPU = jax.default_backend() == "gpu"


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple = (1, 0, 31, 64, 65)  # Of the prompts. They end before, on and after a page boundary.
    kv_heads: int = 1
    group_size: int = 2
    head_dim: int = 64
    dtype: str = "bfloat16"
    int8_cache: bool = False
    fp8_cache: bool = False
    window: int | None = None
    softcap: float | None = None
    causal: bool = True
    has_bias: bool = False
    has_sinks: bool = False
    is_latent: bool = False
    has_rope_and_norms: bool = False
    shared_length: int = 0  # All rows but the first start with the same pages.
    step_tokens: int = 1
    nan_position: int | None = None  # In the last row.


CASES = {
    "grouped heads": Case(kv_heads=2, group_size=3, has_rope_and_norms=True),
    "long rows": Case(lengths=(300, 2), group_size=1, head_dim=128),
    "window and soft cap": Case(lengths=(5, 150), window=40, softcap=2.0),
    "draft tokens": Case(lengths=(62, 0, 7), step_tokens=4),
    "shared prefix": Case(lengths=(9, 130, 128, 140), shared_length=128),
    "nan in a row": Case(lengths=(9, 70), nan_position=66),
    "encoder": Case(lengths=(3, 70), group_size=1, causal=False),
    "float32, odd width": Case(
        lengths=(290, 1, 33), head_dim=22, dtype="float32", has_rope_and_norms=True, window=270
    ),
    "float32, bias": Case(kv_heads=3, group_size=1, dtype="float32", has_bias=True, softcap=30.0),
    "8-bit cache": Case(kv_heads=2, head_dim=40, int8_cache=True, window=50, nan_position=60),
    "int8 cache": Case(lengths=(200, 3), int8_cache=True),
    "fp8 cache": Case(lengths=(150, 70), head_dim=128, fp8_cache=True, nan_position=66),
    "sinks": Case(lengths=(3, 130, 140), kv_heads=2, has_sinks=True, shared_length=128),
    "float32, sinks": Case(lengths=(3, 330), dtype="float32", has_sinks=True, window=20),
    "latent": Case(lengths=(70, 9, 70), group_size=5, head_dim=72, is_latent=True, nan_position=66),
    "float32, latent": Case(group_size=3, head_dim=22, dtype="float32", is_latent=True),
    "int8 latent": Case(lengths=(9, 70), head_dim=40, int8_cache=True, is_latent=True, nan_position=60),
}
BACKENDS = {
    "xla": lambda case: XlaPagedAttention(),
    "numba": lambda case: NumbaPagedAttention(),
    "hopper": lambda case: HopperPagedAttention(
        group_size=case.group_size, local_head_count=case.kv_heads if HAS_GPU else 32, interpret=not HAS_GPU
    ),
    "tpu": lambda case: RaggedPagedAttention(run_ragged_attention_stub, max_table_entries=8),
}


def is_supported(backend, case):
    is_plain = case.dtype == "bfloat16" and case.head_dim % 64 == 0 and not case.is_latent
    return {
        "numba": not case.fp8_cache,
        "hopper": is_plain,
        "tpu": is_plain and case.causal and not (case.int8_cache or case.fp8_cache or case.has_sinks),
    }.get(backend, True)


class Problem:
    """Random heads for every position of every row, and a shuffled block table."""

    def __init__(self, case, backend):
        self.case, self.backend, generator = case, backend, np.random.default_rng(0)
        row_count, length = len(case.lengths), max(case.lengths) + case.step_tokens
        self.heads = generator.standard_normal(
            (row_count, length, case.kv_heads, case.group_size + 2, case.head_dim), np.float32
        )
        if case.fp8_cache:  # Keys and values that fp8 holds exactly, under a different scale for each.
            stored = self.heads[..., -2:, :]
            stored[...] = (stored * 100).clip(-448, 448).astype(jnp.float8_e4m3fn)
            stored[..., 0] = 448
            stored *= generator.uniform(0.002, 0.01, (*stored.shape[:-1], 1))
        if case.is_latent:
            self.heads[..., -1, :] = self.heads[..., -2, :]
        self.heads[2:, : case.shared_length] = self.heads[1, : case.shared_length]
        if case.nan_position is not None:
            self.heads[-1, case.nan_position] = np.nan
        self.angles = generator.uniform(0, 6, (length, case.head_dim // 2 - 1)).astype(np.float32)
        self.norms = generator.uniform(0.5, 1.5, (2, case.head_dim)).astype(np.float32)
        self.bias = generator.standard_normal((case.kv_heads, 41), np.float32) if case.has_bias else None
        self.sinks = np.float32(generator.uniform(-2, 4, (case.kv_heads, case.group_size)))
        self.scoring = Scoring(case.head_dim**-0.5, case.window, case.softcap, case.causal)

        width = length // backend.page_size + 2
        self.page_count = row_count * width + 1
        table = generator.permutation(self.page_count - 1).reshape(row_count, width)
        table[2:, : case.shared_length // backend.page_size] = table[
            1, : case.shared_length // backend.page_size
        ]
        ends = np.array(case.lengths) + case.step_tokens
        self.table = np.where(np.arange(width) * backend.page_size < ends[:, None], table, NO_PAGE).astype(
            np.int32
        )

    def create_pages(self):
        """Pages that no row holds are NaN. So are unwritten slots on a CPU, whose pool is not initialised."""
        case = self.case
        sizes = {name: getattr(case, name) for name in ("kv_heads", "head_dim", "int8_cache", "fp8_cache")}
        spec = ModelSpec(vocab_size=1, context_length=1, layers=1, cache_dtype=case.dtype, **sizes)
        pages = []
        get_shapes = self.backend.get_latent_shapes if case.is_latent else self.backend.get_pool_shapes
        for shape in get_shapes(spec, self.page_count):
            pool = np.full(shape.shape, 77 if shape.dtype == np.int8 else np.nan, shape.dtype)
            if not isinstance(self.backend, NumbaPagedAttention):
                pool[self.table[self.table != NO_PAGE]] = 3
            pages.append(pool)
        return tuple(pages)

    def list_passes(self):
        """Yields the rows, the positions and `is_decode` of a prefill and of a decode step."""
        case = self.case
        starts = [case.shared_length * (row > 1) for row in range(len(case.lengths))]
        pairs = [
            (row, position)
            for row, length in enumerate(case.lengths)
            for position in range(starts[row], length)
        ]
        yield *np.array(pairs + [(0, -1)] * (-len(pairs) % 32), np.int32).T, False
        if case.causal:
            steps = range(case.step_tokens)
            pairs = [
                (row, length + step if length else -1)
                for row, length in enumerate(case.lengths)
                for step in steps
            ]
            yield *np.array(pairs, np.int32).T, True

    def build_arguments(self, rows, positions, is_decode):
        case = self.case
        key_counts = (
            positions + 1 if case.causal else np.where(positions >= 0, np.int32(case.lengths)[rows], 0)
        )
        metadata = AttentionMetadata(
            positions, key_counts, rows, self.table, is_decode, case.causal, case.shared_length > 0
        )
        heads = Heads(
            np.where(positions[:, None, None, None] >= 0, self.heads[rows, positions], np.float32("nan")),
            sinks=self.sinks if case.has_sinks else None,
            is_latent=case.is_latent,
        )
        if case.has_rope_and_norms:
            rotation = Rotation(np.cos(self.angles[positions]), np.sin(self.angles[positions]))
            heads = heads.replace(
                rotation=rotation, norms=tuple(Normalisation(weight, None, 1e-2) for weight in self.norms)
            )
        return heads, metadata

    def compute_expected(self, row, position):
        case = self.case
        key_count = position + 1 if case.causal else case.lengths[row]
        heads = np.float64(self.heads[row, :key_count])
        if case.has_rope_and_norms:
            rotated, half = heads[:, :, :-1], self.angles.shape[1]
            rotated *= self.norms[[0] * case.group_size + [1]] / np.sqrt(
                (rotated**2).mean(-1, keepdims=True) + 1e-2
            )
            pairs = (rotated[..., :half] + 1j * rotated[..., half : 2 * half]) * np.exp(
                1j * self.angles[:key_count, None, None]
            )
            rotated[..., :half], rotated[..., half : 2 * half] = pairs.real, pairs.imag
        first = max(position + 1 - (case.window or key_count), 0) if case.causal else 0
        scores = np.einsum("hgd,khd->hgk", heads[position, :, :-2], heads[first:, :, -2]) * self.scoring.scale
        scores = case.softcap * np.tanh(scores / case.softcap) if case.softcap else scores
        if case.has_bias:
            scores += self.bias[:, None, np.clip(position - np.arange(first, key_count), -20, 20) + 20]
        totals = np.exp(scores).sum(-1) + case.has_sinks * np.exp(self.sinks)
        return np.einsum("hgk,khd->hgd", np.exp(scores) / totals[..., None], heads[first:, :, -1])

    def attend(self, heads, metadata, pages):
        return self.backend(
            heads, pages, self.backend.plan(metadata), self.scoring, jax.device_put(self.bias)
        )


@pytest.mark.parametrize(
    ("backend", "case"),
    [(backend, case) for backend in BACKENDS for case in CASES if is_supported(backend, CASES[case])],
)
def test_paged_attention_conforms(backend, case):
    problem = Problem(CASES[case], BACKENDS[backend](CASES[case]))
    device = jax.devices("cpu" if backend == "numba" else None)[0]
    pages, tolerance = (
        jax.device_put(problem.create_pages(), device),
        1e-5 if CASES[case].dtype == "float32" else 4e-2,
    )
    for rows, positions, is_decode in problem.list_passes():
        actual, pages = jax.jit(problem.attend)(*problem.build_arguments(rows, positions, is_decode), pages)
        is_live = positions >= 0
        expected = list(map(problem.compute_expected, rows[is_live], positions[is_live]))
        np.testing.assert_allclose(np.asarray(actual)[is_live], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["float32, bias", "float32, sinks", "float32, latent"])
def test_dense_attention_conforms(name):
    problem = Problem(CASES[name], XlaPagedAttention())
    rows, positions, is_decode = next(problem.list_passes())
    heads, _ = problem.build_arguments(rows, positions, is_decode)
    attend = jax.jit(compute_dense_attention, static_argnums=(2, 4))
    actual = attend(heads, DenseRoute(positions[None], rows[None]), problem.scoring, problem.bias, "float32")
    is_live = positions >= 0
    expected = list(map(problem.compute_expected, rows[is_live], positions[is_live]))
    np.testing.assert_allclose(np.asarray(actual)[is_live], expected, atol=1e-5, rtol=0)


def test_cascade_assigns_a_shared_prefix_to_one_tile_for_each_group():
    table = np.array(
        [[0, 1, 2], [0, 1, 3], [0, 1, 4], [5, 6, 7], [8, 9, 10], [8, 9, 11], [NO_PAGE] * 3, [NO_PAGE] * 3]
    )
    positions = jnp.array([130, -1, 190, 150, 128, 128, -1, -1])
    metadata = AttentionMetadata(
        positions, positions + 1, jnp.arange(8), jnp.asarray(table), True, True, True
    )
    work, covered_pages = HopperPagedAttention(group_size=4, local_head_count=8).plan(metadata).cascade
    assert covered_pages.tolist() == [2, 2, 2, 0, 2, 2, 0, 0]
    assert work.ranges.page_count.clip(0).sum(axis=1).tolist() == [2, 2]


@pytest.mark.parametrize("backend", ["xla", "numba"])
def test_copy_pages_copies_only_the_given_pairs(backend):
    pool = np.arange(6 * 8, dtype=np.float32).reshape(6, 1, 2, 4)
    copy = jax.jit(BACKENDS[backend](None).copy_pages)
    ((copied,),) = copy(
        jax.device_put(((pool,),), jax.devices("cpu")[0]), np.int32([4, 0, 4]), np.int32([1, NO_PAGE, 2])
    )
    np.testing.assert_array_equal(copied, pool[[0, 4, 4, 3, 4, 5]])


@on_each_side
@pytest.mark.parametrize("case", [name for name in CASES if is_supported("numba", CASES[name])])
def test_paged_attention_accesses_nothing_outside_its_buffers(monkeypatch, at_end, case):
    guard_buffers(monkeypatch, cpu_backend, at_end)
    test_paged_attention_conforms("numba", case)


@on_each_side
def test_copy_pages_accesses_nothing_outside_its_buffers(monkeypatch, at_end):
    guard_buffers(monkeypatch, cpu_backend, at_end)
    test_copy_pages_copies_only_the_given_pairs("numba")
