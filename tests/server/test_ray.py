import base64
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from bench.support.serving import Server
from bench.support.waiting import eventually
from tests.live.calling import socket_to
from tests.server.asking import CHAT, ENDLESS, HELLO, SPOKEN, assert_same_sound, lengths, refusal, user
from tests.server.conftest import ENGINE, KEY

ARGUMENTS = {"model": "random:tiny", "replicas": 2, "gpus": 0, "cpus": 1, "loading": ENGINE}
TOKEN = secrets.token_hex(32)
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second keeps it to loopback


@pytest.fixture(scope="module")
def fleet():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        command = [sys.executable, "-m", "tests.server.cluster", str(port), folder, json.dumps(ARGUMENTS)]
        variables = os.environ | LOCAL | {"HOME": folder, "OMNI_API_KEY": KEY, "RAY_AUTH_TOKEN": TOKEN}
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=variables) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ):
            try:
                eventually(lambda: process.poll() is not None or "ready, with" in log.read_text(), 180)
                assert process.poll() is None, log.read_text()
                http.headers["authorization"] = f"Bearer {KEY}"
                yield Server(process, log, port, KEY, http)
            finally:
                children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                for started in (*children, process):
                    with suppress(psutil.NoSuchProcess):
                        started.kill()


def cached_tokens(fleet, session, text):
    body = {"messages": user(text), "max_tokens": 1}
    response = fleet.http.post(CHAT, json=body, headers={"x-session-id": session})
    return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_it_needs_a_key_or_the_flag(monkeypatch):
    from runtime.server.ray_app import build

    monkeypatch.delenv("OMNI_API_KEY", raising=False)
    with pytest.raises(ValueError, match="OMNI_API_KEY"):
        build({"model": "random:tiny"})
    assert build({"model": "random:tiny", "no_api_key": "true", "replicas": "2"})  # as `serve run` gives them


def test_two_replicas_serve_and_one_carries_on(fleet, omni):
    """One test, so that a run on several workers starts one cluster."""
    with socket_to(fleet.url, KEY) as call:
        call.send(json.dumps({"type": "ping"}))
        assert [json.loads(call.recv(60))["type"] for _ in range(2)] == ["session.created", "pong"]

    started = psutil.Process(fleet.process.pid).children(recursive=True)
    listening = {c.laddr.ip for process in started for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    refusal(fleet.http.get("/v1/models", headers={"authorization": ""}), 401)
    with fleet.client() as client:
        chunks = client.chat.completions.create(
            model="x", messages=HELLO, stream=True, **SPOKEN, extra_body=lengths(4, 5)
        )
        audio = "".join(chunk.choices[0].delta.to_dict().get("audio", {}).get("data", "") for chunk in chunks)
    assert_same_sound(base64.b64decode(audio), omni.chat(HELLO, **lengths(4, 5)).audio)

    sessions = [f"conversation-{number}" for number in range(24)]
    # A prompt that all share is new once on each replica, and a conversation's own is never new again.
    assert sum(not cached_tokens(fleet, session, "shared " * 20) for session in sessions) == 2
    for turn in range(2):
        assert {bool(cached_tokens(fleet, session, f"{session[::-1]} " * 8)) for session in sessions} == {turn > 0}

    fleet.http.headers["x-session-id"] = sessions[0]
    with fleet.http.stream("POST", CHAT, json=ENDLESS):
        assert fleet.metric("omni_engine_requests") == 1
    eventually(lambda: fleet.metric("omni_engine_requests") == 0, 3)

    exported = f"http://127.0.0.1:{re.search(r'metrics on ([0-9]+)', fleet.log.read_text())[1]}"
    series, token = r'ray_omni_http_requests_total\{.*replica="(\w+)"', {"authorization": f"Bearer {TOKEN}"}
    eventually(lambda: len(set(re.findall(series, fleet.http.get(exported, headers=token).text))) == 2)

    victim, _ = (process for process in started if "ServeReplica" in " ".join(process.cmdline()))
    victim.kill()
    eventually(lambda: not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE)
    for session in sessions:
        cached_tokens(fleet, session, "After the loss")
