"""The sections of `jaxgen plan`."""

import datetime
import itertools
import json
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxgen.api.dry_run import DryRun
from jaxgen.api.model_plan import ModelPlan
from jaxgen.decode.speculation import Drafted
from jaxgen.errors import JaxgenError, get_first_line
from jaxgen.jobs.config.job import Job, JobConfig
from jaxgen.jobs.input.prompts import PromptFinder
from jaxgen.jobs.input.requests import RowRequests
from jaxgen.jobs.preparation import PreparedInput, PreparedJob
from jaxgen.jobs.reports.rows import RowCheck, iterate_requests
from jaxgen.models.transformer import Transformer
from jaxgen.planning.compilation import ProgramAnalysis, get_compile_only_devices
from jaxgen.planning.hardware import Hardware
from jaxgen.planning.memory import count_device_weight_bytes
from jaxgen.planning.roofline import EFFICIENCY, Workload, estimate_job
from jaxgen.sharding import count_shards
from jaxgen.text.chat import CHAT_OPTIONS, as_chat

_SAMPLED_ROW_COUNT = 100
_STAND_IN_TEXT = "Hello"


def describe_plan(
    job: Job[JobConfig], hardware_name: str | None = None, *, compile_programs: bool = False
) -> str:
    if job.config.task == "select":
        row_count = len(PreparedInput(job.config).indices) if job.config.input else 0
        return f"`task: select` runs no model, and keeps {row_count:,} rows."
    if hardware_name:  # Local accelerators stay free, and the CUDA plugin loads without a GPU.
        jax.config.update("jax_platforms", "cpu")
    report = PlanReport(job, Hardware.from_name(hardware_name) if hardware_name else Hardware.detect_local())
    lines = [*report.describe_job(), *report.describe_layout(), *report.describe_estimate()]
    if compile_programs:
        lines += report.describe_programs(is_local=not hardware_name)
    return "\n".join(lines)


