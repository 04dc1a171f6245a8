"""Builds and runs transformers' models."""

import json

import torch
import transformers
from safetensors import safe_open

from tests.seeded import write_checkpoint


def generate_sequences(model, ids, **options):
    """Returns the new tokens of each returned sequence, without padding, and the beams' scores."""
    inputs = torch.tensor([ids])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = output.sequences[:, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()
    if "beam_indices" not in output:
        return rows, None
    lengths = (output.beam_indices >= 0).sum(dim=1).tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)], output.sequences_scores.tolist()


def generate_tokens(model, ids, *, repetition_penalty=None, prompt_ignore_length=0, **options):
    processors = []
    if repetition_penalty:
        ignored = len(ids) if prompt_ignore_length == "all" else min(prompt_ignore_length, len(ids))
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty, ignored))
    return generate_sequences(model, ids, logits_processor=processors, **options)[0][0]


def compute_logprobs(logits, targets):
    return [round(value, 5) for value in logits[0].log_softmax(-1)[range(len(targets)), targets].tolist()]


def read_shapes(file):
    with safe_open(file, "numpy") as saved:
        return {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118


def create_seeded_model(config, directory):
    """Returns a model with seeded weights, and the names and shapes under which transformers saves them."""
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model_class = (
        transformers.AutoModelForSeq2SeqLM if parsed.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    if parsed.model_type in ("qwen3_5", "qwen3_5_moe"):  # The causal class would drop the vision tower.
        model_class = transformers.AutoModelForImageTextToText
    model_class.from_config(parsed).save_pretrained(directory)
    shapes = read_shapes(directory / "model.safetensors")
    if config.get("tie_word_embeddings") is False:
        shapes.setdefault("lm_head.weight", shapes.get("shared.weight"))
    (directory / "generation_config.json").unlink()
    write_checkpoint(directory, config, shapes)
    return model_class.from_pretrained(directory, attn_implementation="eager"), shapes
