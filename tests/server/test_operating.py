"""What an operator does: starts the server from flags or a file, reads its log, and stops it."""

import json
import signal
import socket
import time
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from bench.support import heavy
from bench.support.serving import serving
from bench.support.waiting import eventually
from runtime.cli import MISUSED, arguments, main
from runtime.server import startup
from tests.server.asking import CHAT, ENDLESS, HELLO, refusal, user
from tests.server.conftest import ENGINE, KEY

SECRET = "zebra-quartz"


def config(folder, http_options=None, **args):
    application = {"import_path": "runtime.server.ray_app:build", "args": {"model": "random:tiny"} | args}
    (folder / "omni.yaml").write_text(
        yaml.safe_dump({"http_options": http_options or {}, "applications": [application]})
    )
    return f"--config={folder / 'omni.yaml'}"


@pytest.fixture
def started(monkeypatch):
    """What `omni serve` would load and serve, with neither done."""
    seen = {}

    def load(model, **loading):
        seen.update(model=model, loading=loading)
        return ExitStack()

    monkeypatch.setattr(arguments, "load_model", lambda given, **defaults: load(given.model, **defaults))
    monkeypatch.setattr("runtime.cli.serve.start_logging", lambda settings: None)
    monkeypatch.setattr(startup, "serve", lambda _, settings, on: seen.update(settings=settings, on=on.getsockname()))

    def start(*flags):
        assert main(["serve", "--port=0", *flags]) == 0
        return seen

    return start


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"omni {metadata.version('qwen3-omni-runtime')}\n"


def test_flags_outrank_the_file_and_the_file_the_defaults(started, tmp_path):
    chosen = {"max_calls": 3, "max_requests": 9, "media_urls": False, "vllm_audio_chunks": True}
    file = config(tmp_path, {"host": "127.0.0.2", "port": 1}, gpus=0, loading={"speech_only": True}, settings=chosen)
    seen = started(file, "--max-calls=5")
    assert (seen["model"], seen["loading"]) == ("random:tiny", {"device": "cpu", "speech_only": True})
    assert {name: getattr(seen["settings"], name) for name in chosen} == chosen | {"max_calls": 5}
    assert seen["on"][0] == "127.0.0.2"
    assert seen["on"][1] != 1
    assert started(file, "other")["settings"].model_name == "other"
    assert started(file, f"--model={arguments.DEFAULT_MODEL}")["model"] == arguments.DEFAULT_MODEL
    assert started()["model"] == arguments.DEFAULT_MODEL
    assert main(["serve", "one", "--model=other"]) == MISUSED


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"setings": {}}, "args.setings"),
        ({"settings": {"max_call": 1}}, "max_call is not one of"),
        ({"settings": {"api_keys": [SECRET]}}, "OMNI_API_KEY"),
        ({"settings": {"media_urls": "no"}}, "media_urls must be true or false"),
        ({"settings": {"allowed_hosts": 1}}, "allowed_hosts must be a list"),
        ({"settings": {"log_level": "loud"}}, "log_level must be one of"),
        ({"loading": {"max_model_len": 1}}, "max_model_len is not one of"),
        ({"http_options": {"ssl_keyfile": "a"}}, "http_options.ssl_keyfile"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, capsys, args, named):
    assert main(["serve", config(tmp_path, **args)]) == MISUSED
    assert named in (told := capsys.readouterr().err)
    assert SECRET not in told


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("--max-model-len 8192", "--max-context"),
        ("--max_num_seqs=8", "--max-streams"),
        (f"--api-key {SECRET}", "OMNI_API_KEY"),
        ("-tp 2", "Ray Serve"),
        ("--omni", "leave it out"),
    ],
)
def test_a_flag_of_vllms_is_answered_with_ours(capsys, flags, ours):
    with pytest.raises(SystemExit, match=str(MISUSED)):
        main(["serve", "random:tiny", *flags.split()])
    assert ours in (told := capsys.readouterr().err)
    assert SECRET not in told


def test_the_compose_file_starts_this_command_and_waits_for_its_drain(started):
    root = Path(__file__).parents[2]
    [service] = yaml.safe_load((root / "compose.yaml").read_text())["services"].values()
    settings = started(*service["command"])["settings"]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_seconds + 5
    assert f"HOME={service['volumes'][0].partition(':')[2]} " in (root / "Dockerfile").read_text()


