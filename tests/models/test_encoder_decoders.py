import numpy as np
import pytest
import soundfile
import soxr

import jaxgen
from tests.support import (
    BART,
    FLAN,
    ONE_DEVICE,
    ROOT,
    count_live_tokens,
    get_token_ids,
    record_calls,
    reference,
)

WHISPER = "openai/whisper-tiny"
ENGLISH = ROOT / "configs/speech/english.flac"


@pytest.mark.parametrize("name", reference("encoder_decoders"))
def test_real_checkpoints_give_transformers_tokens(real, name):
    recorded = reference("encoder_decoders")[name]
    prompts = [ROOT / file for file in recorded["prompts"]] if name == WHISPER else recorded["prompts"]
    for case in recorded["cases"]:
        completions = real(name).generate(prompts, **case["options"])
        assert get_token_ids(completions) == case["tokens"], case["options"]
        assert not any(completion.text.startswith(" ") for completion in completions)
        if name == WHISPER:
            assert [completion.prompt_token_ids for completion in completions] == case["starts"]


@pytest.mark.parametrize(("name", "start", "first"), [(FLAN, [0], []), (BART, [2], [0])])
def test_standalone_config_inherits_the_start_token_but_not_beams(real, name, start, first):
    completion = real(name).generate(
        "Summarize: it rained all day.", jaxgen.GenerationConfig(max_new_tokens=8)
    )[0]
    assert (completion.prompt_token_ids, completion.token_ids[: len(first)], completion.score) == (
        start,
        first,
        None,
    )
    assert 0 < len(completion.token_ids) <= 8


def test_bart_rejects_its_mask_token_and_an_input_past_its_positions(real):
    for prompt, message in [("a <mask>", "token id 50264"), ("word " * 1100, "1,024")]:
        with pytest.raises(jaxgen.JaxgenError, match=message):
            real(BART).generate(prompt)


def test_the_start_token_falls_back_to_bos_and_is_required_without_it(checkpoint):
    lm = jaxgen.load(checkpoint("t5", decoder_start_token_id=None), mesh=ONE_DEVICE)
    assert lm.generate("tea", max_new_tokens=1)[0].prompt_token_ids == [1]
    directory = checkpoint("t5", decoder_start_token_id=None, bos_token_id=None)
    with pytest.raises(jaxgen.JaxgenError, match="Set `decoder_start_token_id`"):
        jaxgen.load(directory, tokenizer=FLAN).generate([[5]])


def test_t5_has_no_position_limit_and_samples_share_one_encoding(checkpoint):
    lm = jaxgen.load(checkpoint("t5"), mesh=ONE_DEVICE)
    with record_calls("encode") as calls:
        completions = lm.generate([[5] * 1500], max_new_tokens=2, temperature=1.0, num_return_sequences=3)
    assert [completion.error for completion in completions] == [None] * 3
    assert count_live_tokens(calls) == 1500


def test_whisper_takes_arrays_and_stereo_files_at_other_rates(real, tmp_path):
    samples, _ = soundfile.read(ENGLISH)
    resampled = soxr.resample(samples, 16000, 44100)
    soundfile.write(tmp_path / "stereo [1].wav", np.stack([resampled, resampled], axis=1), 44100)
    prompts = [
        ENGLISH,
        samples,
        {"array": resampled, "sampling_rate": 44100},
        str(tmp_path / "stereo [1].wav"),
    ]
    completions = real(WHISPER).generate(prompts, jaxgen.GenerationConfig(max_new_tokens=4))
    assert (
        get_token_ids(completions)
        == [reference("encoder_decoders")[WHISPER]["cases"][0]["tokens"][0][:4]] * 4
    )


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (np.zeros(31 * 16000), {}, "lasts 31.00 s"),
        ("Hello there", {}, "Cannot read 'Hello there'"),
        (__file__, {}, "as WAV"),
        (np.zeros((2, 16000)), {}, "one channel"),
        (ENGLISH, {"language": "germn"}, "`german`"),
    ],
    ids=["long", "text", "not audio", "channels", "language"],
)
def test_whisper_rejects_invalid_audio_and_languages(real, prompt, options, message):
    with pytest.raises(jaxgen.JaxgenError, match=message):
        real(WHISPER).generate([prompt], **options)


def test_whispers_options_are_rejected_by_other_models(tiny):
    with pytest.raises(jaxgen.JaxgenError, match="Whisper"):
        tiny.generate("tea", language="de")
