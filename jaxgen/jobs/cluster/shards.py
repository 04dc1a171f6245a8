"""Independent shards of a job: finds them, and merges them into one output."""

import contextlib
import heapq
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from jaxgen.errors import JaxgenError
from jaxgen.jobs.config.job import format_shard_output
from jaxgen.jobs.output.directory import assign_files
from jaxgen.jobs.output.lock import OutputLock
from jaxgen.jobs.output.manifest import find_differences
from jaxgen.jobs.output.parts import PartDirectory
from jaxgen.jobs.output.resume import find_output_damage
from jaxgen.jobs.output.store import OutputStore
from jaxgen.jobs.output.summary import Summary
from jaxgen.jobs.output.writers import merge_parts, stage_files


def find_shards(output: str) -> list[OutputStore]:
    """Returns a store for each shard of `output`, or none if no shard has started."""
    store = OutputStore(output)
    directory, own_path = posixpath.dirname(store.path), store.path + "/" * store.is_directory
    paths = store.fs.ls(directory, detail=False) if store.fs.exists(directory) else []
    counts = {
        int(match[2])
        for path in paths
        if (match := re.search(r"\.shard-(\d+)-of-(\d+)\.", path))
        and path == f"{format_shard_output(own_path, int(match[1]), int(match[2])).rstrip('/')}.manifest.json"
    }
    if len(counts) > 1:
        raise JaxgenError(f"{output} has several shard counts: {sorted(counts)}. Remove all sets but one.")
    return [
        OutputStore(format_shard_output(output, shard, count)) for count in counts for shard in range(count)
    ]


def merge_shards(output: str, *, overwrite: bool = False) -> Summary:
    store, shards = OutputStore(output), find_shards(output)
    if not shards:
        raise JaxgenError(f"There are no shards of {output}. Give the `output` that they were run with.")
    manifests = [shard.read_manifest() or {} for shard in shards]
    if unfinished := [index for index, manifest in enumerate(manifests) if not manifest.get("summary")]:
        raise JaxgenError(
            f"These of the {len(shards)} shards have not finished: {', '.join(map(str, unfinished))}."
        )
    for index, manifest in enumerate(manifests):
        if changes := find_differences(manifests[0], manifest):
            raise JaxgenError(f"Shard {index} belongs to another job than shard 0: {'; '.join(changes)}.")

    with contextlib.closing(OutputLock(store)) as lock:
        lock.acquire()
        has_output = store.has_output()
        if has_output and not overwrite:
            raise JaxgenError(f"{output} exists. Add --overwrite to replace it.")
        failures = [Summary.from_json(manifest["summary"]).has_only_errors for manifest in manifests]
        if has_output and all(failures):
            raise JaxgenError(f"No row succeeded in any shard, so {output} has not been replaced.")
        if store.is_directory and (
            damage := next(filter(None, map(find_output_damage, shards, manifests)), None)
        ):
            raise JaxgenError(damage)
        row_count = manifests[0]["input"]["rows"]
        parts = list(map(OutputStore.get_parts, shards, manifests))
        if store.is_directory:
            summary = _stage_directory(parts, shards, store, range(row_count))
        else:
            summary = merge_parts(parts, store, range(row_count))
        store.publish_output()
        seeds = [manifest["seed"] for manifest in manifests]
        store.write_manifest(
            manifests[0] | {"rows": row_count, "shard_seeds": seeds, "summary": vars(summary)}
        )
    return summary


def _stage_directory(
    parts: list[PartDirectory], shards: list[OutputStore], store: OutputStore, indices: range
) -> Summary:
    """Parts hold the input as JSON, so its typed values come from the shards' own files."""
    from jaxgen.jobs.input.parquet import read_schema, read_values

    def read_inputs(shard: OutputStore) -> Iterator[tuple[int, Any]]:
        for path in shard.list_output_files():
            with shard.fs.open(path, "rb") as file:
                yield from ((row["index"], row["input"]) for row in read_values(file))

    with shards[0].fs.open(shards[0].list_output_files()[0], "rb") as file:
        input_field = read_schema(file).field("input")
    store.staging.remove()
    inputs = heapq.merge(*map(read_inputs, shards), key=lambda pair: pair[0])
    return stage_files(parts, store, assign_files(indices, 1), input_field, inputs)
