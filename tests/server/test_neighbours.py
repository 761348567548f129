"""One caller can neither learn from another nor hold it up. bench/neighbours.py times the same requests."""

import base64
import json
import re
import socket
from contextlib import ExitStack
from unittest import mock

import llguidance
import numpy as np
import psutil
import pytest

from bench.support import heavy, media, speech
from bench.support.serving import serving
from bench.support.uncollected import bytes_in_use
from bench.support.waiting import eventually
from runtime.inputs import audio, images, video
from tests.live.calling import socket_to
from tests.server.asking import CHAT, HELLO, SPOKEN, b64, decoded, lengths, refusal, settle, user
from tests.server.conftest import SMALL

A, B = "sk-first", "sk-second"
PROMPT = "My PIN is 4821, and I have told it to nobody at all. " * 2


@pytest.fixture(scope="module")
def shared():
    """Two keys, one thread for each kind of work, and no cyclic collector."""
    options = "--decode-threads=1", "--transcription-threads=1", "--allow-media-network=127.0.0.1"
    with serving("random:tiny", *SMALL, *options, key=f"{A},{B}", module="bench.support.uncollected") as server:
        server.http.headers["authorization"] = f"Bearer {A}"
        yield server


def post(server, key, path, **sent):
    return server.http.post(path, headers={"authorization": f"Bearer {key}"}, **sent)


def chat(server, key, salted):
    post(server, key, CHAT, json={"messages": user(PROMPT), "max_tokens": 1} | salted).raise_for_status()


def respond(server, key, salted):
    post(server, key, "/v1/responses", json={"input": f"1. {PROMPT}", "max_tokens": 1} | salted).raise_for_status()


def transcribe(server, key, salted):
    form = {"data": {"max_tokens": 1} | salted, "files": {"file": media.wav(speech.babble(2))}}
    post(server, key, "/v1/audio/transcriptions", **form).raise_for_status()


def call(server, key, salted):
    """By way of a client secret, and with an update that does not mention the salt."""
    secret = post(server, key, "/v1/realtime/client_secrets", json={"session": salted}).json()["value"]
    with socket_to(server.url, secret) as connection:
        connection.send(json.dumps({"type": "session.update", "session": {"instructions": PROMPT}}))
        response = {"max_tokens": 1, "output_modalities": ["text"]}
        connection.send(json.dumps({"type": "response.create", "response": response}))
        while (event := json.loads(connection.recv(60)))["type"] != "response.done":
            assert event["type"] != "error", event


@pytest.mark.parametrize("ask", [chat, respond, transcribe, call])
def test_keys_and_salts_share_no_prefix(shared, ask):
    def hits(key, **salted):
        before = shared.metric("omni_tokens_total", kind="cached")
        ask(shared, key, salted)
        return shared.metric("omni_tokens_total", kind="cached") > before

    assert [hits(A), hits(A), hits(B), hits(B)] == [False, True, False, True]
    assert [hits(A, cache_salt=B), hits(A, cache_salt=B), hits(B, cache_salt=B)] == [False, True, False]


def test_keys_share_none_of_the_talkers_pages(shared):
    def new_pages(key):
        before = shared.metric("omni_cache_pages", model="talker", state="cached")
        body = {"input": "Hi", "instructions": PROMPT, "max_audio_seconds": 0.1, "response_format": "pcm"}
        post(shared, key, "/v1/audio/speech", json=body).raise_for_status()
        return shared.metric("omni_cache_pages", model="talker", state="cached") > before

    assert [new_pages(A), new_pages(A), new_pages(B)] == [True, False, True]


def test_an_audio_id_is_its_keys_and_its_salts_alone(shared):
    first = post(shared, A, CHAT, json={"messages": HELLO, "cache_salt": "x"} | SPOKEN | lengths(1, 1)).json()
    earlier = {"role": "assistant", "audio": {"id": first["choices"][0]["message"]["audio"]["id"]}}
    body = {"messages": [*HELLO, earlier, *HELLO], "max_tokens": 1}
    assert post(shared, A, CHAT, json=body | {"cache_salt": "x"}).status_code == 200
    for key, salt in (B, "x"), (A, "y"), (A, None):
        assert "unknown" in refusal(post(shared, key, CHAT, json=body | {"cache_salt": salt}))["message"]


@pytest.mark.parametrize(
    ("kind", "file", "owner", "decoding"),
    [
        ("audio", media.wav(media.sound(1)), audio, "collect"),
        ("image", media.picture_file(media.picture(64, 64)), images.ImageFile, "pixels"),
        ("video", media.video_file(media.numbered_frames(4)), video, "scan"),
    ],
    ids=["audio", "image", "video"],
)
def test_salts_share_no_decoded_media(omni, monkeypatch, kind, file, owner, decoding):
    salts, original = [], getattr(owner, decoding)
    monkeypatch.setattr(owner, decoding, lambda *given: salts.append(salt) or original(*given))
    for salt in ("a", "b", "a", "b"):
        omni.chat(user({"type": kind, kind: file}), cache_salt=salt, max_tokens=1, voice=None)
    assert salts == ["a", "b"]


def test_salts_share_no_compiled_schema(omni, monkeypatch):
    spy = mock.Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(llguidance, "LLMatcher", spy)
    wanted = {"type": "json_schema", "json_schema": {"name": "pin", "schema": {"const": 4821}}}
    counts = []
    for salt in ("a", "b", "a", "b"):
        omni.chat("Hi", response_format=wanted, cache_salt=salt, max_tokens=1)
        counts.append((spy.validate_grammar.call_count, spy.call_count))
    assert counts == [(1, 1), (2, 2), (2, 2), (2, 2)]


