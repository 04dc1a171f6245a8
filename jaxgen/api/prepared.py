"""The host's side of the pure function: requests into its inputs, and its outputs into completions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgen.cache.paged import round_up
from jaxgen.decode.encoder import Sources
from jaxgen.decode.graph_definition import GraphDefinition
from jaxgen.decode.pure import Generated, Inputs
from jaxgen.decode.rows import Progress, take_rows
from jaxgen.decode.step import StepConfig
from jaxgen.engine.completion import Completion, build_completions, count_completions
from jaxgen.engine.longrope import RopeSwitch
from jaxgen.engine.packing import pack_prompts
from jaxgen.errors import JaxgenError
from jaxgen.kernels.interface import Kernels
from jaxgen.models.protocol import Model
from jaxgen.planning.buckets import MIN_CASCADE_TOKENS, Buckets
from jaxgen.sharding import count_shards, put, to_host
from jaxgen.text.prompts import Prompt
from jaxgen.transforms.base import Request, pad_ids

_LENGTH_MULTIPLE = 64


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    requests: Sequence[Request]

    @classmethod
    def build(
        cls,
        requests: Sequence[Request],
        own_seeds: Sequence[bool],
        model: Model,
        step_config: StepConfig,
        mesh: Mesh,
        kernels: Kernels,
        buckets: Buckets,
        prompt_length: int,
    ) -> Self:
        if len(beam_counts := {request.config.num_beams for request in requests}) != 1:
            raise JaxgenError(
                f"`prepare` needs prompts, all with one value of `num_beams`, got {sorted(beam_counts)}."
            )
        rules, table = step_config.rules, step_config.table
        for request in requests:
            rules = rules.extend_for(request)
        rules = rules.load_tables(requests, mesh).replace(notes=rules.notes.replace(model=True))
        longest = max(
            prompt_length,
            *(
                request.prompt.length + max(len(request.prompt.healed_bytes) - 1, 0) + _get_excess(request)
                for request in requests
            ),
        )
        max_length = max(request.max_length + _get_excess(request) for request in requests)
        buffer = min(longest + max(request.max_new_tokens for request in requests), max_length)
        # The auxiliary sequences must fit the buffer too, whatever `with_options` sets.
        requests = [
            replace(request, max_length=min(request.max_length, buffer - _get_excess(request)))
            for request in requests
        ]
        sequences = [[request.prompt for request in requests]]
        sequences += [
            [request.auxiliary_prompts[key] for request in requests] for key in rules.model_transforms
        ]
        models = [model, *(second.build_model() for second in step_config.second_models)]
        for index, sequence in zip(rules.sequence_models, sequences, strict=True):
            prompt_lengths = [len(prompt.token_ids) for prompt in sequence]
            RopeSwitch(models[index].spec.short_context).check_not_crossed(prompt_lengths, buffer)

        slots = [*requests, *[None] * (-len(requests) % mesh.size)]
        rows = [request for request in slots for _ in range(rules.beams)]
        prompts = [request.prompt if request else None for request in slots]
        sources = [prompt.source if prompt else None for prompt in prompts]
        chunk = buckets.prefill_sizes[-1]
        has_samples = len(rows) > len({request.index for request in requests}) + mesh.size
        inputs = Inputs(
            prompts=pack_prompts(
                rules, [(row, row.prompt.token_ids) if row else None for row in rows], buffer, requests[0]
            ),
            embeddings=_pack_embeddings(prompts, longest),
            sources=_pack_sources(sources, prompt_length, chunk) if sources[0] else None,
            has_own_seed=np.repeat(np.pad(own_seeds, (0, len(slots) - len(requests))), rules.beams),  # type: ignore[arg-type]
            rules=rules,
            table=table,
            auxiliary_tokens=tuple(
                _pack_token_ids([row.auxiliary_prompts[key] if row else None for row in rows], buffer)
                for key in rules.model_transforms
            ),
            second_models=step_config.second_models,
            results=tuple(
                index * rules.beams + beam
                for index, request in enumerate(requests)
                for beam in range(count_completions(request))
            ),
            chunk=min(chunk, round_up(longest * len(slots) // count_shards(mesh, "pages"), _LENGTH_MULTIPLE)),
            graph_definition=GraphDefinition.from_model(model),
            mesh=mesh,
            kernels=kernels,
            max_new_tokens=buffer - longest if buffer < max_length else None,
            use_cascade=kernels.attention.has_cascade_program
            and has_samples
            and longest >= MIN_CASCADE_TOKENS,
        )
        return cls(
            jax.tree.map(lambda leaf: put(leaf, mesh) if isinstance(leaf, np.ndarray) else leaf, inputs),
            requests,
        )

    def completions(self, generated: Generated) -> list[Completion]:
        """Reads the output for these inputs. After `vmap` or `scan`, pass one slice of it at a time."""
        if generated.length.shape != (len(self.inputs.results),):
            raise JaxgenError(
                f"Expected the {len(self.inputs.results)} results of one call, not {generated.length.shape}."
            )
        output = to_host(generated, self.inputs.mesh)
        notes = output.notes | {"logprobs": output.logprobs}
        rows = Progress(
            output.tokens,
            output.length,
            output.prompt_length,
            output.length * 0,
            output.finish,
            output.reports,
            notes,
        )
        internal = self.inputs.rules.internal_reports
        ends = np.cumsum(list(map(count_completions, self.requests)))
        pairs = zip(self.requests, ends, strict=True)
        own_rows = (
            (request, take_rows(rows, slice(end - count_completions(request), end))) for request, end in pairs
        )
        return [
            completion
            for request, beams in own_rows
            for completion in build_completions(request, beams, {}, internal)
        ]


def _get_excess(request: Request) -> int:
    """Returns the tokens by which the longest auxiliary prompt exceeds the row's own."""
    prompts = request.prompt, *request.auxiliary_prompts.values()
    return max(len(prompt.token_ids) for prompt in prompts) - len(request.prompt.token_ids)


def _pack_token_ids(prompts: Sequence[Prompt | None], length: int) -> jax.Array:
    return np.stack([pad_ids(prompt.token_ids if prompt else [], length, fill=0) for prompt in prompts])  # type: ignore[return-value]


def _pack_embeddings(prompts: Sequence[Prompt | None], length: int) -> jax.Array | None:
    by_row = {
        row: prompt.embeddings
        for row, prompt in enumerate(prompts)
        if prompt and prompt.embeddings is not None
    }
    if not by_row:
        return None
    embeddings = np.zeros((len(prompts), length, next(iter(by_row.values())).shape[1]), np.float32)
    for row, vectors in by_row.items():
        embeddings[row, : len(vectors)] = vectors
    return embeddings  # type: ignore[return-value]


def _pack_sources(sources: Sequence[Prompt | None], min_length: int, chunk: int) -> Sources:
    lengths = [len(source.token_ids) if source else 0 for source in sources]
    longest = max(min_length, *lengths)
    length = round_up(longest, _LENGTH_MULTIPLE if longest < chunk else 4 * _LENGTH_MULTIPLE)
    tokens = _pack_token_ids(sources, length)
    return Sources(tokens, np.array(lengths, np.int32), _pack_embeddings(sources, length))  # type: ignore[arg-type]
