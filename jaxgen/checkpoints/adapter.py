"""Merges a PEFT LoRA (Hu et al., 2021) into the weights while they are read."""

import dataclasses
import math
import re
from collections import defaultdict

import numpy as np

from jaxgen.checkpoints.checkpoint import ADAPTER_WEIGHTS_NAME, Checkpoint
from jaxgen.checkpoints.parts import EMBEDDING_PATH, HEAD_PATH, Part, Parts
from jaxgen.checkpoints.tensors import LowRankUpdate, StoredTensor
from jaxgen.checkpoints.validation import OTHER_MODALITIES
from jaxgen.errors import JaxgenError
from jaxgen.models.architecture import Architecture

# PEFT's other initialisations, such as PiSSA, subtract from the base weights before training.
_SUPPORTED_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Fields of the config that a merge follows, or that matter only in training. Any other must be unset.
_SUPPORTED_FIELDS = re.compile(
    r"""peft_type | peft_version | task_type | base_model_name_or_path | revision | auto_mapping
    | inference_mode | runtime_config | megatron_config | megatron_core | qalora_group_size
    | r | rank_pattern | lora_alpha | alpha_pattern | use_rslora | lora_dropout | fan_in_fan_out | bias
    | target_modules | exclude_modules | layers_to_transform | layers_pattern | modules_to_save
    | ensure_weight_tying | modules_to_tie | target_modules_to_tie | merge_weights | unsloth_fixed
    | init_lora_weights | (loftq|eva|corda|astra|lora_ga|velora)_config""",
    re.VERBOSE,
)
_FACTOR_NAME = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.weight)?")

type _Factors = dict[str, StoredTensor]  # `A` and `B`.
type _Location = tuple[str, int]  # A parameter's path, and the index of one of its parts.


class Adapter:
    def __init__(self, files: Checkpoint) -> None:
        self.files, self._config = files, files.read_json("adapter_config.json") or {}
        if self._config.get("peft_type") != "LORA":
            raise JaxgenError(f"The `adapter` {files.name} has no adapter_config.json of a PEFT LoRA.")
        for name, value in self._config.items():
            if value and not _SUPPORTED_FIELDS.fullmatch(name):
                raise JaxgenError(f"The adapter sets `{name}` to {value!r}, which is not supported.")
        if (initialisation := self._config.get("init_lora_weights")) not in _SUPPORTED_INITIALISATIONS:
            raise JaxgenError(
                f"The adapter's `init_lora_weights` is {initialisation!r}, which may have changed the base "
                "weights. Convert it to a plain LoRA with PEFT's `path_initial_model_for_weight_conversion`."
            )

    def merge_into(self, parts: Parts, arch: Architecture) -> Parts:
        """Returns `parts` with the adapter's tensors and low-rank updates, as PEFT's forward applies them."""
        parts = {path: list(parameter_parts) for path, parameter_parts in parts.items()}
        locations, (tensors, factors) = _index_by_name(parts), self._read_header()
        is_tied = arch.tied_head and parts[HEAD_PATH][0].has_same_source(parts[EMBEDDING_PATH][0])

        def find_locations(name: str, *, is_base_weight: bool) -> list[_Location]:
            """A tie shares the base weight, but not the factors or copies that PEFT puts beside it."""
            if name not in locations:
                raise JaxgenError(f"The adapter changes `{name}`, a weight that this model lacks.")
            path = locations[name][0][0]
            if not is_base_weight and path == EMBEDDING_PATH and arch.encoder and not arch.encoder.mel_bins:
                raise JaxgenError(f"The adapter changes `{name}`, which the encoder and the decoder share.")
            if is_base_weight and is_tied and path in (EMBEDDING_PATH, HEAD_PATH):
                return [(EMBEDDING_PATH, 0), (HEAD_PATH, 0)]
            return locations[name]

        for name in sorted(tensors, key=self._is_module_to_save):  # A copy wins over a base weight.
            for path, index in find_locations(name, is_base_weight=not self._is_module_to_save(name)):
                parts[path][index] = parts[path][index].with_tensor(tensors[name])
        for module, module_factors in factors.items():
            module_locations = find_locations(f"{module}.weight", is_base_weight=False)
            path, index = module_locations[0]
            update = self._read_update(module, module_factors, parts[path][index])
            for path, index in module_locations:
                parts[path][index] = dataclasses.replace(parts[path][index], update=update)
        return parts

    def _read_header(self) -> tuple[dict[str, StoredTensor], dict[str, _Factors]]:
        """Returns the whole tensors by their names in the model, and the factors by module."""
        tensors: dict[str, StoredTensor] = {}
        factors: dict[str, _Factors] = defaultdict(dict)
        for name, tensor in self.files.read_header(ADAPTER_WEIGHTS_NAME).items():
            name = name.removeprefix("base_model.model.")
            if OTHER_MODALITIES.match(name):
                continue
            if match := _FACTOR_NAME.fullmatch(name):
                factors[match["module"]][match["side"]] = tensor
            else:
                tensors[name.replace(".base_layer", "")] = tensor
        return tensors, factors

    def _is_module_to_save(self, tensor_name: str) -> bool:
        return any(f"{module}." in tensor_name for module in self._config.get("modules_to_save") or ())

    def _read_update(self, module: str, factors: _Factors, part: Part) -> LowRankUpdate:
        if missing := {"A", "B"} - factors.keys():
            raise JaxgenError(
                f"The adapter has only one factor of `{module}`: `lora_{min(missing)}` is missing."
            )
        left, right = (factors[side].read().astype(np.float32) for side in "BA")
        scale = self._compute_scale(module, rank=len(right))
        if part.transposed or "lora_embedding" in factors["A"].name:
            left, right = right.T, left.T
        if (len(left), *right.shape[1:]) != part.stored_shape or left.shape[1:] != right.shape[:1]:
            raise JaxgenError(
                f"The adapter's factors of `{module}` have shapes {list(factors['A'].shape)} and "
                f"{list(factors['B'].shape)}, but the model's weight has shape {list(part.stored_shape)}."
            )
        return LowRankUpdate(left, right, scale)

    def _compute_scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        alphas = (
            alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        alpha = next(alphas, self._config.get("lora_alpha", 8))  # PEFT's default.
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _index_by_name(parts: Parts) -> dict[str, list[_Location]]:
    """Maps each name that a tensor may have to the parts that are read from it."""
    locations = defaultdict(list)
    for path, parameter_parts in parts.items():
        for index, part in enumerate(parameter_parts):
            for name in part.names:
                locations[name].append((path, index))
    return locations