class PlanReport:
    def __init__(self, job: Job[JobConfig], hardware: Hardware) -> None:
        self._config, self._hardware = job.config, hardware
        self._prepared = prepared = PreparedJob(job, hardware=hardware) if job.config.input else None
        model_plan = prepared.model if prepared else ModelPlan(job.config, hardware)
        assert isinstance(model_plan, ModelPlan)
        self._model_plan = model_plan
        requests = (
            prepared.requests
            if prepared
            else RowRequests(job, PromptFinder(job.config), model_plan.builder, is_openai=False)
        )
        self._settings = requests.settings
        model = (
            model_plan.abstract_model.target
            if isinstance(model_plan.abstract_model, Drafted)
            else model_plan.abstract_model
        )
        assert isinstance(model, Transformer)
        self._model = model

    def describe_job(self) -> Iterator[str]:
        settings = self._settings
        values = settings.config.model_dump(mode="json")
        yield f"Model: {self._config.model}, {self._model_plan.dtype}"
        if self._prepared:
            check = RowCheck(self._prepared)
            if check.has_only_failures:
                raise JaxgenError("\n".join(["No row can run.", *check.describe()]))
            yield from check.describe()
            yield from self._describe_first_prompt()
        yield "Options:"
        for name, source in settings.sources.items():
            yield f"  {name}: {json.dumps(values[name])} ({source})"

    def describe_layout(self) -> Iterator[str]:
        model_plan, hardware = self._model_plan, self._hardware
        layout, plan, rules = model_plan.layout, model_plan.plan, model_plan.layout.rules
        yield f"Hardware: {hardware}"
        yield f"Mesh: data {layout.data}, tensor {layout.replica_size}"
        if layout.replica_size > 1:
            yield from self._describe_sharding()
        yield "Kernels:"
        yield from (f"  {line}" for line in model_plan.kernel_choice.describe())
        if self._config.fp8_weights and not hardware.has_fp8:
            yield "  `fp8_weights` is emulated: it saves memory, but this hardware has no fp8 matmul."
        weights = _format_gib(count_device_weight_bytes(model_plan.abstract_model, layout))
        cache = _format_gib(plan.cache_bytes / rules.tensor)
        working_space = _format_gib(plan.working_bytes / rules.tensor)
        yield (
            f"Memory per device: {weights} of weights, {cache} of KV cache and {working_space} of working "
            f"space, of {_format_gib(hardware.device_bytes)}"
        )
        row_count = plan.max_batch_size * rules.group_count
        yield f"Batch size: up to {row_count:,} rows per replica, {row_count * layout.data:,} in all"
        yield (
            f"KV cache: {plan.token_capacity * rules.group_count:,} tokens per replica. "
            f"The longest row is {plan.context_length:,} tokens."
        )

    def describe_estimate(self) -> Iterator[str]:
        workload, model_plan = self._hardware.chip and self._sample_workload(), self._model_plan
        estimate = workload and estimate_job(self._model, model_plan.layout, model_plan.plan, workload)
        if not workload or not estimate:
            return
        duration = datetime.timedelta(seconds=math.ceil(estimate.seconds))
        rate = float(f"{estimate.tokens_per_second:.2g}")
        kind = "generated" if workload.new_tokens else "scored"
        yield (
            f"Estimate, not a measurement: {rate:,.0f} {kind} tokens/s, "
            f"and {duration} for the job without loading and compiling"
        )
        yield (
            f"  It assumes {EFFICIENCY:.0%} of the published bandwidth and FLOP/s, batches of "
            f"{estimate.batch_size:,}, and rows of {workload.prompt_tokens:,.0f} prompt tokens"
            + (f" that generate their limit of {workload.new_tokens:,.0f}." if workload.new_tokens else ".")
        )

    def describe_programs(self, *, is_local: bool) -> Iterator[str]:
        layout, rules = self._model_plan.layout, self._model_plan.layout.local_rules
        mesh = (
            layout.create_local_mesh()
            if is_local
            else rules.create_mesh(get_compile_only_devices(self._hardware, rules.abstract_mesh.size))
        )
        if self._prepared and not self._prepared.indices:
            raise JaxgenError(f"`--compile` needs a row, and `shard` {self._config.shard} has none.")
        dry_run = DryRun(self._model_plan, mesh.abstract_mesh.abstract_device)
        is_scoring = self._config.task == "score"
        find_programs = dry_run.find_scoring_programs if is_scoring else dry_run.find_generation_programs
        yield "Compiled programs:"
        for program in find_programs(itertools.chain.from_iterable(self._iterate_requests())):
            try:
                compiled = program.compile(mesh)
            except jax.errors.JaxRuntimeError as error:
                raise JaxgenError(
                    f"XLA cannot compile {program.description}: {get_first_line(error)}"
                ) from error
            analysis = ProgramAnalysis.from_compiled(compiled, program.pool_sizes)
            excess = "" if analysis.total_bytes <= self._hardware.device_bytes else ". It does not fit."
            yield f"  {program.description}"
            yield f"    kernels: {_format_counts(analysis.kernel_counts)}"
            yield f"    collectives: {_format_counts(analysis.collective_counts)}"
            yield f"    copies or transposes of the KV cache: {_format_counts(analysis.cache_copy_counts)}"
            yield (
                f"    XLA's memory per device: {_format_gib(analysis.total_bytes)}, of which "
                f"{_format_gib(analysis.temporary_bytes)} is temporary{excess}"
            )
        yield f"  Fallbacks to XLA: {', '.join(self._model_plan.kernel_choice.fallback_reasons) or 'none'}"

    def _describe_sharding(self) -> Iterator[str]:
        rules, arch = self._model_plan.layout.rules, self._model.arch
        yield (
            f"  attention: {rules.group_count} x {rules.tensor} devices (groups with their own rows x "
            f"shards of {arch.kv_heads} key-value heads)"
        )
        if routing := next((layer.routing for layer in arch.layers if layer.routing), None):
            yield (
                f"  experts: {count_shards(rules.abstract_mesh, 'experts')} x {rules.expert_slice} devices "
                f"(shards of {routing.experts} experts x slices of each expert)"
            )

    def _describe_first_prompt(self) -> Iterator[str]:
        for request, *_ in itertools.islice(self._iterate_requests(), 1):
            prompt = (request.request if self._config.task == "score" else request).prompt
            prompt = prompt.source or prompt
            if prompt.embeddings is not None:
                yield "First prompt: audio"
                return
            pieces = [
                *map(self._model_plan.builder.vocabulary.get_piece, prompt.token_ids),
                prompt.healed_bytes,
            ]
            text = json.dumps(b"".join(pieces).decode(errors="replace"), ensure_ascii=False)
            yield f"First prompt, {prompt.length:,} tokens: {text}"

    def _iterate_requests(self) -> Iterator[list[Any]]:
        """Yields the requests of each row that can run. Without an input, one short prompt stands in."""
        if self._prepared:
            yield from (requests for _, requests in iterate_requests(self._prepared) if requests)
            return
        builder, config = self._model_plan.builder, self._settings.config
        is_chat = self._config.chat or any(getattr(config, name) for name in CHAT_OPTIONS)
        prompt = as_chat(_STAND_IN_TEXT) if is_chat else _STAND_IN_TEXT
        if self._config.task == "score":
            yield [builder.build_score_request(prompt, _STAND_IN_TEXT, config, index=0)]
        else:
            yield builder.build_requests(prompt, config, index=0, seed=0)

    def _sample_workload(self) -> Workload | None:
        if not self._prepared:
            return None
        rows = list(itertools.islice(self._iterate_requests(), _SAMPLED_ROW_COUNT))
        if not rows:
            return None
        requests = list(itertools.chain.from_iterable(rows))
        requests_per_row = len(requests) / len(rows)
        request_count = len(self._prepared.indices) * requests_per_row
        if self._config.task == "score":
            return Workload(request_count, statistics.fmean(len(request.tokens) for request in requests), 0)
        return Workload(
            request_count,
            statistics.fmean((request.prompt.source or request.prompt).length for request in requests),
            statistics.fmean(
                min(request.max_new_tokens, request.max_length - request.prompt.length)
                for request in requests
            ),
            beams=requests[0].config.num_beams,
            samples=requests_per_row,
        )


def _format_gib(byte_count: float) -> str:
    return f"{byte_count / 2**30:.2f} GiB"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "none"
