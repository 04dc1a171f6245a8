"""Chooses the back ends for a model on some hardware."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxgen.cache.kinds import Latent
from jaxgen.cache.spec import ModelSpec
from jaxgen.kernels.grouped_matmul import XlaGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertShape, GroupedMatmul
from jaxgen.kernels.interface import Kernels
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.paged_attention import XlaPagedAttention
from jaxgen.sharding import ShardingRules

_FIELDS = {"matmul": "matmul", "paged_attention": "attention", "grouped_matmul": "grouped_matmul"}


class KernelChoice(NamedTuple):
    kernels: Kernels
    fallback_reasons: dict[str, str]  # By operation, where the platform's kernel cannot be used.

    def replace_backend(self, operation: str, backend: Any, reason: str | None) -> "KernelChoice":
        reasons = self.fallback_reasons | ({operation: reason} if reason else {})
        return KernelChoice(self.kernels._replace(**{_FIELDS[operation]: backend}), reasons)

    def describe(self) -> list[str]:
        reasons = {operation: f", because {reason}" for operation, reason in self.fallback_reasons.items()}
        return [
            f"{operation}: {backend.name}{reasons.get(operation, '')}"
            for operation, backend in zip(_FIELDS, self.kernels, strict=True)
            if backend
        ]


def choose_kernels(
    spec: ModelSpec, platform: str, is_hopper: bool, rules: ShardingRules, tpu_version: str | None = None
) -> KernelChoice:
    """`rules` are those of one host's mesh. Back ends are slow to import."""
    if platform == "cpu":
        from jaxgen.kernels.cpu.matmul import NumbaMatmul
        from jaxgen.kernels.cpu.paged_attention import NumbaPagedAttention

        if spec.fp8_cache:
            fallbacks = dict.fromkeys(("matmul", "paged_attention"), "the Numba kernels take no fp8")
            return KernelChoice(Kernels(XlaMatmul(), XlaPagedAttention()), fallbacks)
        if rules.abstract_mesh.size == 1:
            return KernelChoice(Kernels(NumbaMatmul(), NumbaPagedAttention()), {})
        reason = "the Numba kernel needs a mesh of one device"
        return KernelChoice(Kernels(XlaMatmul(), NumbaPagedAttention()), {"matmul": reason})

    specs = spec.attention_specs
    matmul = XlaMatmul(has_narrow_outputs=True)
    if platform == "tpu":
        from jaxgen.kernels.tpu.paged_attention import choose_tpu_attention

        attention, problem = choose_tpu_attention(specs, rules.tensor, tpu_version)
        return KernelChoice(Kernels(matmul, attention), {"paged_attention": problem} if problem else {})
    if problem := next(
        filter(None, (_find_unsupported_feature(candidate, is_hopper) for candidate in specs)), None
    ):
        return KernelChoice(Kernels(matmul, XlaPagedAttention()), {"paged_attention": problem})
    from jaxgen.kernels.gpu.paged_attention import HopperPagedAttention

    group_size = max(candidate.heads // candidate.kv_heads for candidate in specs if candidate.heads)
    attention = HopperPagedAttention(group_size=group_size, local_head_count=spec.kv_heads // rules.tensor)
    return KernelChoice(Kernels(matmul, attention), {})


def _find_unsupported_feature(spec: ModelSpec, is_hopper: bool) -> str | None:
    """Returns why the GPU's attention kernel cannot run one of `ModelSpec.attention_specs`."""
    if not is_hopper:
        return "the kernel needs a Hopper GPU"
    if spec.storage_dtype != jnp.bfloat16 and spec.storage_dtype.itemsize != 1:
        return f"the kernel needs a bfloat16 cache, not {spec.storage_dtype}"
    if spec.has_relative_bias:
        return "the kernel takes no relative position bias"
    if isinstance(spec.layer_caches[0], Latent):
        return "the kernel takes no latent cache"
    if spec.head_dim not in (64, 128, 256):
        return f"the kernel needs a `head_dim` of 64, 128 or 256, not {spec.head_dim}"
    if spec.heads is None or spec.heads > 64 * spec.kv_heads:
        return f"the kernel needs `heads` of at most 64 times `kv_heads`, not {spec.heads}"
    return None


def choose_grouped_matmul(
    shape: ExpertShape, platform: str, is_hopper: bool
) -> tuple[GroupedMatmul, str | None]:
    """Returns the back end, and the reason if it is the fallback. Back ends are slow to import."""
    backend: GroupedMatmul
    if platform == "cpu":
        from jaxgen.kernels.cpu.matmul import NumbaGroupedMatmul

        backend = NumbaGroupedMatmul()
    elif platform == "tpu":
        from jaxgen.kernels.tpu.grouped_matmul import MegabloxGroupedMatmul

        backend = MegabloxGroupedMatmul()
    elif is_hopper:
        from jaxgen.kernels.gpu.grouped_matmul import HopperFp8GroupedMatmul, HopperGroupedMatmul

        backend = HopperFp8GroupedMatmul() if shape.quantises_inputs else HopperGroupedMatmul()
    else:
        return XlaGroupedMatmul(), "the kernel needs a Hopper GPU"
    reason = backend.find_unsupported_feature(shape)
    return XlaGroupedMatmul() if reason else backend, reason
