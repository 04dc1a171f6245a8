"""Retries: which saved rows run again, and how a manifest records that.

A retry deletes nothing. Its parts have a higher attempt number, and supersede the earlier rows when read.
"""

from collections.abc import Sequence

from jaxgen.jobs.output.manifest import RETRY_FORMAT_VERSION, Manifest
from jaxgen.jobs.output.records import RowResult


def get_attempt(manifest: Manifest) -> int:
    """Returns 0 for a job's first pass over its rows, and n for its n-th retry."""
    return len(manifest.get("retries", ()))


def get_active_reasons(manifest: Manifest) -> list[str]:
    """Returns the finish reasons that an unfinished retry selects."""
    return manifest["retries"][-1]["finish_reasons"] if manifest.get("is_retrying") else []


def add_retry(manifest: Manifest, reasons: Sequence[str], changes: Sequence[str]) -> Manifest:
    """Starts a retry, unless the same one is unfinished."""
    if not changes and get_active_reasons(manifest) == sorted(set(reasons)):
        return manifest
    retries = [*manifest.get("retries", ()), {"finish_reasons": sorted(set(reasons)), "changes": changes}]
    return manifest | {"format_version": RETRY_FORMAT_VERSION, "retries": retries, "is_retrying": True}


def needs_retry(result: RowResult, reasons: Sequence[str], attempt: int) -> bool:
    return result.attempt < attempt and any(reason in reasons for reason in result.counters.finish_reasons)
