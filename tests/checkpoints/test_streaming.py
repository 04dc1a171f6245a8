"""Shards hold the right values, and a host reads no byte twice."""

import itertools
import weakref

import fsspec
import jax
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxgen.checkpoints import checkpoint as checkpoint_module
from jaxgen.checkpoints import streaming
from jaxgen.checkpoints.parts import find_parts
from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.models.parameters import get_named_parameters
from jaxgen.settings.model import ModelOptions
from jaxgen.sharding import ShardingRules
from tests.checkpoints.support import WEIGHTS, edit_tensors, load_arrays


def get_targets(directory):
    stored = StoredModel(ModelOptions(model=directory))
    model = stored.device_shapes
    parts = find_parts(model, stored.sources, stored.checkpoint.open_tensors(), is_tied=model.arch.tied_head)
    return {path: (parameter, parts[path]) for path, parameter in get_named_parameters(model).items()}


def fuse_heads(*projections, kv_head_count):
    return np.concatenate([weight.reshape(kv_head_count, -1, 12, 48) for weight in projections], axis=1)


@pytest.mark.parametrize(
    ("family", "path", "assemble"),
    [
        (
            "llama",
            "blocks.1.attention.qkv.weight",
            lambda tensors: fuse_heads(
                *(tensors[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"), kv_head_count=2
            ),
        ),
        (
            "gpt2",
            "blocks.1.attention.qkv.weight",
            lambda tensors: fuse_heads(
                *np.split(tensors["transformer.h.1.attn.c_attn.weight"].T, 3), kv_head_count=4
            ),
        ),
        (
            "mixtral",
            "blocks.0.experts.down.weight",
            lambda tensors: np.stack(
                [tensors[f"model.layers.0.block_sparse_moe.experts.{index}.w2.weight"] for index in range(4)]
            ),
        ),
        ("llama", "head.weight", lambda tensors: np.pad(tensors["lm_head.weight"], [(0, 64), (0, 0)])),
    ],
    ids=["fused", "transposed", "experts", "padded"],
)
def test_any_axes_can_be_split(checkpoint, monkeypatch, family, path, assemble):
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", 1000)  # Blocks then end inside a head.
    directory, mesh = checkpoint(family), Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    expected, (parameter, parts) = assemble(load_file(directory / WEIGHTS)), get_targets(directory)[path]
    for first, second in itertools.product(range(expected.ndim), repeat=2):
        spec = [None] * expected.ndim
        spec[first], spec[second] = "x", ("x", "y") if first == second else "y"
        if expected.shape[first] % (4 if first == second else 2) or expected.shape[second] % 2:
            continue
        targets = {path: (parameter, parts, NamedSharding(mesh, PartitionSpec(*spec)))}
        np.testing.assert_array_equal(dict(streaming.stream_parameters(targets))[path], expected, str(spec))


@pytest.fixture
def remote(monkeypatch):
    """Copies a checkpoint to a URL, and returns that with the number of reads of each byte of its weights."""
    fs, cat_file = fsspec.filesystem("memory"), MemoryFileSystem.cat_file

    def upload(directory):
        ranges = []

        def record_read(self, path, start=None, end=None):
            if path.endswith(WEIGHTS):
                ranges.append(slice(start, end))
            return cat_file(self, path, start, end)

        def count_reads():
            counts = np.zeros((directory / WEIGHTS).stat().st_size, int)
            for byte_range in ranges:
                counts[byte_range] += 1
            return counts

        fs.put(f"{directory}/", "/streaming/model", recursive=True)
        monkeypatch.setattr(MemoryFileSystem, "cat_file", record_read)
        return "memory://streaming/model", count_reads

    yield upload
    fs.rm("/streaming", recursive=True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral", "t5_v1_1"])
@pytest.mark.parametrize(
    "rules",
    [ShardingRules(data=2, tensor=2), ShardingRules(expert_slice=2, attention_group=2)],
    ids=["2x2", "1x4"],
)
def test_remote_weights_are_read_once(checkpoint, remote, monkeypatch, family, rules):
    monkeypatch.setattr(checkpoint_module, "_MAX_COPIED_BYTES", 0)
    directory = checkpoint(family)
    if family == "t5_v1_1":  # The head is then read from the embedding's tensor.
        edit_tensors(directory, lambda tensors: {n: t for n, t in tensors.items() if n != "lm_head.weight"})
    url, count_reads = remote(directory)
    np.testing.assert_equal(load_arrays(url, rules), load_arrays(directory))
    assert set(count_reads()) == {1}


def test_small_remote_weights_are_read_once_for_the_fingerprint_and_the_model(tiny_directory, remote):
    url, count_reads = remote(tiny_directory)
    stored = StoredModel(ModelOptions(model=url))
    stored.checkpoint.compute_fingerprint()
    stored.load(ShardingRules(data=2, tensor=2).create_mesh())
    assert set(count_reads()) == {1}


def test_host_holds_only_the_parameters_in_flight(checkpoint, monkeypatch):
    allocate_zeros, live, peaks = streaming._allocate_zeros, weakref.WeakValueDictionary(), []

    def record_allocation(shape, dtype):
        live[len(peaks)] = buffer = allocate_zeros(shape, dtype).copy()
        peaks.append(sum(array.nbytes for array in live.values()))
        return buffer

    monkeypatch.setattr(streaming, "_allocate_zeros", record_allocation)
    monkeypatch.setattr(streaming, "_PREFETCH_BYTES", 0)
    sharding = NamedSharding(ShardingRules(data=4).create_mesh(), PartitionSpec())
    targets = {path: (*target, sharding) for path, target in get_targets(checkpoint("mixtral")).items()}
    sizes = [array.nbytes for _, array in streaming.stream_parameters(targets)]
    assert max(peaks) <= 3 * max(sizes) < sum(sizes) / 2
