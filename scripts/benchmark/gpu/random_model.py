"""A model of a published shape, with seeded random weights that are drawn on the device."""

import dataclasses
import functools
import itertools
import tempfile

import jax
import tokenizers
import transformers

import jaxgen
from jaxgen.checkpoints.quantised import quantise_parameter
from jaxgen.models.families import find_family
from jaxgen.models.parameters import map_parameters
from jaxgen.models.transformer import Transformer
from jaxgen.sharding import ShardingRules, sharding
from scripts.benchmark.gpu.workloads import create_config

_QUANTISED_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


def create_shapes(shape: str, cache: str = "bf16") -> Transformer:
    """Returns the model with shapes for weights. They have the published parameter counts:

    >>> def count_parameters(shape):
    ...     return sum(leaf.size for leaf in jax.tree.leaves(create_shapes(shape)))
    >>> list(map(count_parameters, ["llama-3-8b", "llama-3.2-1b", "qwen3-30b-a3b"]))
    [8030261248, 1235814400, 30532122624]
    """
    config = create_config(shape)
    architecture = find_family(config.to_dict()).architecture(config)
    return Transformer(
        dataclasses.replace(
            architecture, dtype="bfloat16", int8_cache=cache == "int8", fp8_cache=cache == "fp8"
        )
    )


def create_random_model(shape: str, weights: str = "bf16", cache: str = "bf16") -> jaxgen.LanguageModel:
    mesh, seeds = ShardingRules().create_mesh(), itertools.count()

    def draw_parameter(path, parameter):
        values = _draw_weight(next(seeds), parameter.shape, float("norm" in path))
        values = jax.device_put(values, sharding(mesh, *parameter.axes))
        dtype = _QUANTISED_DTYPES.get(weights)
        return quantise_parameter(path, parameter, values, dtype, mesh) if dtype else values

    model = map_parameters(create_shapes(shape, cache), draw_parameter)
    with tempfile.TemporaryDirectory() as directory:
        _create_tokenizer(model.spec.vocab_size).save_pretrained(directory)
        # Random weights repeat themselves, which would flatter speculation.
        return jaxgen.from_model(model, directory, mesh={"data": 1}, speculation=False)


@functools.partial(jax.jit, static_argnums=1)
def _draw_weight(seed: int, shape: tuple[int, ...], mean: float) -> jax.Array:
    return 0.02 * jax.random.normal(jax.random.key(seed, impl="rbg"), shape, "bfloat16") + mean


def _create_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
