"""The files of a Hugging Face checkpoint: local, remote or on the hub. No code in them is ever run."""

import functools
import json
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from jaxgen.checkpoints import hub
from jaxgen.checkpoints.fingerprint import hash_contents, hash_samples
from jaxgen.checkpoints.formats import find_format
from jaxgen.checkpoints.formats.interface import Format
from jaxgen.checkpoints.formats.matrix import Tensor, find_matrices
from jaxgen.checkpoints.tensors import File, StoredTensor, read_header
from jaxgen.errors import JaxgenError
from jaxgen.locations import resolve_location, wrap_io_errors

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
_METADATA_PATTERNS = [
    "*config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*.model",
    "*.jinja",
    INDEX_NAME,
]
_MAX_COPIED_BYTES = 64 * 2**20  # Remote weights up to this size take one request a file, not one a tensor.
_DOWNLOAD_THREAD_COUNT = 8


class Checkpoint:
    """A checkpoint whose metadata (configs, tokenizer and index) is in the local `directory`."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name, self.directory = name, directory
        self.commit: str | None = None  # On the hub.

    @staticmethod
    def open(name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Fetches only the metadata, so that a bad config is reported before any weights are downloaded."""
        name = os.fspath(name)
        directory = Path(name).expanduser()
        if "://" not in name and not directory.is_dir():
            return _HubCheckpoint(name, revision)
        if revision:
            raise JaxgenError(f"`revision` is {revision!r}, but {name} is a directory, not a hub repository.")
        return _RemoteCheckpoint(name) if "://" in name else Checkpoint(name, directory)

    def compute_fingerprint(self, *, include_weights: bool = True) -> str:
        """Returns `SAMPLES-CONTENTS`. The first hash keeps it comparable with manifests of job format 1."""

        def find_files(names: Iterable[str]) -> list[File]:
            return [file for name in names if (file := self._find_file(name))]

        with wrap_io_errors(f"Cannot read {self.name}"):
            metadata = b"".join(map(Path.read_bytes, self.list_metadata_files()))
            sampled = find_files(sorted(self._list_safetensors()))
            hashed = find_files([*self._list_weight_names(), ADAPTER_WEIGHTS_NAME]) if include_weights else []
            return f"{hash_samples(metadata, sampled)}-{hash_contents(metadata, hashed)}"

    def list_metadata_files(self) -> list[Path]:
        return [path for path in sorted(self.directory.iterdir()) if _is_metadata(path)]

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.directory / name
        with wrap_io_errors(f"Cannot read {path}"):
            return dict(json.loads(path.read_bytes())) if path.exists() else None

    def read_config(self) -> Any:
        """Returns the config as transformers parses it, with its defaults filled in."""
        with wrap_io_errors(f"Cannot read the config of {self.name}"):
            return _import_transformers().AutoConfig.from_pretrained(self.directory, trust_remote_code=False)

    def read_tokenizer(self) -> Any:
        with wrap_io_errors(f"Cannot read the tokenizer of {self.name}"):
            tokenizer = _import_transformers().AutoTokenizer.from_pretrained(
                self.directory, trust_remote_code=False
            )
        # Given no files, transformers builds a tokenizer of special tokens only.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise JaxgenError(
                f"{self.name} has no tokenizer files. Set `tokenizer` to a checkpoint that has."
            )
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # Training scripts save these with the tokenizer, where they would change prompts silently.
            backend.no_truncation()
            backend.no_padding()
        return tokenizer

    def read_audio_features(self) -> Any:
        with wrap_io_errors(f"Cannot read the preprocessor_config.json of {self.name}"):
            return _import_transformers().WhisperFeatureExtractor.from_pretrained(self.directory)

    def find_format(self) -> Format | None:
        return find_format(self.read_json("config.json") or {})

    def open_tensors(self) -> dict[str, Tensor]:
        """Returns the model's tensors, unread, by the names that they have if they are not quantised."""
        names = self._list_weight_names()
        with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as pool:
            headers = dict(zip(names, pool.map(self.read_header, names), strict=True))
        # If two shards hold one tensor, the index says which copy counts.
        weight_map = self._read_weight_map() if len(names) > 1 else {}
        stored = {
            tensor.name: tensor
            for name, header in headers.items()
            for tensor in header.values()
            if weight_map.get(tensor.name, name) == name
        }
        return find_matrices(stored, self.find_format())

    def read_header(self, name: str) -> dict[str, StoredTensor]:
        """Returns the tensors of the safetensors file `name`, unread."""
        with wrap_io_errors(f"Cannot read {name} of {self.name}"):
            if file := self._find_file(name):
                return read_header(file)
        if name in (WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME):
            raise JaxgenError(
                f"{self.name} has no {name}. Pickled weights can run code, so only safetensors are read."
            )
        raise JaxgenError(f"{self.name} lacks the shard {name}, which its {INDEX_NAME} lists.")

    def _list_weight_names(self) -> list[str]:
        """As in transformers, a single file wins over an index, which an earlier save may have left."""
        if not (self.directory / INDEX_NAME).exists() or self._has_file(WEIGHTS_NAME):
            return [WEIGHTS_NAME]
        return sorted(set(self._read_weight_map().values()))

    def _read_weight_map(self) -> dict[str, str]:
        weight_map = (self.read_json(INDEX_NAME) or {}).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict)):
            raise JaxgenError(f"The {INDEX_NAME} of {self.name} has no `weight_map`.")
        return weight_map

    def _list_safetensors(self) -> list[str]:
        return [path.name for path in self.directory.glob("*.safetensors")]

    def _has_file(self, name: str) -> bool:
        return self._find_file(name) is not None

    def _find_file(self, name: str) -> File | None:
        path = self.directory / name
        return File(LocalFileSystem(), str(path.absolute())) if path.is_file() else None


