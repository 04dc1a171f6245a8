"""Downloads from the Hugging Face hub, with errors that name the cause."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from jaxgen.errors import JaxgenError
from jaxgen.locations import wrap_io_errors

# `*` also matches `/`, and directories such as `original/` and `onnx/` hold the model in other formats.
_IGNORED_PATTERNS = ["*/*.json", "*/*.model"]
# Without one of these, if the repository has it, prompts or defaults would change with no error.
_REQUIRED_OFFLINE = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]

# The client passes its timeout to epoll, which overflows above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2_000_000)


def download_snapshot(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Returns the cache directory, named for its commit, that holds the files which match `patterns`."""

    def download(patterns: Sequence[str], local_files_only: bool) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                repository,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=_IGNORED_PATTERNS,
                local_files_only=local_files_only,
            )
        )

    with _wrap_hub_errors(repository, revision), disable_progress_bars():
        try:
            return download(patterns, local_files_only=False)
        except errors.LocalEntryNotFoundError:  # The hub is unreachable, and the cache lacks some file.
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                return download(_REQUIRED_OFFLINE, local_files_only=True)
            raise


def download_file(repository: str, commit: str, name: str, *, is_optional: bool = False) -> Path | None:
    """Returns None if the repository has no such file, or if it `is_optional` and cannot be fetched."""
    with _wrap_hub_errors(repository, commit, name):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and not is_optional:
                raise
            return None


@contextlib.contextmanager
def _wrap_hub_errors(repository: str, revision: str | None, file_name: str = "the files") -> Iterator[None]:
    with wrap_io_errors(f"Cannot download {file_name} of {repository!r} from the hub"):
        try:
            yield
        except Exception as error:
            # The client wraps the hub's response if it also found nothing in the cache.
            for cause in (error.__cause__, error):
                if message := _describe_error(cause, repository, revision):
                    raise JaxgenError(message) from error
            raise


def _describe_error(error: BaseException | None, repository: str, revision: str | None) -> str | None:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"The hub repository {repository!r} is gated. Request access on its page, then {log_in}."
        case errors.RepositoryNotFoundError():
            return (
                f"{repository!r} is not a directory, and the hub has no public repository of that name. "
                f"Check the spelling. If it is private, {log_in}."
            )
        case errors.RevisionNotFoundError():
            return f"The hub repository {repository!r} has no `revision` {revision!r}."
        case errors.HFValidationError():
            return f"{repository!r} is not a directory, nor a hub name of the form `owner/name`."
        case errors.HfHubHTTPError() if error.response.status_code == 401:
            return f"The hub rejected the access token for {repository!r}. Create a new one, then {log_in}."
        case errors.OfflineModeIsEnabled():
            return f"HF_HUB_OFFLINE is set, and the local cache has no complete copy of {repository!r}."
    return None
