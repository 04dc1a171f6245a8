"""Other engines' options: those that have another name here, and those that are unsupported."""

OPTION_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
    "stop_sequences": "stop_strings",
    "stop_token_ids": "eos_token_id",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "negative_prompt_ids": "negative_prompt",
    "n": "num_return_sequences",
    "include_stop_str_in_output": "include_stop_string",
}

# transformers options that would change the tokens, each with the value that turns it off.
UNSUPPORTED: dict[str, object] = {
    "top_h": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "penalty_alpha": 0.0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "max_time": None,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "return_timestamps": False,
}
# transformers options for its implementation or its return value. In a checkpoint they are metadata.
RUNTIME_OPTIONS = frozenset(
    """assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind
    cache_config cache_implementation compile_config continuous_batching_config disable_compile is_assistant
    low_memory max_cache_len max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    output_attentions output_hidden_states output_logits output_scores prefill_chunk_size
    prompt_lookup_num_tokens return_dict_in_generate speculation_type target_lookbehind use_cache
    use_mtp""".split()  # noqa: SIM905
)
SAMPLING_ONLY = frozenset({"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"})


def is_unsupported_but_off(name: str, value: object) -> bool:
    return name in UNSUPPORTED and (value is None or value == UNSUPPORTED[name])


def explain_foreign(name: str) -> str | None:
    if name in OPTION_ALIASES:
        return f"Unknown option `{name}`. jaxgen calls it `{OPTION_ALIASES[name]}`."
    if name in UNSUPPORTED or name in RUNTIME_OPTIONS:
        return f"The transformers option `{name}` is not supported."
    return None
