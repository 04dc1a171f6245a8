"""The hub's errors and the offline cache, with the real client on a mock transport."""

import hashlib
import shutil

import httpx2
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.numpy import load_file

import jaxgen
from tests.checkpoints.support import WEIGHTS, load_arrays, write_shards

REPOSITORY, COMMIT = "owner/model", "c" * 40


class MockHub:
    """Serves `directory` as the one repository."""

    def __init__(self, directory, cache):
        self.directory, self.snapshot = directory, cache / "models--owner--model" / "snapshots" / COMMIT
        self.is_gated = False

    def respond(self, request):
        path = request.url.path
        if f"/{REPOSITORY}/" not in path + "/":
            return httpx2.Response(401, headers={"X-Error-Message": "Invalid username or password."})
        if "/revision/" in path and not path.endswith(("/main", COMMIT)):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            names = [str(file.relative_to(self.directory)) for file in self.directory.rglob("*.*")]
            return httpx2.Response(
                200, json=[{"type": "file", "path": n, "size": 1, "oid": n} for n in names]
            )
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": REPOSITORY, "sha": COMMIT})
        if self.is_gated:
            return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
        file = self.directory / path.partition(f"/{COMMIT}/")[2]
        if not file.exists():
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        return httpx2.Response(200, headers=headers, content=data)

    def go_offline(self, monkeypatch):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    hub = MockHub(checkpoint(generation_config={"max_new_tokens": 3}), tmp_path)
    (hub.directory / "original").mkdir()
    shutil.copy(hub.directory / "tokenizer.model", hub.directory / "original")
    (hub.directory / "special_tokens_map.json").write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    transport, hooks = httpx2.MockTransport(hub.respond), {"request": [_http.hf_request_event_hook]}
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport, event_hooks=hooks))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        (REPOSITORY, None, "is gated.*HF_TOKEN"),
        ("owner/modle", None, "no public repository of that name.*spelling"),
        (REPOSITORY, "mian", "no `revision` 'mian'"),
        ("./models/absent", None, "not a directory, nor a hub name"),
    ],
)
def test_hub_errors_name_the_cause(hub, name, revision, message):
    hub.is_gated = True
    with pytest.raises(jaxgen.JaxgenError, match=message):
        load_arrays(name, revision=revision)


def test_offline_load_needs_only_the_files_that_are_used(hub, monkeypatch):
    expected = load_arrays(REPOSITORY)
    assert not (hub.snapshot / "original").exists()
    hub.go_offline(monkeypatch)
    (hub.snapshot / "special_tokens_map.json").unlink()
    np.testing.assert_equal(load_arrays(REPOSITORY), expected)

    for name in (WEIGHTS, "generation_config.json"):
        (hub.snapshot / name).unlink()
        with pytest.raises(jaxgen.JaxgenError, match="HF_HUB_OFFLINE"):
            load_arrays(REPOSITORY)


@pytest.mark.parametrize("has_single_file", [False, True])
def test_shards_are_read_only_without_a_single_file(hub, monkeypatch, has_single_file):
    write_shards(
        hub.directory, {name: -tensor for name, tensor in load_file(hub.directory / WEIGHTS).items()}
    )
    norm = load_file(hub.directory / WEIGHTS)["model.norm.weight"]
    if not has_single_file:
        (hub.directory / WEIGHTS).unlink()
    for _ in ("online", "offline"):
        np.testing.assert_array_equal(
            load_arrays(REPOSITORY)["norm.weight"], norm if has_single_file else -norm
        )
        hub.go_offline(monkeypatch)
