"""Checks that a checkpoint's tensors are exactly those that its config describes."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping

from flax import nnx

from jaxgen.checkpoints.formats.matrix import QuantisedMatrix, Tensor
from jaxgen.checkpoints.parts import Parts
from jaxgen.checkpoints.tensors import FLOAT_DTYPES
from jaxgen.errors import JaxgenError
from jaxgen.models.sources import Sources, is_skipped

# Tensors that older versions of transformers saved, and that no version reads.
_BUFFERS = re.compile(
    r"""(^|\.)(
        rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)
        | position_ids
        | (attn|attention)\.(masked_)?bias  # The causal mask of GPT-2 and GPT-Neo.
        | (encoder|decoder)\.version
        | EncDecAttention\.relative_attention_bias\.weight
    )$""",
    re.VERBOSE,
)
# Parts that text generation does not use. `mtp` is the head for multi-token prediction.
OTHER_MODALITIES = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|mm_projector|embed_vision|embed_audio|mtp)\."
)
_MAX_LISTED_NAMES = 3


def is_bypassed(tensor_name: str, sources: Sources) -> bool:
    """Returns whether a tensor belongs to a part of the model that text generation does not use."""
    return bool(OTHER_MODALITIES.match(tensor_name)) or is_skipped(tensor_name, sources)


def check_unused_tensors(parts: Parts, tensors: Mapping[str, Tensor], sources: Sources) -> None:
    used = {part.tensor.name for part in itertools.chain(*parts.values()) if part.tensor}
    unused = sorted(
        name
        for name in tensors.keys() - used
        if not (_BUFFERS.search(name) or is_bypassed(name, sources) or _is_placeholder_bias(name, tensors))
    )
    if unused:
        listed = ", ".join(f"`{name}`" for name in unused[:_MAX_LISTED_NAMES])
        more = f" and {count} more" if (count := len(unused) - _MAX_LISTED_NAMES) > 0 else ""
        raise JaxgenError(
            f"The checkpoint has tensors that the model in its config does not use: {listed}{more}. "
            "Ignoring them could change the output. Correct config.json, or remove them."
        )


def _is_placeholder_bias(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """AutoGPTQ saves a bias of zeros for each quantised module that has none."""
    module, _, kind = name.rpartition(".")
    is_quantised = isinstance(tensors.get(f"{module}.weight"), QuantisedMatrix)
    return kind == "bias" and is_quantised and not tensors[name].read().any()


def check_shapes(parameters: Mapping[str, nnx.Param], parts: Parts, vocab_size: int) -> None:
    output_counts: dict[tuple[Tensor, bool], int] = defaultdict(int)
    for path, parameter in parameters.items():
        stored = [part for part in parts[path] if part.tensor]
        output_rank = len(parameter.shape) - len(parts[path][0].input_shape)
        expected = [math.prod(parameter.shape[:output_rank]), *parameter.shape[output_rank:]]
        output_count = sum(len(part.outputs) for part in parts[path])
        if parameter.axes[0] == "vocab":  # The parameter is padded, and so may the tensor be.
            expected[0] = output_count if vocab_size <= output_count <= expected[0] else vocab_size
        for part in stored:
            assert part.tensor
            if part.tensor.dtype not in FLOAT_DTYPES:
                raise JaxgenError(
                    f"The tensor `{part.tensor.name}` has dtype {part.tensor.dtype}, "
                    "but no scales that the config's `quantization_config` describes."
                )
            if part.expert_count not in (None, parameter.shape[0]):
                raise JaxgenError(
                    f"The tensor `{part.tensor.name}` stacks {part.expert_count} experts, "
                    f"but the config requires {parameter.shape[0]}."
                )
            if (actual := [output_count, *part.input_shape]) != expected:
                others = f", with {len(stored) - 1} more that it is fused with," if len(stored) > 1 else ""
                raise JaxgenError(
                    f"The tensor `{part.tensor.name}`{others} has shape {actual}, "
                    f"but the config requires {expected}."
                )
            key = part.tensor, part.transposed
            output_counts[key] = max(output_counts[key], part.outputs[-1] + 1)

    # The config also says where a tensor that holds several parameters ends.
    for (tensor, transposed), count in output_counts.items():
        if tensor.shape[-1 if transposed else 0] != count:
            raise JaxgenError(
                f"The tensor `{tensor.name}` has shape {list(tensor.shape)}, "
                f"but the config requires {count} outputs."
            )
