"""Scheduling, sharding and compilation change no token."""

import concurrent.futures
import gc

import jax
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.cache.paged import NO_PAGE
from jaxgen.engine import kv_cache, programs
from jaxgen.engine.scheduler import AttentionGroup
from jaxgen.kernels.paged_attention import XlaPagedAttention
from tests.seeded import create_prompts
from tests.support import (
    ONE_DEVICE,
    count_live_tokens,
    get_token_ids,
    record_calls,
    record_compilations,
    use_xla_matmul_with,
)

EVERY_RULE = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.9,
    "seed": 3,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.1,
    "stop_strings": ["tea"],
    "min_new_tokens": 2,
    "max_new_tokens": 90,
}


@pytest.fixture(scope="module")
def prompts():
    """Of mixed length, many with a common prefix that ends before, on or after a page's end."""
    shared, *tails = create_prompts([200, *range(1, 60, 5)])
    cuts = [0, 30, 63, 64, 65, 128, 129, 200]
    return [shared[: cuts[index % 8]] + tail for index, tail in enumerate(tails)] + [
        shared,
        shared[:65],
        "a cup ",
    ]


@pytest.fixture(scope="module")
def unbatched_results(tiny, prompts):
    configs = [jaxgen.GenerationConfig(**EVERY_RULE | {"seed": seed}) for seed in range(len(prompts))]
    return configs, [
        tiny.generate([p], [config])[0].token_ids for p, config in zip(prompts, configs, strict=True)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": ONE_DEVICE},
        {"mesh": ONE_DEVICE, "batch_size": 3},
        {"mesh": {"data": 4}},
        {"mesh": {"data": 2, "tensor": 2}},
    ],
    ids=str,
)
def test_tokens_are_those_of_each_row_alone(tiny_directory, prompts, unbatched_results, options):
    configs, expected = unbatched_results
    assert get_token_ids(jaxgen.load(tiny_directory, **options).generate(prompts, configs)) == expected


def test_rows_that_outgrow_the_cache_are_preempted_and_resume(tiny, tiny_directory, monkeypatch):
    prompts, options = create_prompts([20] * 6), EVERY_RULE | {"min_new_tokens": 200, "max_new_tokens": 200}
    expected, resumed, admit = tiny.generate(prompts, **options), [], AttentionGroup.admit
    monkeypatch.setattr(
        AttentionGroup, "admit", lambda self, row: resumed.append(len(row.tokens) > 20) or admit(self, row)
    )
    assert (
        jaxgen.load(tiny_directory, mesh=ONE_DEVICE, cache_tokens=512).generate(prompts, **options)
        == expected
    )
    assert any(resumed)


def count_cached_tokens(lm, call):
    """Returns the capacity of the distinct pages in a decode chunk's block table."""
    return len(set(call.table[call.table != NO_PAGE].tolist())) * lm.plan.page_size


def test_a_shared_prefix_is_computed_once_and_stored_once(tiny):
    shared, *tails = create_prompts([400] + [5] * 16)
    with record_calls("prefill") as prefills, record_calls("decode_chunk") as chunks:
        tiny.generate([shared + tail for tail in tails], max_new_tokens=2)
    assert count_live_tokens(prefills) == 400 + 16 * 4
    assert count_cached_tokens(tiny, chunks[0]) <= 400 + 16 * 64


def test_one_long_prompt_does_not_multiply_the_cache(checkpoint):
    lm = jaxgen.load(checkpoint(max_position_embeddings=8192), mesh=ONE_DEVICE)
    with record_calls("decode_chunk") as chunks:
        lm.generate(create_prompts([8000] + [10] * 31), max_new_tokens=2)
    assert 8000 < count_cached_tokens(lm, chunks[0]) < 8000 + 32 * 64


def test_xla_matmuls_get_a_smaller_batch_as_soon_as_the_rows_fit_it(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh={"tensor": 2, "data": 1})
    configs = [jaxgen.GenerationConfig(max_new_tokens=count, eos_token_id=[]) for count in [3] + [9] * 32]
    with record_calls("decode_chunk") as chunks:
        lm.generate(create_prompts([5] * 33), configs)
    assert [len(call.table) for call in chunks] == [64, 32]


def test_calls_of_any_size_share_a_closed_set_of_programs(checkpoint):
    lm, generator = (
        jaxgen.load(checkpoint(max_position_embeddings=4000), mesh=ONE_DEVICE),
        np.random.default_rng(0),
    )
    with record_compilations() as compiled:
        for _ in range(40):
            lengths = generator.integers(1, generator.choice([50, 1500]), generator.integers(1, 71))
            lm.generate(create_prompts(lengths), max_new_tokens=int(generator.integers(1, 40)))
    assert 0 < len(compiled) <= 16 + 2  # The two small ones allocate and copy pages.


def test_evicted_programs_are_freed(tiny):
    tiny.generate("a cup of tea", max_new_tokens=1)
    client = jax.devices()[0].client
    count = len(client.live_executables())
    programs._get_program.cache_clear()
    gc.collect()
    assert len(client.live_executables()) < count


@pytest.mark.parametrize("attention", ["numba", "xla"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_no_program_copies_the_pool(tiny_directory, monkeypatch, attention, options):
    if attention == "xla":
        use_xla_matmul_with(monkeypatch, XlaPagedAttention())
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, cache_tokens=2**19)
    with record_calls("prefill") as prefills, record_calls("decode_chunk") as chunks:
        lm.generate("a cup of tea", max_new_tokens=2, **options)
    pool_bytes = [pool.nbytes for pool in jax.tree.leaves(prefills[0].arguments[0].layers)]
    for call in prefills[0], chunks[0]:
        memory = call.trace().lower().compile().memory_analysis()
        assert memory.alias_size_in_bytes >= sum(pool_bytes)
        assert memory.temp_size_in_bytes < min(pool_bytes) / 2


def test_unused_pages_take_no_memory_and_the_cache_is_released(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, cache_tokens=2**21, speculation=False)
    lm.generate("tea", max_new_tokens=1)
    before, stream = (
        psutil.Process().memory_info().rss,
        lm.stream("tea", min_new_tokens=40, max_new_tokens=40),
    )
    next(stream)
    pools = [array for array in jax.live_arrays() if array.shape[:1] == (lm.plan.page_count,)]
    assert sum(pool.nbytes for pool in pools) >= 2**30
    del pools
    assert psutil.Process().memory_info().rss - before < 2**27
    stream.close()
    assert not [array for array in jax.live_arrays() if array.shape[:1] == (lm.plan.page_count,)]


def test_a_call_inside_a_stream_preempts_it_and_changes_no_token(tiny, tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh=ONE_DEVICE, cache_tokens=256, speculation=False)
    *prompts, inner = create_prompts([60, 70, 200])
    options, outer = {"max_new_tokens": 20, "eos_token_id": []}, []
    for piece in lm.stream(prompts, **options):
        outer += [piece.completion] if piece.completion else []
        assert lm.generate([inner], **options) == tiny.generate([inner], **options)
    assert sorted(outer, key=lambda completion: completion.index) == tiny.generate(prompts, **options)


def test_threads_share_the_cache(tiny, prompts):
    def generate(start):
        return tiny.generate(prompts[start::3], max_new_tokens=40)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(3))) == list(map(generate, range(3)))


def test_the_cache_shrinks_to_the_free_memory_and_refuses_a_row_that_cannot_fit(tiny, monkeypatch):
    short, long = create_prompts([30, 400])
    expected = tiny.generate([short], max_new_tokens=4)
    monkeypatch.setattr(kv_cache, "get_free_memory", lambda mesh: 8 * tiny.plan.page_bytes)
    assert tiny.generate([short], max_new_tokens=4) == expected
    with pytest.raises(jaxgen.JaxgenError, match="400 tokens does not fit in the KV cache"):
        tiny.generate([long], max_new_tokens=4)
    with pytest.raises(jaxgen.JaxgenError, match="does not fit in the KV cache"):  # It outgrows the cache.
        tiny.generate([short], num_beams=2, min_new_tokens=300, max_new_tokens=300)


def test_a_row_of_nan_fails_alone(checkpoint):
    directory = checkpoint()
    tensors = load_file(directory / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, directory / "model.safetensors")
    lm, good = jaxgen.load(directory, mesh=ONE_DEVICE, batch_size=2), create_prompts([9, 5, 3])
    completions = lm.generate([[5] + [0] * 40, *good], max_new_tokens=4, eos_token_id=[])
    assert [completion.finish_reason for completion in completions] == ["error", "length", "length", "length"]
    assert get_token_ids(completions[1:]) == get_token_ids(
        lm.generate(good, max_new_tokens=4, eos_token_id=[])
    )


def test_each_device_holds_only_its_share(tiny_directory):
    lm = jaxgen.load(tiny_directory, mesh={"data": 2, "tensor": 2})
    for weight in jax.tree.leaves(lm.model):
        if weight.ndim > 1:
            assert {shard.data.size for shard in weight.addressable_shards} == {weight.size // 2}
    with record_calls("decode_chunk") as chunks:
        lm.generate("tea", max_new_tokens=1)
    keys = chunks[0].arguments[0].cache.layers[0][0]
    assert np.prod(keys.sharding.shard_shape(keys.shape)) == keys.size // 4


def test_new_option_values_compile_nothing(tiny):
    with record_compilations() as compiled:
        tiny.generate(
            create_prompts([9, 30]), **EVERY_RULE | {"presence_penalty": 0.3, "forced_bos_token_id": 4}
        )
    assert 0 < len(compiled) < 30
    changes = {"temperature": 0.3, "top_k": 200, "seed": 9, "repetition_penalty": 2.0, "max_new_tokens": 17}
    changes |= {
        "stop_strings": ["another stop", "\n"],
        "prompt_ignore_length": "all",
        "forced_bos_token_id": 5,
    }
    with record_compilations() as compiled:
        tiny.generate(create_prompts([14, 3, 41]), **EVERY_RULE | changes)
    assert not compiled


def test_a_decode_chunk_is_one_scan_with_a_donated_cache_and_no_host_callback(tiny):
    with record_calls("decode_chunk") as chunks:
        tiny.generate("a cup ", **EVERY_RULE)
    assert chunks[0].arguments[0].cache.layers[0][0].is_deleted()
    traced = chunks[0].trace()
    assert [equation.primitive.name for equation in traced.jaxpr.eqns].count("scan") == 1
    assert "callback" not in traced.lower().as_text()
