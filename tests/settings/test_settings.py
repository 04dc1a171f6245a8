from types import SimpleNamespace

import numpy as np
import pytest

import jaxgen
from jaxgen.settings.defaults import CheckpointDefaults, Layer
from jaxgen.settings.precedence import resolve_settings
from tests.support import ONE_DEVICE, create_stub_model, generate_scripted

TOKENIZER = SimpleNamespace(bos_token_id=7, eos_token_id=8, pad_token_id=9)


def resolve_layers(*user, generation_config=None, config=None, inherit=True):
    defaults = CheckpointDefaults.from_files(generation_config, config or {}, TOKENIZER)
    return resolve_settings(
        [Layer(f"layer {n}", values) for n, values in enumerate(user)], defaults, inherit=inherit
    )


def test_each_special_token_resolves_alone_and_zero_is_a_value():
    settings = resolve_layers(
        {"decoder_start_token_id": 0},
        generation_config={"eos_token_id": [3, 4], "decoder_start_token_id": 5},
        config={"bos_token_id": 0, "eos_token_id": 6},
        inherit=False,
    )
    names = ["decoder_start_token_id", "eos_token_id", "bos_token_id", "pad_token_id"]
    assert [getattr(settings.config, name) for name in names] == [0, (3, 4), 0, 9]
    assert [settings.sources[n] for n in names] == [
        "layer 0",
        "generation_config.json",
        "config.json",
        "tokenizer",
    ]


def test_higher_layers_win():
    config = resolve_layers(
        {"top_k": 1}, {"top_k": 2, "top_p": 0.2}, generation_config={"top_p": 0.3, "min_p": 0.3}
    ).config
    assert (config.top_k, config.top_p, config.min_p) == (1, 0.2, 0.3)


def test_config_json_gives_options_only_without_a_generation_config():
    assert resolve_layers(config={"repetition_penalty": 2.0}).config.repetition_penalty == 2
    assert (
        resolve_layers(config={"repetition_penalty": 2.0}, generation_config={}).config.repetition_penalty
        == 1
    )


def test_max_length_and_max_new_tokens_are_one_setting():
    config = resolve_layers({"max_length": 30}, {"max_new_tokens": 5}).config
    assert (config.max_length, config.max_new_tokens) == (30, None)
    config = resolve_layers(
        {"max_new_tokens": 5}, generation_config={"max_length": 142, "min_length": 56}
    ).config
    assert (config.max_length, config.max_new_tokens, config.min_length) == (None, 5, 56)
    assert len(generate_scripted([13] * 9, prompt=[32] * 4, max_new_tokens=None, max_length=6).token_ids) == 2


@pytest.mark.parametrize(
    ("user", "samples"),
    [
        ({}, False),
        ({"temperature": 0.7}, True),
        ({"top_p": 0.9}, True),
        ({"top_k": 5}, True),
        ({"min_p": 0.1}, True),
        ({"top_p": 1.0, "top_k": 0}, False),
        ({"temperature": 0.7, "do_sample": False}, False),
        ({"temperature": 0, "do_sample": True}, False),
    ],
)
def test_temperature_or_a_filter_implies_sampling(user, samples):
    assert resolve_layers(user, generation_config={"temperature": 0.6}).config.do_sample == samples


def test_numpy_scalars_are_numbers():
    options = {
        "seed": np.uint64(2**64 - 1),
        "top_k": np.int8(3),
        "top_p": np.float32(0.5),
        "logprobs": np.True_,
    }
    options |= {"prompt_ignore_length": np.array(2), "max_new_tokens": np.int64(4)}
    config = resolve_layers(options | {"sequence_bias": {np.int32(5): np.float16(1)}}).config
    assert {name: getattr(config, name) for name in options} == options
    assert config.sequence_bias == (((5,), 1.0),)


def test_tools_show_special_tokens():
    assert not resolve_layers({"tools": [{"name": "brew"}]}).config.skip_special_tokens


def test_a_config_stands_alone_and_keywords_inherit_with_one_report(checkpoint, tiny, caplog):
    lm = jaxgen.load(checkpoint(generation_config={"do_sample": True, "temperature": 5.0}), mesh=ONE_DEVICE)
    greedy = tiny.generate("tea", max_new_tokens=12)
    assert lm.generate("tea", jaxgen.GenerationConfig(max_new_tokens=12)) == greedy
    assert not caplog.text
    for seed in (0, 1):
        assert lm.generate("tea", max_new_tokens=12, seed=seed) != greedy
    assert caplog.text.count("temperature=5.0") == 1


def test_a_forced_eos_overrides_the_minimum_and_ends_as_length():
    completion = create_stub_model(logits={13: 0}).generate(
        "A", max_new_tokens=3, min_new_tokens=3, forced_eos_token_id=50256
    )[0]
    assert (completion.token_ids, completion.finish_reason) == ([13, 13, 50256], "length")


def test_any_of_several_eos_ids_ends_a_row():
    assert generate_scripted([11, 12, 13], eos_token_id=[99, 12]).token_ids == [11, 12]


def test_an_unsupported_inherited_option_is_rejected_unless_its_mode_is_off():
    assert resolve_layers(generation_config={"typical_p": 0.5, "transformers_version": "5"}).inherited == {}
    with pytest.raises(jaxgen.JaxgenError, match="top_h"):
        resolve_layers({"temperature": 1.0}, generation_config={"top_h": 0.5})
    assert resolve_layers({"temperature": 1.0}, generation_config={"typical_p": 0.5}).config.typical_p == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "`max_new_tokens`"),
        ({"stop": "a"}, "`stop_strings`"),
        ({"n": 2}, "`num_return_sequences`"),
        ({"temprature": 1}, "`temperature`"),
        ({"penalty_alpha": 0.6}, "`penalty_alpha` is not supported"),
        ({"top_p": 1.5}, "`top_p` cannot be 1.5"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"max_new_tokens": True}, "`max_new_tokens`"),
        ({"eos_token_id": 320}, "`eos_token_id` is 320"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "above"),
        ({"num_return_sequences": 2}, "needs sampling"),
        ({"num_return_sequences": 10**9, "temperature": 1}, "`num_return_sequences` cannot be 1000000000"),
        ({"eos_token_id": [1] * 10**5}, "`eos_token_id` cannot be"),
        ({"max_new_tokens": np.True_}, "`max_new_tokens`"),
    ],
)
def test_an_invalid_option_is_rejected_by_name(tiny, options, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        tiny.generate("tea", **options)
