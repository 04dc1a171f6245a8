"""Estimates speed from a chip's bandwidth and FLOP/s, by the roofline model (Williams et al., 2009).

Each operation takes the longer of its memory traffic and its arithmetic. Collectives and the host's work
are not modelled.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxgen.cache.kinds import FullPages, Latent, RecurrentState, SharedPages
from jaxgen.models.architecture import Architecture
from jaxgen.models.parameters import count_weight_bytes, get_named_parameters
from jaxgen.models.transformer import Transformer
from jaxgen.planning.chips import Chip
from jaxgen.planning.memory import MemoryPlan
from jaxgen.planning.mesh import Layout

EFFICIENCY = 0.65  # The fraction of both limits that the Llama-3-8B shape was measured to reach on an H100.


class Workload(NamedTuple):
    request_count: float
    prompt_tokens: float  # The mean for each request.
    new_tokens: float
    beams: int = 1
    samples: float = 1  # Requests that share one prompt's prefill.


class Estimate(NamedTuple):
    seconds: float
    tokens_per_second: float  # Generated tokens, or prompt tokens if the workload generates none.
    batch_size: int  # On each replica.


class _Matmul(NamedTuple):
    bytes: int
    flops_per_second: float
    flops_per_token: float
    active_fraction: float  # Of the weight that one token reads: below 1 for experts.
    in_prefill: bool
    in_decode: bool


@dataclass
class Roofline:
    """One replica, whose devices are assumed to share all work equally."""

    model: Transformer
    chip: Chip
    device_count: int

    def __post_init__(self) -> None:
        scale = EFFICIENCY * self.device_count
        self._bytes_per_second = scale * self.chip.gigabytes_per_second * 1e9
        self._flops_per_second = scale * self.chip.bf16_teraflops * 1e12
        self._matmuls = self._list_matmuls()

    def estimate_prefill_seconds(self, prompt_tokens: float) -> float:
        """For one prompt, in full chunks, so that only arithmetic counts."""
        arch = self.model.arch.encoder or self.model.arch
        matmul_seconds = sum(
            matmul.flops_per_token / matmul.flops_per_second for matmul in self._matmuls if matmul.in_prefill
        )
        attention_flops = sum(flops for _, flops in self._list_attention_costs(arch, prompt_tokens / 2))
        return prompt_tokens * (matmul_seconds + attention_flops / self._flops_per_second)

    def estimate_step_seconds(self, row_count: int, context_tokens: float) -> float:
        matmul_seconds = sum(
            max(
                matmul.bytes * (1 - (1 - matmul.active_fraction) ** row_count) / self._bytes_per_second,
                matmul.flops_per_token * row_count / matmul.flops_per_second,
            )
            for matmul in self._matmuls
            if matmul.in_decode
        )
        attention_seconds = sum(
            max(byte_count / self._bytes_per_second, flops / self._flops_per_second)
            for byte_count, flops in self._list_attention_costs(self.model.arch, context_tokens)
        )
        return matmul_seconds + row_count * attention_seconds

    def _list_attention_costs(self, arch: Architecture, key_count: float) -> Iterator[tuple[float, float]]:
        """Yields each layer's bytes of cache traffic and its FLOPs, for a token that follows `key_count`."""
        kinds, itemsize = list(map(arch.get_layer_cache, arch.layers)), self.model.spec.storage_dtype.itemsize
        for layer, kind in zip(arch.layers, kinds, strict=True):
            visible_count = min(key_count, layer.scoring.window or math.inf)
            match kinds[kind.layer] if isinstance(kind, SharedPages) else kind:
                case RecurrentState(heads=heads, shapes=shapes):  # float32, read and written.
                    size = heads * sum(map(math.prod, shapes))
                    yield 2 * 4 * size, 6 * size
                case Latent(width=width):
                    yield visible_count * width * itemsize, visible_count * 4 * arch.heads * width
                case FullPages(kv_heads=kv_heads, head_dim=width):
                    yield (
                        visible_count * 2 * kv_heads * width * itemsize,
                        visible_count * 4 * arch.heads * width,
                    )

    def _list_matmuls(self) -> list[_Matmul]:
        arch, chip, matmuls = self.model.arch, self.chip, []
        routing = next((layer.routing for layer in arch.layers if layer.routing), None)
        head_name = "embedding" if arch.tied_head else "head"
        for path, parameter in get_named_parameters(self.model).items():
            weight, module = parameter.get_value(), path.partition(".")[0]
            if (
                len(weight.shape) < 2
                or module in {"embedding", "positions"} - {head_name}
                or ".table." in path
            ):
                continue  # A table is indexed, not multiplied.
            is_fp8 = getattr(weight, "quantises_inputs", False)
            speedup = chip.fp8_teraflops / chip.bf16_teraflops if is_fp8 and chip.fp8_teraflops else 1
            fraction = routing.chosen / routing.experts if routing and "experts" in parameter.axes else 1
            is_encoder = module in ("encoder", "audio")
            matmuls.append(
                _Matmul(
                    bytes=count_weight_bytes(weight),
                    flops_per_second=self._flops_per_second * speedup,
                    flops_per_token=2 * math.prod(weight.shape) * fraction,
                    active_fraction=fraction,
                    in_prefill=is_encoder if arch.encoder else module != head_name,
                    in_decode=not is_encoder,
                )
            )
        return matmuls


def estimate_job(model: Transformer, layout: Layout, plan: MemoryPlan, workload: Workload) -> Estimate | None:
    """Returns None for hardware with no published limits. Rows run in full batches, one after another."""
    if not layout.hardware.chip:
        return None
    roofline = Roofline(model, layout.hardware.chip, layout.replica_size)
    request_count = math.ceil(workload.request_count / layout.data)
    context_tokens = workload.prompt_tokens + workload.new_tokens / 2
    max_rows = min(plan.max_batch_size, plan.page_count // math.ceil(context_tokens / plan.page_size))
    batch_size = min(max(max_rows * layout.rules.group_count // workload.beams, 1), request_count)

    full_batch_count, remainder = divmod(request_count, batch_size)
    step_seconds = sum(
        count * roofline.estimate_step_seconds(size * workload.beams, context_tokens)
        for count, size in ((full_batch_count, batch_size), (1, remainder))
    )
    prompt_count = max(request_count / workload.samples, 1)
    seconds = prompt_count * roofline.estimate_prefill_seconds(workload.prompt_tokens)
    seconds += workload.new_tokens * step_seconds
    token_count = workload.request_count * (workload.new_tokens or workload.prompt_tokens)
    return Estimate(seconds, token_count / seconds, batch_size)