class _HubCheckpoint(Checkpoint):
    commit: str

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, hub.download_snapshot(name, revision, _METADATA_PATTERNS))
        self.commit = self.directory.name

    def compute_fingerprint(self, *, include_weights: bool = True) -> str:
        return self.commit

    def _has_file(self, name: str) -> bool:
        return hub.download_file(self.name, self.commit, name, is_optional=True) is not None

    def _find_file(self, name: str) -> File | None:
        path = hub.download_file(self.name, self.commit, name)
        return File(LocalFileSystem(), str(path)) if path else None


class _RemoteCheckpoint(Checkpoint):
    """A checkpoint at an fsspec URL."""

    def __init__(self, url: str) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        super().__init__(url, Path(self._temporary_directory.name))
        self._fs, root = resolve_location(url)
        with wrap_io_errors(f"Cannot read {url}"):
            self._fs.invalidate_cache(root)
            self._entries = {
                PurePosixPath(entry["name"]).name: entry for entry in self._fs.ls(root, detail=True)
            }
            for name in self._entries:
                if _is_metadata(PurePosixPath(name)):
                    self._copy_file(name)

    @functools.cached_property
    def _is_small(self) -> bool:
        sizes = [self._entries[name]["size"] for name in self._list_safetensors()]
        return None not in sizes and sum(sizes) <= _MAX_COPIED_BYTES  # A listing over HTTP has no sizes.

    def _list_safetensors(self) -> list[str]:
        return [name for name in self._entries if name.endswith(".safetensors")]

    def _find_file(self, name: str) -> File | None:
        if name not in self._entries:
            return None
        if not self._is_small:
            return File(self._fs, self._entries[name]["name"])
        if not (self.directory / name).exists():
            self._copy_file(name)
        return super()._find_file(name)

    def _copy_file(self, name: str) -> None:
        (self.directory / name).write_bytes(self._fs.cat_file(self._entries[name]["name"]))


def _is_metadata(path: PurePosixPath | Path) -> bool:
    return any(map(path.match, _METADATA_PATTERNS))


def _import_transformers() -> Any:
    # On import it otherwise warns that models are unavailable without PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers
