"""How a repetition penalty harms copying, unless it leaves the prompt out.

python examples/copying.py copying.svg
"""

import random
import sys

import matplotlib.pyplot as plt
import numpy as np

import jaxgen

PENALTIES = (1.0, 1.1, 1.2, 1.3, 1.5, 2.0, 3.0)
WORDS = 10


def copied_share(lm, penalties, lists):
    """For each `prompt_ignore_length` and penalty, the share of a list's words that the model copies."""
    words = sorted(
        p.decode() for p in lm.builder.vocabulary.pieces[:8000] if p[1:].islower() and p[1:].isalpha()
    )
    words = [word for word in words if word.startswith(" ") and len(word) > 5]
    draw = random.Random(0)
    example, *expected = (draw.sample(words, WORDS) for _ in range(lists + 1))
    prompts = [
        f"Words:{''.join(example)}\nCopy:{''.join(example)}\nWords:{''.join(items)}\nCopy:"
        for items in expected
    ]
    targets = [lm.tokenizer("".join(items)).input_ids for items in expected]

    def share(**options):
        completions = lm.generate(prompts, max_new_tokens=WORDS, min_new_tokens=WORDS, **options)
        return np.mean(
            [
                np.equal(completion.token_ids, ids[:WORDS])
                for completion, ids in zip(completions, targets, strict=True)
            ]
        )

    return {
        ignored: [share(repetition_penalty=penalty, prompt_ignore_length=ignored) for penalty in penalties]
        for ignored in (0, "all")
    }


def plot(penalties, shares, path):
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
    for ignored, values in shares.items():
        axes.plot(penalties, 100 * np.array(values), marker="o", label=f"prompt_ignore_length: {ignored}")
    axes.set(xlabel="repetition_penalty", ylabel="words copied (%)", ylim=(-3, 103))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    plot(PENALTIES, copied_share(jaxgen.load("openai-community/gpt2"), PENALTIES, lists=32), sys.argv[1])
