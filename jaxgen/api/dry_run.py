"""Runs the engine's host code on shapes, with no weights and no devices, to find a job's programs."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding

from jaxgen.api.model_plan import ModelPlan
from jaxgen.decode import step
from jaxgen.decode.encoder import encode
from jaxgen.decode.speculation import Drafted
from jaxgen.engine.beams import group_by_beams
from jaxgen.engine.generation import Generation, decode_chunk
from jaxgen.engine.kv_cache import KVCache
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.scorer import ScoreRequest, run_scoring
from jaxgen.models.protocol import Model
from jaxgen.planning.buckets import choose_buckets
from jaxgen.sharding import put
from jaxgen.transforms.base import Request, TokenTable
from jaxgen.transforms.rules import Rules

_MODEL_FUNCTIONS = (encode, step.prefill, decode_chunk, step.run_forward)
_FINAL_FUNCTIONS = (decode_chunk, step.run_forward)  # The host needs their results to continue.


@dataclass(frozen=True)
class Program:
    """One of the engine's jitted functions, with its compiler options and the shapes of its arguments."""

    function: Any
    arguments: tuple
    mesh: AbstractMesh
    description: str

    @property
    def pool_sizes(self) -> set[int]:
        """The element count of one device's share of each KV cache array."""
        first = self.arguments[1]
        pools = jax.tree.leaves((first.cache if isinstance(first, step.State) else first).layers)
        return {math.prod(pool.sharding.shard_shape(pool.shape)) for pool in pools}

    def lower_for_platform(self, platform: str) -> jax.stages.Lowered:
        """Needs no compiler for `platform`, but the result cannot be compiled."""
        with jax.sharding.use_abstract_mesh(self.mesh):
            return self.function.trace(*self.arguments).lower(lowering_platforms=(platform,))

    def compile(self, mesh: Mesh) -> jax.stages.Compiled:
        def bind_to_devices(leaf: Any) -> Any:
            sharding = getattr(leaf, "sharding", None)
            if not isinstance(sharding, NamedSharding):
                return leaf
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, sharding.spec))

        return self.function.lower(*jax.tree.map(bind_to_devices, self.arguments)).compile()


class DryRun:
    """Finds the programs that run the model, up to the first decode chunk or the first scored chunk."""

    def __init__(self, model_plan: ModelPlan, device: AbstractDevice | None) -> None:
        layout, self._plan = model_plan.layout, model_plan.plan
        self._mesh = layout.local_rules.abstract_mesh.update(abstract_device=device)
        self._model, self._draft = model_plan.get_sharded_shapes(self._mesh)
        self._kernels, self._vocabulary = model_plan.kernel_choice.kernels, model_plan.builder.vocabulary
        self._buckets = choose_buckets(self._model, layout.hardware.platform, self._kernels).divide(
            layout.rules.group_count
        )
        self._kv_cache = _AbstractKVCache(
            model_plan.abstract_model.spec, self._mesh, self._plan, self._kernels
        )

    def find_generation_programs(self, requests: Iterable[Request]) -> list[Program]:
        beams, first_requests = next(group_by_beams(requests))
        model = Drafted(self._model, self._draft) if self._draft and beams == 1 else self._model
        table = TokenTable.build(self._vocabulary, model.spec.vocab_size, model.spec.logit_count)
        step_config = step.StepConfig(Rules.from_user_transforms(()), put(table, self._mesh))
        return self._record_programs(
            model,
            lambda runner: Generation([runner], step_config, beams).run(
                first_requests, lambda count: None, step.CHUNK_STEPS
            ),
        )

    def find_scoring_programs(self, requests: Iterable[ScoreRequest]) -> list[Program]:
        return self._record_programs(self._model, lambda runner: run_scoring(runner, requests))

    def _record_programs(self, model: Model, run: Callable[[ModelRunner], Iterable]) -> list[Program]:
        runner = _RecordingRunner(model, self._kv_cache, self._buckets)
        with contextlib.suppress(_ResultNeededError):
            list(run(runner))
        return list(runner.programs.values())


class _ResultNeededError(Exception):
    """Ends a dry run."""


class _AbstractKVCache(KVCache):
    def _count_pages(self, max_bytes: float) -> int:
        return self.plan.page_count

    def _create_pool(self, shape: jax.ShapeDtypeStruct, axes: tuple[str | None, ...]) -> Any:
        return put(shape, self.mesh, *axes)


class _RecordingRunner(ModelRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.programs: dict[str, Program] = {}

    def run_program(self, function: Callable, *arguments: Any, donate: bool = True) -> Any:
        if function in _MODEL_FUNCTIONS:
            description = f"{function.__name__}, {self._describe_size(*arguments)}"
            self.programs[description] = Program(
                self._programs.jit(function, donate),
                (self._weights, *arguments),
                self.mesh.abstract_mesh,
                description,
            )
        if function in _FINAL_FUNCTIONS:
            raise _ResultNeededError
        return arguments[0]  # Every earlier program updates its first argument.

    def _describe_size(self, first: Any, second: Any, *_: Any) -> str:
        replica_count = self.mesh.shape["data"]
        if isinstance(first, step.State):
            return f"{len(first.slots.rows.progress.length) // replica_count:,} rows"
        return f"{len(second.ids) // replica_count:,} tokens"
