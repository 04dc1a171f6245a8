"""A model class for lm-evaluation-harness. It needs jaxgen's `eval` extra.

python -m jaxgen.evaluation --model jaxgen --model_args pretrained=NAME --tasks gsm8k
"""

from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import jaxgen
from jaxgen.settings.foreign import OPTION_ALIASES

_DEFAULT_NEW_TOKENS = 256  # The harness's default.


@register_model("jaxgen")
class JaxgenLM(TemplateLM):
    """Tokenises, truncates and stops as the harness's `hf` class does, so that results are comparable."""

    def __init__(
        self, pretrained: "str | jaxgen.LanguageModel", max_length: int | None = None, **options: Any
    ) -> None:
        """Other keywords are those of `jaxgen.load`. The harness's batch size and device are not needed."""
        super().__init__()
        options = {
            name: value
            for name, value in options.items()
            if name not in ("batch_size", "max_batch_size", "device")
        }
        self.lm = jaxgen.load(pretrained, **options) if isinstance(pretrained, str) else pretrained
        if self.lm.model.spec.source_length:
            raise jaxgen.JaxgenError("The evaluation class is for decoder-only models.")
        self.tokenizer = self.lm.tokenizer
        self.max_length = min(max_length or self.lm.plan.context_length, self.lm.plan.context_length - 1)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.lm.identity["name"].replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.backend_tokenizer.encode(string, add_special_tokens=add_special_tokens).ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        contexts = [
            context[-max(self.max_length + 1 - len(continuation), 1) :]
            for _, context, continuation in requests
        ]
        results = [
            (score.logprob, score.is_greedy)
            for score in self.lm.score(contexts, [request[2] for request in requests])
        ]
        for (key, _context, _continuation), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def split_into_windows(text: str) -> list[tuple[None, list[int], list[int]]]:
            rolling = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            return [
                (None, context, continuation) for context, continuation in map(make_disjoint_window, rolling)
            ]

        windows = [split_into_windows(*request.args) for request in requests]
        results = iter(self._loglikelihood_tokens([window for text in windows for window in text]))
        return [sum(next(results)[0] for _ in text) for text in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, configs, stops = [], [], []
        for context, arguments in (request.args for request in requests):
            options = {OPTION_ALIASES.get(name, name): value for name, value in arguments.items()}
            until = handle_stop_sequences(options.pop("until", None), eos=self.tokenizer.eos_token)
            options.setdefault("max_new_tokens", options.pop("max_gen_toks", _DEFAULT_NEW_TOKENS))
            prompts.append(self.tok_encode(context)[-max(self.max_length - options["max_new_tokens"], 1) :])
            configs.append(jaxgen.GenerationConfig(**options, stop_strings=[stop for stop in until if stop]))
            stops.append(until)
        # The harness cuts at its stops in list order, so it gets the whole text to cut.
        completions = self.lm.generate(prompts, configs, include_stop_string=True)
        if failed := next((completion for completion in completions if completion.error), None):
            raise jaxgen.JaxgenError(f"Request {failed.index}: {failed.error}")
        texts = [
            postprocess_generated_text(completion.text, until, None)
            for completion, until in zip(completions, stops, strict=True)
        ]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
