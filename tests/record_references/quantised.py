"""Tiny checkpoints that each quantised format's own library packs and dequantises.

    .peers/bin/pip install --no-deps autoawq gptqmodel defuser device-smi logbar pypcre tokenicer torchao
    .peers/bin/python -m tests.record_references quantised

It writes the packed tensors to `tests/references/quantised/`. The tokens are those of transformers' model
with the dequantised weights.
"""

import json
import re
import tempfile
import types
import zlib
from pathlib import Path

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.record_references.models import create_seeded_model, generate_tokens
from tests.seeded import create_prompts

DIRECTORY = Path(__file__).parents[1] / "references" / "quantised"
SIZES = {
    "vocab_size": 320,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA, PHI3 = (SIZES | {"model_type": name} for name in ("llama", "phi3"))
MOE = SIZES | {
    "model_type": "qwen3_moe",
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def describe_compressed(format, targets=("re:.*o_proj",), **weights):
    group = {"targets": list(targets), "weights": weights}
    fields = {"config_groups": {"group_0": group}, "format": format, "ignore": ["lm_head"]}
    return QuantizationConfig(**fields, quantization_status="compressed").model_dump(mode="json")


def select_output_projection(config):
    return config | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
# A config, its `quantization_config`, and a pattern for the names of the tensors to pack.
CASES = {
    "fp8": (
        MOE,
        FineGrainedFP8Config(
            weight_block_size=(16, 32), modules_to_not_convert=["self_attn", "mlp.gate"]
        ).to_dict(),
        r"experts",
    ),
    "mxfp4": (
        GPT_OSS,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        r"experts.*proj$",
    ),
    "awq": (
        MOE,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
        r"_proj",
    ),
    "gptq_activation_order": (LLAMA, GPTQ | {"sym": False, "desc_act": True}, r"_proj"),
    "gptq_v2": (
        LLAMA,
        select_output_projection(GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}),
        r"o_proj",
    ),
    "gptq_symmetric": (
        LLAMA,
        GPTQ | {"sym": True, "group_size": -1, "dynamic": {"-:model.*(mlp|[qkv]_proj)": {}}},
        r"o_proj",
    ),
    "gptq_int8": (
        LLAMA,
        select_output_projection(GPTQ | {"bits": 8, "sym": True, "desc_act": True}),
        r"o_proj",
    ),
    "gptq_int8_asymmetric": (LLAMA, select_output_projection(GPTQ | {"bits": 8, "sym": False}), r"o_proj"),
    "compressed_int4": (PHI3, describe_compressed("pack-quantized", ["Linear"], **INT4), r"_proj"),
    **{
        f"compressed_{name}": (LLAMA, describe_compressed(format, **weights), r"o_proj")
        for name, format, weights in [
            ("int4_asymmetric", "pack-quantized", INT4 | {"symmetric": False}),
            ("int4_activation_order", "pack-quantized", INT4 | {"actorder": "group"}),
            ("int8_packed", "pack-quantized", INT4 | {"num_bits": 8}),
            ("int8", "int-quantized", {"strategy": "channel"}),
            ("int8_asymmetric", "int-quantized", {"strategy": "channel", "symmetric": False}),
            ("fp8_tensor", "float-quantized", {"type": "float", "strategy": "tensor"}),
            ("fp8_channel", "float-quantized", {"type": "float", "strategy": "channel"}),
            (
                "fp8_block",
                "float-quantized",
                {"type": "float", "strategy": "block", "block_structure": [48, 32]},
            ),
        ]
    },
}


def draw_group_indices(input_count, group_size, is_shuffled):
    """As in GPTQ, projections that share their inputs get one order."""
    indices = torch.arange(input_count, dtype=torch.int32) // group_size
    return (
        indices[torch.randperm(input_count, generator=torch.Generator().manual_seed(0))]
        if is_shuffled
        else indices
    )


def compute_ranges(weight, group_indices):
    grouped = weight[:, group_indices.argsort(stable=True)].reshape(
        len(weight), int(group_indices.max()) + 1, -1
    )
    return grouped.amin(-1), grouped.amax(-1)


def compute_affine_parameters(weight, group_indices, bit_count, is_symmetric):
    """Returns float16 scales and unsigned zero points. The range is padded, since AutoAWQ does not clip."""
    low, high = compute_ranges(weight, group_indices)
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bit_count - 2.1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bit_count - 1)) if is_symmetric else (0.5 - low / scales).round()
    return scales, zeros


def create_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


# Each returns the packed tensors, by the suffix that replaces `weight`, and the dequantised weight.


def pack_fp8(weight, fields):
    quantiser = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(**fields))
    packed = Fp8Quantize(quantiser)._quantize_one("x.weight", weight)
    dequantised = Fp8Dequantize(quantiser)._dequantize_one(*packed.values(), torch.float32)
    return {name.removeprefix("x."): tensor for name, tensor in packed.items()}, dequantised


