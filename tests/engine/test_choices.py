"""`choice_logprobs`."""

import pytest

import jaxgen
from tests.responses import QUESTION, create_model, generate_response
from tests.support import count_live_tokens, record_calls

CHOICES = ["tea", " green pot", "a line"]
OPTIONS = {"choices": CHOICES, "choice_logprobs": True}


def score_choices(lm, prompt, continuations=CHOICES):
    scores = lm.score([prompt] * len(CHOICES), continuations)
    return pytest.approx(
        {choice: score.logprob for choice, score in zip(CHOICES, scores, strict=True)}, abs=1e-4
    )


def test_choice_logprobs_equal_the_scores(tiny):
    prompts = ["a cup of ", "the te", "", [{"role": "user", "content": "the pot"}]]
    for prompt, completion in zip(prompts, tiny.generate(prompts, **OPTIONS), strict=True):
        assert completion.text in CHOICES
        assert completion.choice_logprobs == score_choices(tiny, prompt)
    assert tiny.generate("tea", choices=CHOICES)[0].choice_logprobs is None


def test_truncated_prompt_and_token_ids_are_scored_as_the_model_saw_them(tiny):
    (truncated,) = tiny.generate(
        "the tea is in " * 500 + "the", truncate="left", max_new_tokens=16, **OPTIONS
    )
    ids = truncated.prompt_token_ids
    head = tiny.tokenizer.encode("the\n", add_special_tokens=False)
    continuations = [
        tiny.tokenizer.encode(f"the\n{choice}", add_special_tokens=False)[len(head) :] for choice in CHOICES
    ]
    assert truncated.truncated
    assert truncated.choice_logprobs == score_choices(tiny, ids, continuations)
    assert tiny.generate([ids], **OPTIONS)[0].choice_logprobs == score_choices(tiny, ids, continuations)


def test_prompt_is_computed_once_for_all_samples_and_choices(tiny):
    prompt = "I would like a cup of tea " * 12 + "in"
    with record_calls("prefill") as prefills, record_calls("run_forward") as scorings:
        completions = tiny.generate(prompt, num_return_sequences=3, temperature=1, **OPTIONS)
    scores = tiny.score(prompt, CHOICES)
    assert count_live_tokens(prefills) == len(completions[0].prompt_token_ids) - 1
    assert count_live_tokens(scorings) == sum(len(score.token_ids) for score in scores)
    assert [completion.choice_logprobs for completion in completions] == [score_choices(tiny, prompt)] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "y"),
        ("hermes", "<think>no</think>\n\ny"),
        ("qwen_xml", "no</think>y"),
        ("harmony", "<|channel|>final<|message|>y"),
    ],
)
def test_choices_are_scored_where_the_answer_starts(name, text):
    completion = generate_response(name, text, choices=["y", "no"], choice_logprobs=True)
    assert completion.choice_logprobs == pytest.approx(
        {"y": 0, "no": -100}, abs=1e-4
    )  # The script's logit is 100.


def test_cut_thought_has_no_choice_logprobs():
    assert generate_response("qwen_xml", "abc", max_new_tokens=2, **OPTIONS).choice_logprobs is None


def test_choice_logprobs_needs_choices_and_the_engine():
    lm = create_model("plain")
    with pytest.raises(jaxgen.JaxgenError, match="`choice_logprobs` needs `choices`"):
        lm.generate([QUESTION], choice_logprobs=True)
    with pytest.raises(jaxgen.JaxgenError, match="`choice_logprobs` beside the pure function"):
        lm.prepare([QUESTION], **OPTIONS)