def test_a_request_id_is_taken_echoed_and_logged(server):
    for path, key in ("/v1/models", KEY), ("/v1/models", "wrong"), ("/nothing", KEY):
        headers = {"x-request-id": f"trace-{len(path + key)}", "authorization": f"Bearer {key}"}
        assert server.http.get(path, headers=headers).headers["x-request-id"] == headers["x-request-id"]
        eventually(lambda headers=headers: f" {headers['x-request-id']} 127.0.0.1 " in server.log.read_text())
    made = {
        server.http.get("/health", headers={"x-request-id": bad}).headers["x-request-id"] for bad in ("a b", "a" * 129)
    }
    assert [name[:4] for name in made] == ["req_"] * 2
    headers = {"authorization": f"Bearer {KEY}", "x-request-id": "call-1"}
    with connect(f"ws://127.0.0.1:{server.port}/v1/realtime", proxy=None, additional_headers=headers) as call:
        assert call.response.headers["x-request-id"] == "call-1"
        call.send("{")
        eventually(lambda: "WARNING call-1 127.0.0.1 /v1/realtime error 400" in server.log.read_text())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"temperature": SECRET}, "invalid_value temperature: float_type"),
        ({"temperature": 101}, "invalid_value temperature: must be"),
        ({SECRET: 1}, "unsupported_parameter extra_forbidden"),
        ({"metadata": {SECRET: 1}}, "invalid_value metadata: string_type"),
        ({"messages": [{"role": SECRET}]}, "invalid_value messages[0]: the role must be one of ... , not"),
        ({"messages": user({"audio": f"/{SECRET}"})}, "invalid_value messages[0].content[0]"),
        ({"messages": user(SECRET * 200)}, "invalid_value the prompt takes ... tokens, and the context holds ..."),
    ],
)
def test_the_log_says_why_in_our_own_words(server, fields, reason):
    name = server.http.post(CHAT, json={"messages": HELLO} | fields).headers["x-request-id"]
    [line] = eventually(lambda: [line for line in server.log.read_text().splitlines() if name in line])
    assert f" ms {reason}" in line
    assert SECRET not in line


def test_whatever_outlasts_the_drain_gets_an_error_object_and_the_process_ends(tmp_path):
    chosen = {"log_format": "json", "drain_seconds": 1, "media_networks": ["127.0.0.1"]}
    with (
        serving(config(tmp_path, gpus=0, loading=ENGINE, settings=chosen)) as server,
        socket.create_server(("127.0.0.1", 0)) as silent,
        ExitStack() as stack,
    ):
        fetching = heavy.asking({"type": "audio", "audio": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        requests = fetching, heavy.asking(*heavy.pictures(120, 4000)), heavy.transcribing(heavy.silence(2))
        waiting = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in requests]
        call = stack.enter_context(connect(f"ws://127.0.0.1:{server.port}/v1/realtime", proxy=None, max_queue=None))
        call.send(json.dumps({"type": "response.create", "response": {"min_tokens": 1900, "min_audio_seconds": 99}}))
        stream = stack.enter_context(server.http.stream("POST", CHAT, json=ENDLESS))
        for connection, request in zip(waiting, requests, strict=True):
            request.send(connection)
        eventually(lambda: server.metric("omni_http_requests_in_progress") == 5)
        refusal(server.http.get("/nothing"), 404)

        server.process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + 1 + 5
        *_, last, done = filter(None, stream.iter_lines())
        assert (json.loads(last[6:])["error"]["code"], done) == ("server_stopping", "data: [DONE]")
        for connection in waiting:
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
            assert (head[9:12], json.loads(body)["error"]["code"]) == (b"503", "server_stopping")
        events = []
        with pytest.raises(ConnectionClosed, match="1012"):
            events.extend(call)
        assert json.loads(events[-1])["error"]["code"] == "server_stopping"
        assert server.process.wait(deadline - time.monotonic()) == 0
        log = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [entry["status"] for entry in log if entry.get("code")] == [404, *[503] * 5]
    assert all(entry["request_id"].startswith("req_") for entry in log if "route" in entry)
    assert any(entry["level"] == "warning" and "noise" in entry["message"] for entry in log)
