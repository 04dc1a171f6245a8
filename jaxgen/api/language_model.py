"""The object that `load` returns."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxgen.api.calls import Configs, Prompts, build_generation_requests, build_score_requests
from jaxgen.api.prepared import Prepared
from jaxgen.api.streaming import Piece, stream_pieces
from jaxgen.checksum import compute_checksum
from jaxgen.decode.auxiliary import SecondModel
from jaxgen.decode.graph_definition import GraphDefinition, Weights
from jaxgen.decode.scoring import token_logprobs
from jaxgen.decode.speculation import Drafted
from jaxgen.decode.step import CHUNK_STEPS, StepConfig
from jaxgen.engine.beams import group_by_beams
from jaxgen.engine.choices import add_choice_logprobs
from jaxgen.engine.completion import Completion
from jaxgen.engine.generation import Generation
from jaxgen.engine.kv_cache import KVCache
from jaxgen.engine.model_runner import ModelRunner
from jaxgen.engine.requests import DEFAULT_NEW_TOKENS, RequestBuilder, draw_seed
from jaxgen.engine.row import Row
from jaxgen.engine.scorer import Score, ScoreRequest, add_prompt_logprobs, run_scoring
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Kernels
from jaxgen.models.protocol import Model
from jaxgen.planning.buckets import choose_buckets
from jaxgen.planning.memory import MemoryPlan
from jaxgen.sharding import count_shards, put, to_host
from jaxgen.transforms.base import Request, TokenTable, Transform
from jaxgen.transforms.rules import Rules, create_model_transforms

_STEPS_PER_PIECE = 4


class LanguageModel:
    """A model on its devices, with its tokenizer and its checkpoint's defaults."""

    def __init__(
        self,
        model: Model,
        builder: RequestBuilder,
        mesh: Mesh,
        plan: MemoryPlan,
        kernels: Kernels,
        identity: dict[str, Any],
        save: Callable[..., None] | None = None,
        draft: Model | None = None,
    ) -> None:
        self._draft = draft
        self.model, self.builder, self.mesh, self.plan, self._save = model, builder, mesh, plan, save
        self.identity = identity  # What a job records of the model.
        self.hosts_per_replica = len({device.process_index for device in mesh.devices.flat})
        self.token_table = put(
            TokenTable.build(builder.vocabulary, model.spec.vocab_size, model.spec.logit_count), mesh
        )
        self._graph_definition = GraphDefinition.from_model(model)
        self.kernels, platform = kernels, mesh.devices.flat[0].platform
        self._buckets = choose_buckets(model, platform, kernels).divide(count_shards(mesh, "qkv_inputs"))
        self._kv_cache = KVCache(
            model.spec if draft is None else Drafted(model, draft).spec, mesh, plan, kernels
        )

    @property
    def tokenizer(self) -> Any:
        return self.builder.tokenizer

    def generate(
        self,
        prompts: Prompts,
        config: Configs = None,
        *,
        transforms: Sequence[Transform] = (),
        **options: Any,
    ) -> list[Completion]:
        """Completes each prompt: text, token ids, chat messages, embeddings or audio. A bare string is one.

        Keywords are the fields of `GenerationConfig`. Alone, they override the checkpoint's defaults;
        with a `config`, or one for each prompt, they override that instead. The result is flat: prompt
        by prompt, `num_return_sequences` each. A bad prompt raises before any work is done.
        """
        ended = self.as_completed(prompts, config, transforms=transforms, **options)
        return sorted(ended, key=lambda completion: (completion.index, completion.sample))

    def as_completed(
        self,
        prompts: Prompts,
        config: Configs = None,
        *,
        transforms: Sequence[Transform] = (),
        **options: Any,
    ) -> Iterator[Completion]:
        """Like `generate`, but yields each completion when it ends."""
        return self.run(self._build_requests(prompts, config, transforms, options), transforms)

    def stream(
        self,
        prompts: Prompts,
        config: Configs = None,
        *,
        transforms: Sequence[Transform] = (),
        **options: Any,
    ) -> Iterator[Piece]:
        """Like `generate`, but yields text as it is generated."""
        return stream_pieces(
            self._run_chunks(
                self._build_requests(prompts, config, transforms, options), transforms, steps=_STEPS_PER_PIECE
            )
        )

    def score(self, prompts: Prompts, continuations: str | Iterable, **options: Any) -> list[Score]:
        """Scores each continuation, text or token ids, after its prompt. A bare string serves them all."""
        return [
            score
            for _, score in self.run_scores(
                build_score_requests(self.builder, prompts, continuations, options)
            )
        ]

    def prepare(
        self,
        prompts: Prompts,
        config: Configs = None,
        *,
        transforms: Sequence[Transform] = (),
        prompt_length: int = 0,
        **options: Any,
    ) -> Prepared:
        """Builds the `inputs` of `jaxgen.generate`. Options take only special tokens from the checkpoint.

        Batches that are given room for the same `prompt_length` have the same shapes.
        """
        builder, requests = self.builder.with_transforms(transforms), []
        step_config, _ = self._create_step_config(transforms)
        built = build_generation_requests(builder, prompts, config, options, seed=0, inherit=False)
        # `with_options` can turn a rule on in any row, so all need its prompt.
        model_transforms = {
            key: rule for request in built for key, rule in create_model_transforms(request).items()
        }
        for request in built:
            if model_transforms.keys() - request.auxiliary_prompts.keys():
                request = builder.add_auxiliary_prompts(request, model_transforms)
            if request.config.prompt_logprobs:
                raise JaxgenError("For `prompt_logprobs` beside the pure function, use `token_logprobs`.")
            if request.choices:
                raise JaxgenError("For `choice_logprobs` beside the pure function, use `score`.")
            has_limit = request.config.max_new_tokens or request.config.max_length
            requests.append(
                request if has_limit else dataclasses.replace(request, max_new_tokens=DEFAULT_NEW_TOKENS)
            )
        own_seeds = [request.config.seed is not None for request in requests]
        return Prepared.build(
            requests,
            own_seeds,
            self.model,
            step_config,
            self.mesh,
            self.kernels,
            self._buckets,
            prompt_length,
        )

    def token_logprobs(
        self, weights: Mapping[str, Array], tokens: Int[Array, "rows length"], lengths: Int[Array, "rows"]
    ) -> Float[Array, "rows length"]:
        """Each token's log-probability under `weights`, differentiably. It is 0 first and in padding."""
        if self.model.spec.source_length:
            raise JaxgenError("`token_logprobs` is for decoder-only models. `score` takes the others too.")
        return token_logprobs(self._graph_definition.build_model(weights), self.mesh, tokens, lengths)

    @property
    def weights(self) -> Weights:
        """The sharded arrays, by name. Assigning others compiles nothing, and they stay on the devices."""
        return self._graph_definition.extract_weights(self.model)

    @weights.setter
    def weights(self, weights: Mapping[str, Array]) -> None:
        self.model = jax.tree.map(
            lambda old, new: jax.device_put(new.astype(old.dtype), old.sharding),
            self.model,
            self._graph_definition.build_model(weights),
        )
        self.identity = self.identity | {"weights_source": "assigned"}
        vars(self).pop("weights_checksum", None)

    @functools.cached_property
    def weights_checksum(self) -> str:
        """A digest of the weights' values, computed on first use. All hosts of the mesh must read it."""
        return compute_checksum(self.weights)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers and jaxgen load, into a directory that is new or empty."""
        if self._save is None:
            raise JaxgenError("Only a model that came from a checkpoint can be saved as one.")
        self._save(self.model, folder)

    def run(
        self,
        requests: Iterable[Request],
        transforms: Sequence[Transform] = (),
        on_tokens: Callable[[int], object] = lambda count: None,
    ) -> Iterator[Completion]:
        """Yields completions as they end, and reads `requests` only a little ahead."""
        return itertools.chain.from_iterable(
            ended for _, ended in self._run_chunks(requests, transforms, on_tokens)
        )

    def run_scores(self, requests: Iterable[ScoreRequest]) -> Iterator[tuple[ScoreRequest, Score]]:
        return run_scoring(self._create_runner(self.model), requests)

    def _run_chunks(
        self,
        requests: Iterable[Request],
        transforms: Sequence[Transform],
        on_tokens: Callable[[int], object] = lambda count: None,
        steps: int = CHUNK_STEPS,
    ) -> Iterator[tuple[list[Row], list[Completion]]]:
        model, (step_config, others) = self.model, self._create_step_config(transforms)
        for beams, group in group_by_beams(requests):
            drafted = Drafted(model, self._draft) if self._draft is not None and beams == 1 else model
            runners = [other._create_runner(other.model, self.plan.context_length) for other in others]
            generation = Generation([self._create_runner(drafted), *runners], step_config, beams)
            for ended in generation.run(group, on_tokens, steps):
                # Scoring would leave a draft model's layers unfilled in the pages that it shared.
                source = generation.scheduler if drafted is model else None
                run_scores = functools.partial(run_scoring, self._create_runner(model), prefix_source=source)
                yield (
                    generation.running,
                    add_prompt_logprobs(add_choice_logprobs(ended, run_scores), self.run_scores),
                )

    def _create_runner(self, model: Model, max_length: int = 0) -> ModelRunner:
        return ModelRunner(model, self._kv_cache, self._buckets, max_length)

    def _create_step_config(
        self, transforms: Sequence[Transform]
    ) -> tuple[StepConfig, list["LanguageModel"]]:
        """Also returns the transforms' models."""
        rules, (_, *others) = Rules.from_user_transforms(transforms).detach_models(self)
        for other in others:
            if other.mesh != self.mesh:
                raise JaxgenError(
                    f"A transform's `model` has the mesh {dict(other.mesh.shape)}, and this one has "
                    f"{dict(self.mesh.shape)}. Load both with a `mesh` that splits them alike."
                )
        second_models = (
            SecondModel(other.weights, other._graph_definition, other.kernels) for other in others
        )
        return StepConfig(rules, self.token_table, second_models=tuple(second_models)), others

    def _build_requests(
        self, prompts: Prompts, config: Configs, transforms: Sequence[Transform], options: Mapping[str, Any]
    ) -> list[Request]:
        seeds = put(np.full(self.mesh.size, draw_seed(), np.uint32), self.mesh, "rows")
        seed = int(to_host(seeds, self.mesh)[0])  # Hosts that step together take the first one's.
        builder = self.builder.with_transforms(transforms)
        return build_generation_requests(builder, prompts, config, options, seed=seed, inherit=True)
