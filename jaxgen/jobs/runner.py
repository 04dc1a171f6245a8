"""Runs one job on one or many hosts: lock, validate, resume, generate, merge."""

import base64
import contextlib
import functools
import itertools
import sys
import time
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxgen.api.language_model import LanguageModel
from jaxgen.api.model_plan import ModelPlan
from jaxgen.errors import JaxgenError, escape_control_characters, get_first_line
from jaxgen.jobs.cluster.checks import check_replica_rows, check_same_job, check_shared_storage
from jaxgen.jobs.cluster.hosts import HostGroup
from jaxgen.jobs.cluster.shutdown import GracefulShutdown
from jaxgen.jobs.config.job import STANDARD_STREAM, Job, JobConfig
from jaxgen.jobs.output.directory import assign_files
from jaxgen.jobs.output.lock import OutputLock
from jaxgen.jobs.output.manifest import Manifest
from jaxgen.jobs.output.parts import PartDirectory, PartWriter
from jaxgen.jobs.output.progress import ProgressBar
from jaxgen.jobs.output.records import RowResult
from jaxgen.jobs.output.resume import finish_job, open_job, read_earlier_manifest
from jaxgen.jobs.output.retry import get_active_reasons, get_attempt, needs_retry
from jaxgen.jobs.output.store import OutputStore
from jaxgen.jobs.output.summary import Summary
from jaxgen.jobs.output.writers import StdoutWriter, merge_parts, stage_files
from jaxgen.jobs.pipeline import Pipeline, copy_rows
from jaxgen.jobs.preparation import PreparedInput, PreparedJob
from jaxgen.jobs.restore import restore_results
from jaxgen.transforms.base import Transform


