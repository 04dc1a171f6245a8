"""Chooses every operation's back end from a model's weights, its cache and its layout."""

from jaxgen.decode.speculation import Drafted
from jaxgen.kernels.matmul import XlaMatmul
from jaxgen.kernels.quantised import list_quantised_weights
from jaxgen.kernels.selection import KernelChoice, choose_grouped_matmul, choose_kernels
from jaxgen.models.experts import find_expert_shape
from jaxgen.models.protocol import Model
from jaxgen.models.transformer import Transformer
from jaxgen.planning.mesh import Layout


def choose_model_kernels(model: Model, layout: Layout) -> KernelChoice:
    platform, is_hopper = layout.hardware.platform, layout.hardware.is_hopper
    choice = choose_kernels(model.spec, platform, is_hopper, layout.local_rules, layout.hardware.tpu_version)
    if choice.kernels.matmul.skips_padding and (reason := _find_unsupported_matmul(model)):
        choice = choice.replace_backend("matmul", XlaMatmul(), reason)
    if shape := find_expert_shape(model, layout.rules.expert_slice):
        choice = choice.replace_backend("grouped_matmul", *choose_grouped_matmul(shape, platform, is_hopper))
    return choice


def _find_unsupported_matmul(model: Model) -> str | None:
    from jaxgen.kernels.cpu.matmul import find_unsupported_weight  # Numba is slow to import.

    if not isinstance(model.target if isinstance(model, Drafted) else model, Transformer):
        return "a model of your own runs its own matmuls"
    return next(filter(None, map(find_unsupported_weight, list_quantised_weights(model))), None)
