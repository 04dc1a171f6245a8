"""A mixture of experts (MoE) layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxgen.kernels.grouped_matmul import XlaGroupedMatmul
from jaxgen.kernels.grouped_matmul_interface import ExpertShape, ExpertWeight, GroupedMatmul
from jaxgen.kernels.matmul import contract, project
from jaxgen.kernels.operands import Normalisation
from jaxgen.models.architecture import Architecture, ClampedSwiglu, ExpertRouting, GroupLimit
from jaxgen.models.layers import MLP, BoundMatmul, Hidden, Linear, Norm, Weight, resolve_activation
from jaxgen.sharding import REPLICA_AXES, partition

type Choices = Int[Array, "tokens chosen"]
type RoutingWeights = Float[Array, "tokens chosen"]


class Experts(nnx.Module):
    """Expert parallelism: a replica's devices split the experts, and any surplus splits their width.

    Every device has all of the replica's tokens. It computes those that chose its experts, and one `psum`
    combines the results.
    """

    def __init__(self, arch: Architecture, routing: ExpertRouting) -> None:
        self.routing, self.activation, has_bias = routing, resolve_activation(arch), bool(routing.clamp)
        experts, embed, inner = ("experts", routing.experts), (None, arch.embed), ("expert_mlp", routing.mlp)
        scores = None, routing.experts
        # Selection biases are large beside the differences between scores, so they need float32.
        router_dtype = jnp.float32 if routing.group_limit else arch.dtype
        self.router = Linear(embed, scores, bias=has_bias, dtype=router_dtype)
        self.selection_bias = Weight(router_dtype, scores) if routing.group_limit else None
        self.gate = Linear(embed, experts, inner, bias=has_bias, dtype=arch.dtype)
        self.up = Linear(embed, experts, inner, bias=has_bias, dtype=arch.dtype)
        self.down = Linear(inner, experts, embed, bias=has_bias, dtype=arch.dtype)
        self.router_norm, self.input_norm, self.out_norm = (
            Norm(arch) if routing.separate_norms else None for _ in range(3)
        )
        self.router_scales = Weight(arch.dtype, scores) if routing.separate_norms else None

    def __call__(
        self,
        x: Hidden,
        is_live: Bool[Array, "tokens"],
        mesh: Mesh,
        backend: GroupedMatmul | None = None,
        *,
        norm: Normalisation | None = None,
    ) -> Hidden:
        """Without a `backend` it uses the reference, which is differentiable."""
        norm = self.input_norm.normalisation if self.input_norm else norm
        inputs = norm(x) if norm else x
        router_inputs = self.router_norm.normalisation(x) * x.shape[1] ** -0.5 if self.router_norm else inputs
        routing_weights, chosen = self._route(router_inputs)
        chosen = jnp.where(is_live[:, None], chosen, -1)
        outputs = self._run_experts(inputs, routing_weights, chosen, mesh, backend)
        if self.down.bias is not None:
            by_expert = (jax.nn.one_hot(chosen, self.routing.experts) * routing_weights[..., None]).sum(
                axis=1
            )
            outputs += contract("te,eo->to", by_expert, self.down.bias[...])
        return self.out_norm.normalisation(outputs) if self.out_norm else outputs

    def _route(self, x: Hidden) -> tuple[RoutingWeights, Choices]:
        routing, logits = self.routing, project(x, self.router.projection)
        if routing.group_limit and self.selection_bias:
            scores = jax.nn.sigmoid(logits)
            candidates = _mask_groups(scores + self.selection_bias(), routing.group_limit)
            chosen = jax.lax.top_k(candidates, routing.chosen)[1]
            weights = jnp.take_along_axis(scores, chosen, axis=1)
        else:
            weights, chosen = jax.lax.top_k(jax.nn.softmax(logits), routing.chosen)
        if routing.renormalise:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20  # All chosen sigmoids can underflow.
        return weights * (self.router_scales()[chosen] if self.router_scales else routing.scale), chosen

    def _run_experts(
        self,
        x: Hidden,
        routing_weights: RoutingWeights,
        chosen: Choices,
        mesh: Mesh,
        backend: GroupedMatmul | None,
    ) -> Hidden:
        """Returns the weighted sum of the chosen experts' outputs, without the bias of `down`."""
        layers, clamp = (self.gate, self.up, self.down), self.routing.clamp
        weight_specs = tuple(partition(*layer.weight.axes) for layer in layers)
        specs = partition("tokens"), weight_specs, partition("experts", "expert_mlp")

        @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=partition("tokens"), check_vma=False)
        def run_on_device(
            by_token: tuple[Array, ...], weights: tuple[ExpertWeight, ...], biases: tuple
        ) -> Array:
            (x, routing_weights, chosen), (gate, up, down) = by_token, weights
            matmul = _resolve_backend(backend, up)
            chosen -= jax.lax.axis_index(partition("experts")[0]) * up.shape[0]
            groups = matmul.plan(chosen, up.shape[0])
            if clamp:
                row_experts = (
                    jnp.zeros_like(groups.token_indices).at[groups.row_indices].set(chosen, mode="drop")
                )
                gates, values = (
                    matmul(x, weight, groups) + bias[row_experts]
                    for weight, bias in zip((gate, up), biases, strict=True)
                )
                inner = _apply_clamped_swiglu(gates, values, clamp)
            else:
                inner = matmul(x, up, groups, gate=gate, activation=self.activation)
            outputs = groups.scatter(matmul(inner, down, groups, is_sorted=True))
            return jax.lax.psum((outputs * routing_weights[..., None]).sum(axis=1), REPLICA_AXES)

        weights = tuple(layer.weight.get_value() for layer in layers)
        biases = self.gate.projection.bias, self.up.projection.bias
        return run_on_device((x, routing_weights, chosen), weights, biases)