def pack_mxfp4(weight, fields):
    scales, codes = to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
    scales = scales.view(torch.uint8)
    blocks = codes.view(torch.uint8).reshape(*scales.shape, 16)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(
        blocks, scales, dtype=torch.float32
    )


def pack_awq(weight, fields):
    size = fields["group_size"]
    scales, zeros = compute_affine_parameters(
        weight, draw_group_indices(weight.shape[1], size, False), 4, False
    )
    module = WQLinear_GEMM.from_linear(create_linear(weight), 4, size, scales=scales.T, zeros=zeros.T)
    return module.state_dict(), dequantize_gemm(
        module.qweight, module.qzeros, module.scales.float(), 4, size
    ).T


def pack_gptq(weight, fields):
    (output_count, input_count), is_shuffled = weight.shape, fields.get("desc_act", False)
    bits, size, sym = fields["bits"], fields["group_size"], fields["sym"]
    indices = draw_group_indices(input_count, input_count if size == -1 else size, is_shuffled)
    module = TorchLinear(
        bits=bits,
        group_size=size,
        sym=sym,
        desc_act=is_shuffled,
        in_features=input_count,
        out_features=output_count,
        bias=False,
    )
    module.pack_original(
        create_linear(weight), *compute_affine_parameters(weight, indices, bits, sym), indices
    )
    stored_scales, module.scales = module.scales, module.scales.float()
    dequantised = module.dequantize_weight().T
    if fields.get("checkpoint_format") != "gptq_v2":
        convert_gptq_v2_to_v1_format_module(module, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return {name: getattr(module, name) for name in ("qweight", "qzeros", "g_idx")} | {
        "scales": stored_scales
    }, dequantised


def pack_compressed(weight, fields):
    scheme = QuantizationConfig(**fields).config_groups["group_0"]
    arguments, state = scheme.weights, {"weight": weight}
    block_outputs, size = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    indices = draw_group_indices(weight.shape[1], size, arguments.actorder == "group")
    low, high = compute_ranges(weight, indices)
    if arguments.actorder == "group":
        state["weight_g_idx"] = indices
    if arguments.strategy == "tensor":
        low, high = low.amin().reshape(1), high.amax().reshape(1)
    elif arguments.strategy == "block":
        low = torch.stack([block.amin(0) for block in low.split(block_outputs)])
        high = torch.stack([block.amax(0) for block in high.split(block_outputs)])
    scales, state["weight_zero_point"] = calculate_qparams(low, high, arguments)
    state["weight_scale"] = scales.bfloat16().float()
    compressor = BaseCompressor.get_value_from_registry(fields["format"])
    packed = compressor.compress(state, scheme)
    dequantised = compressor.decompress(packed, scheme)["weight"]
    if arguments.strategy == "block":  # `decompress` of version 0.17 guesses a wrong size for partial blocks.
        dequantised = dequantize(packed["weight"], packed["weight_scale"], args=arguments)
    return packed | {"weight_scale": scales.bfloat16()}, dequantised


PACKERS = {
    "fp8": pack_fp8,
    "mxfp4": pack_mxfp4,
    "awq": pack_awq,
    "gptq": pack_gptq,
    "compressed-tensors": pack_compressed,
}


def record_references():
    DIRECTORY.mkdir(exist_ok=True)
    for case, (config, fields, pattern) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            model, shapes = create_seeded_model(config, Path(directory))
            tensors, packed, checksums = load_file(f"{directory}/model.safetensors"), {}, {}
            for name in filter(re.compile(pattern).search, shapes):
                parts, dequantised = PACKERS[fields["quant_method"]](tensors[name].clone(), fields)
                assert (dequantised - tensors[name]).std() < 0.2 * tensors[name].std(), (case, name)
                packed |= {
                    name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()
                }
                tensors[name] = dequantised.contiguous()
                checksums[name] = zlib.crc32((tensors[name] + 0.0).numpy().tobytes())  # -0.0 becomes 0.0.
            save_file(packed, DIRECTORY / f"{case}.safetensors")
            save_file(tensors, f"{directory}/dequantised.safetensors", {"format": "pt"})
            Path(directory, "dequantised.safetensors").replace(f"{directory}/model.safetensors")
            model = type(model).from_pretrained(directory, attn_implementation="eager")
            yield (
                case,
                {
                    "config": config | {"quantization_config": json.loads(json.dumps(fields))},
                    "shapes": {name: shape for name, shape in shapes.items() if name not in checksums},
                    "checksums": checksums,
                    "tokens": [
                        generate_tokens(model, ids, max_new_tokens=16) for ids in create_prompts([3, 40])
                    ],
                },
            )
