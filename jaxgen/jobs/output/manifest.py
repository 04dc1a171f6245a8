"""The manifest: what a job's records depend on, and whether two runs may share an output."""

import dataclasses
import functools
import hashlib
import re
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxgen.api.language_model import LanguageModel
from jaxgen.checksum import compute_checksum
from jaxgen.jobs.config.job import JobConfig
from jaxgen.settings.options import GenerationConfig
from jaxgen.transforms.base import Transform

type Manifest = dict[str, Any]

# A manifest has the lowest version that describes its job, so that older releases can open most outputs.
FORMAT_VERSION = 1
RETRY_FORMAT_VERSION = 2  # It adds `retries`, and parts that supersede others.
# The job options that affect the records.
RECORD_OPTIONS = (
    "task",
    "continuation_column",
    "prompt_column",
    "template",
    "chat",
    "token_ids",
    "encoding",
    "input_format",
    "option_columns",
    "quoted_cells",
    "filter",
    "group_by",
    "maximize",
    "continuations",
)
_RETRY_OPTIONS = ("prompt_column", "template", "chat", "option_columns")  # With those of `generation`.
_DIGEST_KEYS = ("fingerprint", "tokenizer", "adapter")
_UNCOMPARED_MODEL_KEYS = ("name", "revision", "weights_source", "weights_checksum")
_MAX_DESCRIPTION_LENGTH = 200


def is_valid_manifest(value: object) -> bool:
    match value:
        case {
            "model": dict(),
            "input": {"bytes": list(), "rows": int(), "sha256": str()},
            "job": dict(),
            "generation": dict(),
            "seed": int(),
            "started": int(),
            "rows": int(),
            "summary": None | {"finish_reasons": dict()},
        }:
            return True
    return False


def find_differences(
    earlier: Manifest, current: Manifest, input_digests: Mapping[int, str] | None = None
) -> list[str]:
    """Describes each change that would make the records of two runs inconsistent.

    `input_digests` maps a row count to the digest of that prefix of the current input. With it, rows
    that were appended to the input are no change.
    """
    before, after = earlier["input"], current["input"]
    has_same_input = (
        input_digests.get(before["rows"]) == before["sha256"] if input_digests else before == after
    )
    earlier_values, current_values = (
        {name: option["value"] for name, option in manifest["generation"].items()}
        for manifest in (earlier, current)
    )
    generation_defaults = GenerationConfig().model_dump(mode="json")
    job_defaults = {name: JobConfig.model_fields[name].default for name in RECORD_OPTIONS}
    # A manifest from before `transform_fields` has only the names of the transforms.
    job_defaults["transform_fields"] = current["job"].get("transform_fields")
    return [
        *([] if has_same_input else ["the input has changed"]),
        *_compare_options("generation.", earlier_values, current_values, generation_defaults),
        *_compare_models(earlier["model"], current["model"]),
        *_compare_options("", earlier["job"], current["job"], job_defaults),
    ]


def copy_retry_options(source: Manifest, manifest: Manifest) -> Manifest:
    """Returns `manifest` with those options of `source` that a retry may change."""
    options = {name: source["job"][name] for name in _RETRY_OPTIONS}
    return manifest | {"generation": source["generation"], "job": manifest["job"] | options}


def _is_same_digest(first: str | None, second: str | None) -> bool:
    """Compares checkpoint fingerprints, of the form SAMPLED-FULL. Older manifests have only SAMPLED."""
    pairs = zip(str(first).split("-"), str(second).split("-"), strict=False)
    return all(left == right for left, right in pairs)


def _compare_options(
    prefix: str, earlier: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[str]:
    """An option that is newer than the earlier run may have its default, or be disabled."""
    for name, value in current.items():
        if name in earlier and earlier[name] != value:
            yield f"`{prefix}{name}` was {earlier[name]!r}, and is {value!r}"
        elif name not in earlier and value != defaults.get(name) and value is not None and value is not False:
            yield f"`{prefix}{name}` was not set, and is {value!r}"


def _compare_models(earlier: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for name in {**earlier, **current}:
        before, value = earlier.get(name), current.get(name)
        is_same = _is_same_digest(before, value) if name in _DIGEST_KEYS else before == value
        if not is_same and name not in _UNCOMPARED_MODEL_KEYS:
            yield f"the model's {name} was {before!r}, and is {value!r}"

    # The fingerprint covers a checkpoint's weights, whose quantised values may depend on the mesh.
    sources = {model.get("weights_source") for model in (earlier, current)}
    checksums = {model.get("weights_checksum") for model in (earlier, current)}
    if None in checksums:
        if "assigned" in sources:
            yield "only one of the runs has weights that were assigned to `lm.weights`"
    elif len(checksums) > 1 and sources != {"checkpoint"}:
        yield "the values of `lm.weights` have changed"


def describe_transform(transform: Transform) -> str:
    """Returns the transform's type and field values, as text that is the same in every process."""
    text = _describe_value(transform, ())
    if len(text) <= _MAX_DESCRIPTION_LENGTH:
        return text
    return f"{text[:_MAX_DESCRIPTION_LENGTH]}... {hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"


def _describe_value(value: Any, ancestors: tuple[int, ...]) -> str:
    if id(value) in ancestors:
        return "..."
    describe = functools.partial(_describe_value, ancestors=(*ancestors, id(value)))
    type_name = type(value).__qualname__
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(value, LanguageModel):
        # Quantised values may depend on the mesh, but a checkpoint does not.
        if value.identity.get("weights_source") != "checkpoint":
            return f"weights:{value.weights_checksum}"
        return describe(
            {key: item for key, item in value.identity.items() if key not in _UNCOMPARED_MODEL_KEYS}
        )
    if isinstance(value, jax.Array):
        return f"array:{compute_checksum(value)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}:{hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(describe, value)))}}}"
    if isinstance(value, Mapping):
        return describe({f"{describe(key)}: {describe(item)}" for key, item in value.items()})
    if isinstance(value, types.CodeType):
        return describe([value.co_code.hex(), value.co_consts, value.co_names])
    if isinstance(value, types.FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__ + describe([value.__code__, value.__defaults__, captured])
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (
            f"{field.name}={describe(getattr(value, field.name))}" for field in dataclasses.fields(value)
        )
        return f"{type_name}({', '.join(fields)})"
    if not jax.tree_util.all_leaves([value]):
        return type_name + describe(jax.tree.leaves(value))
    if type(value).__repr__ is object.__repr__:
        return type_name + describe(getattr(value, "__dict__", {}))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