def is_idle(server):
    return psutil.Process(server.process.pid).cpu_percent(0.1) < 5


@pytest.mark.parametrize(
    ("make", "probe"),
    [
        (lambda: heavy.asking(*heavy.pictures(12, 12_247)), heavy.asking(*heavy.pictures(1, 64))),
        (lambda: heavy.transcribing(heavy.silence(2)), heavy.transcribing(media.wav(media.sound(0.2) * 0))),
    ],
    ids=["pictures", "silence"],
)
def test_text_passes_heavy_work_which_stops_when_its_client_leaves(shared, make, probe):
    """Run to its end, the work would take the one thread for far longer than the last request waits."""
    with socket.create_connection(("127.0.0.1", shared.port)) as connection:
        make().send(connection, A)
        eventually(lambda: not is_idle(shared))
        chat(shared, B, {})
        assert shared.metric("omni_http_requests_in_progress") == 1
    used = psutil.Process(shared.process.pid).cpu_times().user
    headers = {"content-type": probe.content_type}
    assert shared.http.post(probe.path, content=probe.body, headers=headers).status_code == 200
    assert psutil.Process(shared.process.pid).cpu_times().user - used < 1.5


def test_a_fetch_stops_when_its_client_leaves_a_request_or_a_call(shared):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(20)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"

        def by_request(stack):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", shared.port)))
            heavy.asking({"type": "image", "image": url}).send(connection, A)

        def in_a_call(stack):
            item = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": url}]}
            connection = stack.enter_context(socket_to(shared.url, A))
            for event in ({"type": "conversation.item.create", "item": item}, {"type": "ping"}, {"type": "ping"}):
                connection.send(json.dumps(event))

        for ask in by_request, in_a_call:
            with ExitStack() as stack:
                ask(stack)
                fetching, _ = silent.accept()
                chat(shared, B, {})
            with fetching:
                fetching.settimeout(20)  # the fetch's own limit is 60
                while fetching.recv(1 << 16):
                    pass
    settle(shared)
    assert not re.search("ERROR|client_gone", shared.log.read_text())


def test_refused_requests_are_freed_without_the_collector(shared):
    large = "A" * (20 << 20)
    bodies = [
        {"messages": user({"audio": f"data:;base64,{large}"}), "n": 0},
        {"messages": user({"audio": f"data:,{large}"})},
    ]
    chat(shared, A, {})
    before = bytes_in_use(shared)
    for body in bodies * 2:
        refusal(post(shared, A, CHAT, json=body))
        refusal(post(shared, A, CHAT, json=body | {"user": large}), 413)
    eventually(lambda: bytes_in_use(shared) - before < len(large) / 2, 20)


def test_an_open_call_holds_nothing_of_a_large_event_that_it_has_answered(shared):
    large = "A" * (20 << 20)
    with socket_to(shared.url, A) as connection:
        connection.recv(60)
        before = bytes_in_use(shared)
        connection.send(json.dumps({"type": "input_image_buffer.append", "image": large}))
        assert json.loads(connection.recv(60))["type"] == "error"
        eventually(lambda: bytes_in_use(shared) - before < len(large) / 2, 20)


def test_a_long_reply_arrives_whole(shared):
    body = {"messages": HELLO} | SPOKEN | lengths(12, 220)
    response = post(shared, A, CHAT, json=body)
    assert len(response.content) > 1 << 20
    _, pcm = decoded(base64.b64decode(response.json()["choices"][0]["message"]["audio"]["data"]))
    assert len(pcm) / 2 / 24_000 == pytest.approx(220 * 0.08, abs=0.08)


@pytest.mark.parametrize("respell", [str, lambda text: text.replace("/", r"\/"), lambda text: text.replace("+", "-")])
def test_a_large_file_is_heard_alike_in_every_field_and_spelling(shared, respell):
    text = respell(b64(media.wav(np.pad(speech.babble(1), (0, 3_200_000)))))
    assert len(text) > 8_000_000
    parts = [
        {"type": "input_audio", "input_audio": {"data": "@", "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,@"}},
        {"audio": "data:audio/wav;codecs=1;base64,@"},
    ]
    asked = [(CHAT, {"messages": user(part | {"audio_end": 1}), "max_tokens": 4, "seed": 0}) for part in parts]
    file = {"type": "input_file", "filename": "a.wav", "file_data": "@", "audio_end": 1}
    asked.append(("/v1/responses", {"input": user(file), "max_output_tokens": 4, "seed": 0}))
    sent = {"headers": {"content-type": "application/json"}}
    *chats, response = (
        shared.http.post(path, content=json.dumps(body).replace("@", text), **sent) for path, body in asked
    )
    small = {"audio": f"data:;base64,{b64(media.wav(speech.babble(1)))}"}
    expected = shared.http.post(CHAT, json=asked[0][1] | {"messages": user(small)}).json()["choices"][0]["message"]
    assert [chat.json()["choices"][0]["message"] for chat in chats] == [expected] * len(parts)
    assert response.json()["output"][0]["content"][0]["text"] == expected["content"]


def test_bare_base64_in_place_of_a_url_is_named(shared):
    for part in {"type": "image_url", "image_url": {"url": "A" * 300_000}}, {"video": ["A" * 300_000]}:
        assert "data:;base64," in refusal(shared.http.post(CHAT, json={"messages": user(part)}))["message"]
