"""The other engines, each with the fastest settings that we found. They run in the `.peers` environment.

An engine is built from a workload, and calling it returns the input and output token counts.
"""

import dataclasses
import math
import os
import tempfile

from scripts.benchmark.workloads import Workload


def _encode_prompts(tokenizer, prompts: list) -> list[list[int]]:
    if isinstance(prompts[0], str):
        return tokenizer(prompts).input_ids
    return tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]


class Vllm:
    is_repeated = True

    def __init__(self, workload: Workload) -> None:
        import vllm

        self.llm = vllm.LLM(workload.model, dtype=workload.dtype, max_model_len=2048, max_num_seqs=128)

    def __call__(self, workload: Workload) -> tuple[int, int]:
        import vllm

        names = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
        names["num_return_sequences"] = "n"
        options = {"temperature": 0} | {
            names.get(name, name): value for name, value in workload.options.items()
        }
        self.llm.reset_prefix_cache()
        call = self.llm.generate if isinstance(workload.prompts[0], str) else self.llm.chat
        results = call(workload.prompts, vllm.SamplingParams(**options), use_tqdm=False)
        return (
            sum(len(result.prompt_token_ids) for result in results),
            sum(len(output.token_ids) for result in results for output in result.outputs),
        )


class VllmFloat32(Vllm):
    """On a CPU without bfloat16 instructions, vLLM is several times faster in float32."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(dataclasses.replace(workload, dtype="float32"))


class Transformers:
    is_repeated = False
    batch_size = 32

    def __init__(self, workload: Workload) -> None:
        import transformers

        model_class = (
            transformers.AutoModelForSeq2SeqLM if workload.has_encoder else transformers.AutoModelForCausalLM
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left")
        self.model = model_class.from_pretrained(workload.model, dtype=workload.dtype)

    def __call__(self, workload: Workload) -> tuple[int, int]:
        prompts = sorted(_encode_prompts(self.tokenizer, workload.prompts), key=len)  # Less padding.
        options = workload.options | (
            {"do_sample": True, "top_k": 0} if "temperature" in workload.options else {}
        )
        prompts_per_batch, token_count = max(self.batch_size // options.get("num_return_sequences", 1), 1), 0
        for start in range(0, len(prompts), prompts_per_batch):
            batch = self.tokenizer.pad(
                {"input_ids": prompts[start : start + prompts_per_batch]}, return_tensors="pt"
            )
            new_tokens = self.model.generate(**batch, tokenizer=self.tokenizer, **options)[
                :, 1 if workload.has_encoder else batch.input_ids.shape[1] :
            ]
            self.tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
            is_eos = new_tokens == self.tokenizer.eos_token_id  # Beam search pads with EOS.
            token_count += int(
                ((new_tokens != self.tokenizer.pad_token_id) & (is_eos.cumsum(1) <= is_eos)).sum()
            )
        return sum(map(len, prompts)), token_count


class CTranslate2:
    """It has no bfloat16 on the CPU, so it runs int8 instead."""

    batch_size = 16

    def __init__(self, workload: Workload) -> None:
        import ctranslate2
        import transformers

        self.is_repeated = workload.has_encoder  # It is the fastest peer for beam search.
        # A batch for each core is about a fifth faster than all cores on one batch.
        core_count = os.cpu_count()
        row_count = len(workload.prompts) * workload.options.get("num_return_sequences", 1)
        worker_count = min(core_count, math.ceil(row_count / self.batch_size))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        with tempfile.TemporaryDirectory() as directory:
            ctranslate2.converters.TransformersConverter(workload.model).convert(directory, force=True)
            model_class = ctranslate2.Translator if workload.has_encoder else ctranslate2.Generator
            compute_type = "int8" if workload.dtype == "bfloat16" else workload.dtype
            self.model = model_class(
                directory,
                compute_type=compute_type,
                inter_threads=worker_count,
                intra_threads=core_count // worker_count,
            )

    def __call__(self, workload: Workload) -> tuple[int, int]:
        options, tokenizer = workload.options, self.tokenizer
        prompts = [
            tokenizer.convert_ids_to_tokens(ids) for ids in _encode_prompts(tokenizer, workload.prompts)
        ]
        outputs = (
            self._translate(prompts, options) if workload.has_encoder else self._generate(prompts, options)
        )
        tokenizer.batch_decode(outputs, skip_special_tokens=True)
        return sum(map(len, prompts)), sum(map(len, outputs))

    def _translate(self, prompts: list[list[str]], options: dict) -> list[list[int]]:
        results = self.model.translate_batch(
            prompts,
            max_batch_size=self.batch_size,
            beam_size=options["num_beams"],
            max_decoding_length=options["max_new_tokens"],
        )
        return [self.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    def _generate(self, prompts: list[list[str]], options: dict) -> list[list[int]]:
        texts = [""] * len(prompts)

        def has_stop_string(step) -> bool:
            texts[step.batch_id] += self.tokenizer.decode([step.token_id])
            return any(stop in texts[step.batch_id] for stop in options["stop_strings"])

        results = self.model.generate_batch(
            prompts * options.get("num_return_sequences", 1),
            max_batch_size=self.batch_size,
            max_length=options["max_new_tokens"],
            min_length=options.get("min_new_tokens", 0),
            include_prompt_in_result=False,
            repetition_penalty=options.get("repetition_penalty", 1),
            sampling_topk=0 if "temperature" in options else 1,
            sampling_topp=options.get("top_p", 1),
            sampling_temperature=options.get("temperature", 1),
            callback=has_stop_string if "stop_strings" in options else None,
        )
        return [result.sequences_ids[0] for result in results]


ENGINES = {
    "vllm": Vllm,
    "vllm-float32": VllmFloat32,
    "transformers": Transformers,
    "ctranslate2": CTranslate2,
}
