"""Checks that the hosts of a job agree on its options, its storage and its rows."""

import secrets
import time
import zlib
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxgen.errors import JaxgenError
from jaxgen.jobs.cluster.hosts import HostGroup
from jaxgen.jobs.output.manifest import Manifest, find_differences
from jaxgen.jobs.output.parts import PartDirectory
from jaxgen.sharding import put, to_host


def check_same_job(manifests: Sequence[Manifest]) -> None:
    """`manifests` has one entry for each host."""
    for host, manifest in enumerate(manifests[1:], 1):
        changes = find_differences(manifests[0], manifest)
        if changes or manifest["rows"] != manifests[0]["rows"]:
            raise JaxgenError(
                f"Host {host} was given another job than host 0: {'; '.join(changes) or '`limit` differs'}."
            )


def check_shared_storage(hosts: HostGroup, parts: PartDirectory, output: str, timeout: float) -> None:
    """Each host writes a marker file, and waits until it can list those of all hosts."""
    if hosts.count == 1:
        return

    def write_marker() -> str:
        name = f"host-{hosts.index}-{secrets.token_hex(8)}"
        parts.write_file(name, b"")
        return name

    markers = hosts.run_on_all_hosts(write_marker)

    def wait_for_markers() -> None:
        for _ in range(round(timeout)):  # A network file system caches directory listings.
            if not (missing := set(markers).difference(parts.list_files())):
                return
            time.sleep(1)
        raise JaxgenError(
            f"The files that host {markers.index(min(missing))} writes beside {output} cannot be seen here. "
            "All hosts need the same `output`, on a shared file system or in a bucket."
        )

    hosts.run_on_all_hosts(wait_for_markers)


def check_replica_rows(mesh: Mesh, indices: np.ndarray) -> None:
    """Hosts that share a replica would mix their completions if their row indices differed."""
    checksums = put(np.full(mesh.size, zlib.crc32(indices.tobytes()), np.uint32), mesh, "rows")
    if len(set(to_host(checksums, mesh))) > 1:
        processes = sorted({device.process_index for device in mesh.devices.flat})
        raise JaxgenError(f"Processes {processes} share one replica, but were assigned different rows.")
