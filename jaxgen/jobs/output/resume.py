"""The transitions of a job's stored state: start, resume, extend, retry, overwrite and finish.

A job that overwrites another one keeps that job's manifest under the key `previous`, and leaves its output
and parts intact. They are replaced when the new job succeeds, and the manifest is restored when it fails.
"""

import time
from collections.abc import Callable, Iterable, Mapping

from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import JobConfig
from jaxgen.jobs.output.manifest import Manifest, copy_retry_options, find_differences
from jaxgen.jobs.output.parts import PartWriter
from jaxgen.jobs.output.readers import count_records
from jaxgen.jobs.output.records import RowResult
from jaxgen.jobs.output.retry import add_retry
from jaxgen.jobs.output.store import PARTS_SUFFIXES, CorruptManifestError, OutputStore, get_parts_suffix
from jaxgen.jobs.output.summary import Summary

_FAILED_SUFFIX = ".failed"
_RESUMED_KEYS = ("seed", "started", "parts", "previous", "format_version", "retries", "is_retrying")


def read_earlier_manifest(store: OutputStore, *, overwrite: bool) -> Manifest | None:
    """Returns the manifest of the job that owns the output, if there is one."""
    try:
        manifest = store.read_manifest()
    except CorruptManifestError:
        if overwrite:
            return None
        raise
    if manifest and "previous" in manifest and not store.get_parts(manifest).has_results():
        manifest = manifest["previous"]  # The overwriting job was interrupted before it saved a row.
        store.write_manifest(manifest)
    return manifest


def open_job(
    store: OutputStore,
    config: JobConfig,
    manifest: Manifest,
    earlier: Manifest | None,
    input_digests: Mapping[int, str],
    restore_results: Callable[[], Iterable[RowResult]],
) -> Manifest:
    """Starts or continues the job of `manifest`. The returned manifest has a summary if it is finished.

    `restore_results` rebuilds the rows of a finished output.
    """
    has_output = store.has_output()
    if earlier and not has_output and (earlier["summary"] or not store.get_parts(earlier).has_results()):
        earlier = None  # It has no rows to lose.
    if earlier is None:
        if has_output and not config.overwrite:
            raise JaxgenError(f"{store.output} exists. Choose another `output`, or set `overwrite=true`.")
        return _start_job(store, manifest | ({"previous": None} if has_output else {}))

    changes = find_differences(earlier, manifest, input_digests)
    if config.retry:
        _check_retry(store, earlier, manifest, input_digests)
    elif config.overwrite and (changes or earlier["summary"]):
        if not (earlier["summary"] and Summary.from_json(earlier["summary"]).has_only_errors):
            manifest = manifest | {"previous": earlier.get("previous", earlier)}
        return _start_job(store, manifest)
    elif changes:
        raise JaxgenError(
            f"{store.output} belongs to another job: {'; '.join(changes)}. Revert the change, choose another "
            "`output`, or start over with `overwrite=true`."
        )

    # A configured seed can differ from the earlier one only in a retry.
    has_seed = manifest["generation"].get("seed", {}).get("value") is not None
    manifest = manifest | {
        key: earlier[key] for key in _RESUMED_KEYS if key in earlier and not (key == "seed" and has_seed)
    }
    if config.retry:
        manifest = add_retry(manifest, config.retry, changes)
    if earlier["summary"]:
        if damage := find_output_damage(store, earlier):
            raise JaxgenError(f"{damage} Restore the file, or start over with `overwrite=true`.")
        store.remove_parts(keep=earlier if config.shard else None)  # The last run may have been killed first.
        has_retried_rows = any(earlier["summary"]["finish_reasons"].get(reason) for reason in config.retry)
        if not has_retried_rows and manifest["input"]["rows"] == earlier["input"]["rows"]:
            if changes:  # The shards of a job must agree on its options, even if one had no row to retry.
                store.write_manifest(
                    earlier | manifest | {"summary": earlier["summary"], "is_retrying": False}
                )
            return earlier
        if not config.shard:  # Before the manifest changes, so that an interruption leaves the job finished.
            with PartWriter(store.get_parts(earlier), config.save_every) as writer:
                for result in restore_results():
                    writer.add(result)
    manifest = manifest | {"run_started": time.time()}
    store.write_manifest(manifest)
    return manifest


def _check_retry(
    store: OutputStore, earlier: Manifest, manifest: Manifest, input_digests: Mapping[int, str]
) -> None:
    if changes := find_differences(copy_retry_options(manifest, earlier), manifest, input_digests):
        raise JaxgenError(
            f"`retry` cannot continue {store.output}: {'; '.join(changes)}. A retry can change only "
            "`generation` and the prompt's options. Revert the change, or run a new job without `retry`."
        )
    if manifest["rows"] < earlier["rows"]:
        raise JaxgenError(
            f"`limit` leaves {manifest['rows']:,} rows, but `retry` must keep all {earlier['rows']:,} of "
            f"{store.output}. Raise `limit`, or remove it."
        )


def _start_job(store: OutputStore, manifest: Manifest) -> Manifest:
    previous, manifest = manifest.get("previous"), manifest | {"run_started": time.time()}
    if previous and store.get_parts(previous).list_files():
        (suffix,) = set(PARTS_SUFFIXES) - {get_parts_suffix(previous)}
        manifest = manifest | {"parts": suffix}
    store.get_parts(manifest).remove()  # First, so that the new manifest never describes old rows.
    store.write_manifest(manifest)
    return manifest


def finish_job(
    store: OutputStore, config: JobConfig, manifest: Manifest, summary: Summary, *, is_complete: bool
) -> Summary:
    """Publishes the merged output. The merge and this can be repeated after an interruption at any point.

    `is_complete` is false if `limit` omits rows. The job then stays unfinished, so a higher limit resumes it.
    """
    if "previous" in manifest and summary.describe_failure(strict=config.strict):
        store.publish_output(_FAILED_SUFFIX)
        store.write_manifest(manifest["previous"])
        store.get_parts(manifest).remove()
        summary.output = summary.output.rstrip("/") + _FAILED_SUFFIX
        return summary

    # While a directory's files are replaced, the previous job is no longer there to return to.
    manifest = {key: value for key, value in manifest.items() if key not in ("previous", "is_retrying")}
    if store.is_directory:
        store.write_manifest(manifest)
    store.publish_output()
    store.write_manifest(manifest | {"summary": vars(summary) if is_complete else None})
    # `jaxgen merge` reads the parts of a shard.
    store.remove_parts(keep=manifest if config.shard or not is_complete else None)
    store.remove_output(_FAILED_SUFFIX)
    return summary


def find_output_damage(store: OutputStore, manifest: Manifest) -> str | None:
    """Checks a finished job's output against its summary. Returns a description of any mismatch."""
    summary = Summary.from_json(manifest["summary"])
    # An older summary has no record count. An OpenAI batch has one record a row, any other job one a sample.
    expected = [summary.records] if summary.records else [summary.finish_reasons.total(), summary.rows]
    if (record_count := count_records(store)) in expected:
        return None
    kind = "directory" if store.is_directory else "file"
    found = "cannot be decoded" if record_count is None else f"has {record_count:,}"
    return (
        f"{store.output} was truncated or modified after the job finished: "
        f"the job wrote {expected[0]:,} records, and the {kind} {found}."
    )
