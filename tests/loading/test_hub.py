"""Loading by hub id, from a stand-in that answers the hub client's requests inside this process."""

import hashlib
import json
import re
from functools import partial

import httpx
import huggingface_hub
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory

from bench.support import models
from runtime import WontFitError
from runtime.engine.memory import Capacity, Memory
from runtime.loading import source as loading
from runtime.loading.hub import HubAccess
from runtime.models.config import CheckpointError
from tests.loading import files
from tests.loading.libraries import THINKER, auto_round, pack

NAME, COMMIT = "someone/omni", "c" * 40


class Hub:
    def __init__(self):
        self.folder, self.downloaded, self.reachable = files.packable().folder, [], True
        self.authorizations = []

    @property
    def shards_downloaded(self):
        return sorted(name for name in self.downloaded if name.endswith(".safetensors"))

    def answer(self, request):
        self.authorizations.append(request.headers.get("authorization"))
        if not self.reachable:
            raise httpx.ConnectError("no network")
        path, contents = request.url.path, {file.name: file.read_bytes() for file in self.folder.iterdir()}
        if path.startswith(f"/api/models/{NAME}/tree/"):
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in contents.items()]
            return httpx.Response(200, json=listed)
        if re.fullmatch(f"/api/models/{NAME}(/revision/(main|{COMMIT}))?", path):
            return httpx.Response(
                200, json={"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in contents]}
            )
        name = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if name not in contents:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        data = contents[name]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            return httpx.Response(206, content=data[int(wanted[1]) : int(wanted[2]) + 1])
        self.downloaded += [name] * (request.method == "GET")
        return httpx.Response(
            200, content=data, headers={"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
        )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def test_a_hub_id_loads_and_loads_again_with_no_network(hub):
    saved = files.packable()
    files.assert_runs_as(saved.reference, saved, NAME)
    assert len(hub.shards_downloaded) == 3
    hub.reachable = False
    files.assert_runs_as(saved.reference, saved, NAME)


def test_the_hubs_own_arguments(hub, tmp_path):
    own = {"cache_dir": tmp_path / "own", "token": "hf_made_up"}
    with pytest.raises(CheckpointError, match="the hub did not give it"):
        models.load(NAME, **own, local_files_only=True)
    loading.ModelSource.find(NAME, hub=HubAccess(**own))  # the small files alone
    asked = len(hub.authorizations)
    with pytest.raises(CheckpointError, match="cannot read model-00001"):
        models.load(NAME, **own, local_files_only=True)
    assert len(hub.authorizations) == asked

    models.load(NAME, **own).close()
    assert set(hub.authorizations) == {"Bearer hf_made_up"}
    assert not (tmp_path / "cache").exists()
    next((tmp_path / "own").rglob("*.safetensors")).write_bytes(b"damaged")
    models.load(NAME, **own, force_download=True).close()
    assert len(hub.shards_downloaded) == 6

    asked = len(hub.authorizations)
    models.load(NAME, **own, local_files_only=True).close()
    assert len(hub.authorizations) == asked
    with pytest.raises(TypeError, match="cache_folder"):
        models.load(NAME, cache_folder=tmp_path)


def test_an_unknown_id_is_named(hub):
    with pytest.raises(CheckpointError, match="'someone/else' is not a folder, and the hub did not give it"):
        models.load("someone/else")


def test_fit_is_checked_before_downloading(hub, monkeypatch):
    monkeypatch.setattr(loading, "memory_of", lambda device: Memory(1 << 20, 1 << 20))
    with pytest.raises(WontFitError, match="more free memory"):
        models.load(NAME)
    assert "config.json" in hub.downloaded
    assert not hub.shards_downloaded


def test_tensors_are_checked_before_downloading(hub, tmp_path):
    tensors = files.tensors_of(files.packable()) | {"thinker.lm_head.weight": torch.ones(3, 3)}
    hub.folder = files.store(files.packable(), tensors, tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"misshapen tensors: thinker\.lm_head"):
        models.load(NAME)
    assert not hub.shards_downloaded


def test_the_plan_knows_the_format_before_downloading(hub, tmp_path):
    saved = files.packable()
    stored, unpacked = pack(files.tensors_of(saved), {THINKER: partial(auto_round, bits=4)})
    hub.folder = files.store(saved, stored, tmp_path / "model", quantization_config={"quant_method": "auto-round"})
    plain, small = (
        loading.ModelSource.find(name).plan(torch.device("cpu"), torch.float32, Capacity(1024, 1)).weights
        for name in (str(saved.folder), NAME)
    )
    assert plain - small == sum(weight.numel() for weight in unpacked.values()) * (4 - 1 / 2 - 2 / 64)
    assert not hub.shards_downloaded


def test_shards_of_speech_alone_are_not_downloaded_without_it(hub, tmp_path):
    saved = files.packable()
    tensors = files.tensors_of(saved)
    hub.folder = files.store(saved, {n: x for n, x in tensors.items() if n.startswith("thinker.")}, tmp_path / "model")
    index = json.loads((hub.folder / files.INDEX).read_text())
    index["weight_map"]["talker.codec_head.weight"] = "speech.safetensors"
    (hub.folder / files.INDEX).write_text(json.dumps(index))
    (hub.folder / "speech.safetensors").write_bytes(b"never read")
    models.load(NAME, enable_audio_output=False).close()
    assert hub.shards_downloaded == ["shard-0.safetensors", "shard-1.safetensors"]
