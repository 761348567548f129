import asyncio

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse

from runtime.cli import MISUSED, main
from runtime.server.client_secrets import ClientSecrets
from runtime.server.metrics import Metrics
from runtime.server.middleware.access_log import AccessLogMiddleware
from runtime.server.middleware.auth import KEY_PROTOCOL, AuthMiddleware
from runtime.server.middleware.limits import LimitsMiddleware
from runtime.server.settings import Settings
from runtime.server.startup import bind
from tests.server.asking import CHAT, HELLO, refusal, send_raw, settle, status_of, user
from tests.server.conftest import KEY, ORIGIN

SHORT = {"messages": HELLO, "max_tokens": 1}
FOREIGN = "https://other.example"


def test_a_key_is_needed_for_all_but_health(server, client):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for path in ("/metrics", "/v1/models", "/health/../v1/models", "/unknown"):
            assert refusal(stranger.get(path), 401)["code"] == "invalid_api_key"
        for value in (b"Bearer", b"Bearer \xff", f"Basic {KEY}".encode(), f"Bearer {KEY}x".encode()):
            refusal(stranger.get("/v1/models", headers={"authorization": value}), 401)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key=KEY[:-1]).models.list()


def test_the_key_is_checked_before_the_body_is_read(server):
    with send_raw(server, b"", authorization=None, content_length=1000, expect="100-continue") as connection:
        assert status_of(connection) == 401


@pytest.mark.parametrize("origin", [FOREIGN, "null", "http://127.0.0.1:1", f"{ORIGIN}.other.example"])
def test_a_page_on_another_origin_is_refused(scripted, server, origin):
    for target in (scripted, server):
        for response in (
            target.http.post(CHAT, json=SHORT, headers={"origin": origin}),
            target.http.post("/v1/audio/transcriptions", files={"file": b"a form"}, headers={"origin": origin}),
        ):
            assert refusal(response, 403)["code"] == "origin_refused"
            assert "access-control-allow-origin" not in response.headers


def test_a_body_that_needs_no_preflight_is_not_taken_for_json(scripted):
    refusal(scripted.http.post(CHAT, json=SHORT, headers={"content-type": "text/plain; application/json"}), 415)


def test_its_own_and_allowed_origins_may_ask(server):
    assert server.http.post(CHAT, json=SHORT, headers={"origin": server.url}).status_code == 200
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    responses = (
        httpx.options(server.url + CHAT, headers={"origin": ORIGIN} | asking, trust_env=False),
        server.http.post(CHAT, json=SHORT, headers={"origin": ORIGIN}),
        server.http.post(CHAT, json={}, headers={"origin": ORIGIN}),
    )
    assert [response.status_code for response in responses] == [200, 200, 400]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {ORIGIN}


def test_a_name_that_was_rebound_to_loopback_is_refused(scripted):
    def status(host):
        return scripted.http.get("/v1/models", headers={"host": host, "origin": f"http://{host.lower()}"}).status_code

    assert {status(host) for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example")} == {
        403
    }
    assert {status(host) for host in ("LOCALHOST:8000", "127.0.0.1", "[::1]", "[::1]:8000", "omni.test:80")} == {200}


def test_websockets_meet_the_same_rules(omni):
    async def wait(socket):
        await socket.accept()
        await socket.receive()

    def client(**chosen):
        settings, metrics = Settings(max_requests=1, **chosen), Metrics(omni)
        layers = [
            Middleware(AccessLogMiddleware, metrics, asyncio.Event()),
            Middleware(AuthMiddleware, settings, ClientSecrets(settings.api_keys)),
            Middleware(LimitsMiddleware, settings, metrics),
        ]
        return TestClient(Starlette(routes=[WebSocketRoute("/", wait)], middleware=layers))

    def status(app, url="ws://localhost/", **arguments):
        try:
            with app.websocket_connect(url, **arguments):
                return 101
        except WebSocketDenialResponse as denial:
            return denial.status_code

    keyed, keyless = client(api_keys=[KEY]), client()
    assert [status(keyed), status(keyed, subprotocols=[f"{KEY_PROTOCOL}wrong"])] == [401, 401]
    assert status(keyed, subprotocols=["realtime", KEY_PROTOCOL + KEY]) == 101
    assert status(keyed, headers={"authorization": f"Bearer {KEY}"}) == 101
    assert [status(keyless, headers={"origin": FOREIGN}), status(keyless, "ws://other.example/")] == [403, 403]
    with keyless.websocket_connect("ws://localhost/"):
        assert status(keyless) == 429


def test_another_address_needs_a_key_or_the_flag(monkeypatch, capsys):
    monkeypatch.delenv("OMNI_API_KEY", raising=False)
    bound = []
    monkeypatch.setattr("socket.socket.bind", lambda _, address: bound.append(address[0]))
    for host in ("0.0.0.0", "::", ""):
        assert main(["serve", f"--host={host}"]) == MISUSED
        assert "set OMNI_API_KEY, or pass --no-api-key" in capsys.readouterr().err
    assert not bound
    bind("0.0.0.0", 0, Settings(api_keys=[KEY]), unprotected=False).close()
    bind("0.0.0.0", 0, Settings(), unprotected=True).close()
    assert bound == ["0.0.0.0"] * 2


@pytest.mark.parametrize(
    "option", ["--max-requests=0", "--allow-media-network=x", "--allow-media-folder=", "--port=-1"]
)
def test_bad_settings_are_refused_before_loading(option):
    assert main(["serve", "--model=random:tiny", option]) == MISUSED


def test_logs_hold_no_prompts_media_or_keys(server, scripted):
    secret = "zebra-quartz"
    bodies = (
        SHORT | {"messages": user(secret)},
        SHORT | {"temperature": secret, secret: 1},
        SHORT | {"messages": user({"type": "audio", "audio": f"/{secret}.wav"})},
    )
    assert [server.http.post(f"{CHAT}?key={secret}", json=body).status_code for body in bodies] == [200, 400, 400]
    server.http.post(CHAT, content=f'{{"{secret}', headers={"content-type": "application/json"})
    server.http.post(
        "/v1/audio/transcriptions", content=secret, headers={"content-type": "multipart/form-data; boundary=b"}
    )
    server.http.get(f"/v1/models/{secret}")
    server.http.get(f"/{secret}", headers={"authorization": f"Bearer {secret}"})
    failure = scripted.http.post(CHAT, json={"messages": [{"role": "user", "content": secret, "script": "raise"}]})
    assert secret not in refusal(failure, 500)["message"]
    settle(server)
    settle(scripted)
    seen = server.log.read_text() + scripted.log.read_text() + server.http.get("/metrics").text
    assert all(line in seen for line in (f"{CHAT} 400", f"{CHAT} 500", "KeyError at"))
    assert secret not in seen
    assert KEY not in seen