class SharedExpert(MLP):
    """An expert that takes every token."""

    def __init__(self, arch: Architecture, routing: ExpertRouting) -> None:
        super().__init__(arch, routing.shared_mlp)
        embed = None, arch.embed
        self.router = Linear(embed, (None, 1), bias=False, dtype=arch.dtype) if routing.shared_gate else None
        self.out_norm = Norm(arch) if routing.separate_norms else None

    def compute_output(self, x: Hidden, norm: Normalisation | None, matmul: BoundMatmul) -> Hidden:
        outputs = matmul(self(x, norm, matmul), self.down.projection)
        if self.router:
            outputs *= jax.nn.sigmoid(project(norm(x) if norm else x, self.router.projection))
        return self.out_norm.normalisation(outputs) if self.out_norm else outputs


def _mask_groups(scores: Float[Array, "tokens experts"], limit: GroupLimit) -> Float[Array, "tokens experts"]:
    """Keeps the scores of the groups whose two highest scores have the largest sum."""
    if limit.chosen == limit.groups:
        return scores
    grouped = scores.reshape(len(scores), limit.groups, -1)
    chosen = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=2), limit.chosen)[1]
    is_chosen = (chosen[..., None] == jnp.arange(limit.groups)).any(axis=1)
    return jnp.where(is_chosen[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _apply_clamped_swiglu(gates: Array, values: Array, clamp: ClampedSwiglu) -> Array:
    gates, values = gates.clip(max=clamp.limit), values.clip(-clamp.limit, clamp.limit)
    return gates * jax.nn.sigmoid(clamp.alpha * gates) * (values + 1)


def find_expert_shape(model: object, slice_count: int) -> ExpertShape | None:
    """Returns the shape of one of `slice_count` slices of an expert, if `model` has experts."""
    for leaf in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Experts)):
        if isinstance(leaf, Experts):
            shape = ExpertShape.from_weight(leaf.up.weight.get_value())
            return shape._replace(width=shape.width // slice_count)
    return None


def _resolve_backend(backend: GroupedMatmul | None, up: ExpertWeight) -> GroupedMatmul:
    """A draft model shares the target model's back end, which may not take its shapes."""
    if backend is None or backend.find_unsupported_feature(ExpertShape.from_weight(up)):
        return XlaGroupedMatmul()
    return backend