class JobRunner:
    def __init__(
        self,
        job: Job[JobConfig],
        model: LanguageModel | ModelPlan | None = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self._job, self._config, self._model, self._transforms = job, job.config, model, transforms
        self._hosts, self._shutdown = HostGroup(), GracefulShutdown()
        self._prepared: PreparedInput

    def run(self) -> Summary:
        config, start_time = self._config, time.monotonic()
        with self._shutdown.handle_signals(), self._hosts.monitor_hosts(self._shutdown, config.host_timeout):
            summary = self._run_to_stdout() if config.output == STANDARD_STREAM else self._run_to_file()
        self._log_message(f"{summary.output} after {time.monotonic() - start_time:.1f} s: {summary}")
        if failure := summary.describe_failure(strict=config.strict):
            raise JaxgenError(failure)
        return summary

    def _run_to_stdout(self) -> Summary:
        if self._hosts.count > 1:
            raise JaxgenError(f"`output` must be a shared file on {self._hosts.count} hosts, got `-`.")
        self._prepared = prepared = self._prepare_job(None)
        writer = StdoutWriter(prepared.indices)
        summary = self._process_rows(np.array(prepared.indices), prepared.seed, int(time.time()), writer.add)
        prepared.files.check_unchanged()
        summary.output = "Standard output"
        return summary

    def _run_to_file(self) -> Summary:
        config, hosts = self._config, self._hosts
        store = OutputStore(config.own_output)
        with contextlib.closing(OutputLock(store)) as lock:
            self._shutdown.callbacks.append(lock.close)
            hosts.run_on_primary_host(lock.acquire)
            manifest = self._open_job(store)
            if manifest["summary"]:
                self._log_message("The job had finished already.")
                return Summary.from_json(manifest["summary"])

            parts = store.get_parts(manifest)
            check_shared_storage(hosts, parts, store.output, config.host_timeout)
            share = self._process_own_share(parts, manifest, self._find_pending_rows(parts, manifest), lock)
            # A barrier too. JAX's own, at exit, would time out.
            totals = _combine_summaries(store, hosts.run_on_all_hosts(lambda: vars(share)))
            if get_active_reasons(manifest):
                self._log_message(f"This retry ran {totals}")
            summary = self._finish_job(store, manifest, totals, lock)
        if summary.output != store.output:
            self._log_message(f"The run failed, so it has not replaced {store.output}.")
        return summary

    def _prepare_job(self, earlier: Manifest | None) -> PreparedInput:
        if self._config.task == "select":
            return PreparedInput(self._config, earlier)
        return PreparedJob(self._job, self._model, earlier=earlier, transforms=self._transforms)

    def _open_job(self, store: OutputStore) -> Manifest:
        config, hosts = self._config, self._hosts
        earlier = hosts.run_on_primary_host(lambda: read_earlier_manifest(store, overwrite=config.overwrite))

        def prepare_job() -> None:
            self._prepared = self._prepare_job(earlier)

        # Two steps, so that no host waits in a manifest's collective for a host that has failed.
        hosts.run_on_all_hosts(prepare_job)
        manifests = hosts.run_on_all_hosts(lambda: self._prepared.create_manifest(self._transforms))
        check_same_job(manifests)
        digests, restore = (
            self._prepared.input_stats.digests,
            functools.partial(restore_results, store, self._prepared),
        )
        return hosts.run_on_primary_host(
            lambda: open_job(store, config, manifests[0], earlier, digests, restore)
        )

    def _find_pending_rows(self, parts: PartDirectory, manifest: Manifest) -> np.ndarray:
        """Returns the indices of the rows to run. The primary host lists them, so that all hosts agree."""
        indices, reasons, attempt = (
            self._prepared.indices,
            get_active_reasons(manifest),
            get_attempt(manifest),
        )

        def encode_saved_mask() -> str:
            is_saved = bytearray(indices.stop)
            for result in parts.read_results(stop=indices.stop):
                is_saved[result.counters.row_index] = not needs_retry(result, reasons, attempt)
            return base64.b64encode(zlib.compress(is_saved)).decode()

        encoded = self._hosts.run_on_primary_host(encode_saved_mask)
        is_saved = np.frombuffer(zlib.decompress(base64.b64decode(encoded)), bool)
        pending = indices.start + indices.step * np.flatnonzero(~is_saved[indices.start :: indices.step])
        if saved_count := len(indices) - len(pending):
            self._log_message(f"Resuming: {saved_count:,} of {len(indices):,} rows are saved.")
        return pending

    def _process_own_share(
        self, parts: PartDirectory, manifest: Manifest, pending: np.ndarray, lock: OutputLock
    ) -> Summary:
        """Splits `pending` among the groups of hosts that share a replica. Each group's first host saves."""
        hosts, prepared = self._hosts, self._prepared
        group_size = prepared.model.hosts_per_replica if isinstance(prepared, PreparedJob) else 1
        # The mesh groups devices by this index. On a TPU pod it follows the topology, not `hosts.index`.
        group, rank = divmod(jax.process_index(), group_size)
        indices = pending[group :: hosts.count // group_size]
        try:
            with PartWriter(parts, self._config.save_every) as writer:
                self._shutdown.callbacks.append(writer.flush)

                def save_result(result: RowResult) -> None:
                    lock.check_not_expired()
                    if rank == 0:
                        writer.add(result)

                summary = self._process_rows(indices, manifest["seed"], manifest["started"], save_result)
        except Exception as error:
            if hosts.count > 1:  # The other hosts may be waiting for this one inside a collective.
                self._shutdown.exit_process(f"Error: {get_first_line(error)}")
            raise
        return Summary("") if rank else summary

    def _process_rows(
        self, indices: np.ndarray, seed: int, start_time: int, write_result: Callable[[RowResult], object]
    ) -> Summary:
        if not len(indices):
            return Summary("")
        prepared = self._prepared
        if isinstance(prepared, PreparedJob):
            lm = prepared.model.language_model if isinstance(prepared.model, ModelPlan) else prepared.model
            check_replica_rows(lm.mesh, indices)
        is_selected = np.zeros(indices[-1] + 1, bool)
        is_selected[indices] = True
        with (
            ProgressBar(len(indices), is_visible=self._hosts.is_primary) as bar,
            contextlib.closing(prepared.read_rows()) as rows,
        ):

            def on_result(result: RowResult) -> None:
                write_result(result)
                bar.summary.add(result)

            selected = itertools.compress(enumerate(rows), is_selected.tobytes())
            if isinstance(prepared, PreparedJob):
                Pipeline(prepared, self._transforms, seed, start_time, on_result, bar.add_tokens).run(
                    lm, selected
                )
            else:
                copy_rows(prepared, selected, on_result)
        return bar.summary

    def _finish_job(
        self, store: OutputStore, manifest: Manifest, totals: Summary, lock: OutputLock
    ) -> Summary:
        """`totals` count the rows of this run."""
        hosts, prepared, parts = self._hosts, self._prepared, store.get_parts(manifest)
        if totals.rows:
            seconds = time.time() - manifest["run_started"]
            manifest = manifest | {
                "throughput": {"rows": totals.rows, "tokens": totals.completion_tokens, "seconds": seconds}
            }
        hosts.run_on_primary_host(prepared.files.check_unchanged)
        hosts.run_on_primary_host(lock.check_not_expired)
        if store.is_directory:
            summary = self._stage_directory(store, parts)
        else:
            summary = Summary.from_json(
                hosts.run_on_primary_host(lambda: vars(merge_parts([parts], store, prepared.indices)))
            )

        def publish_output() -> dict:
            lock.check_not_expired()
            return vars(
                finish_job(
                    store, self._config, manifest, summary, is_complete=prepared.input_stats.is_complete
                )
            )

        return Summary.from_json(hosts.run_on_primary_host(publish_output))

    def _stage_directory(self, store: OutputStore, parts: PartDirectory) -> Summary:
        """Each host converts a contiguous range of rows, from the parts that overlap it, to its own files."""
        hosts, prepared = self._hosts, self._prepared
        files = list(assign_files(prepared.indices, hosts.count).items())
        start, stop = (len(files) * index // hosts.count for index in (hosts.index, hosts.index + 1))

        def stage_own_files() -> dict:
            with contextlib.closing(prepared.read_rows()) as rows:
                inputs, field = enumerate(row.fields for row in rows), prepared.input_types.create_field()
                return vars(stage_files([parts], store, dict(files[start:stop]), field, inputs))

        hosts.run_on_primary_host(store.staging.remove)
        check_shared_storage(hosts, parts, store.output, self._config.host_timeout)  # All parts are listed.
        return _combine_summaries(store, hosts.run_on_all_hosts(stage_own_files))

    def _log_message(self, message: str) -> None:
        if self._hosts.is_primary:
            print(escape_control_characters(message), file=sys.stderr)


def _combine_summaries(store: OutputStore, summaries: Sequence[dict]) -> Summary:
    total = Summary(store.output)
    for summary in summaries:
        total.extend(Summary.from_json(summary))
    return total
