"""One caller can neither learn from another nor hold it up. bench/neighbours.py times the same requests."""

import asyncio
import base64
import json
import re
import signal
import socket
import threading
import tracemalloc
from contextlib import ExitStack
from unittest import mock

import llguidance
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json
from websockets.sync.client import connect

from bench.support import heavy, media, speech
from bench.support.serving import serving
from bench.support.waiting import eventually
from runtime import Cancellation, RequestCancelledError
from runtime.inputs import audio, images, sources, video
from runtime.server import large_json
from runtime.server.context import serving_request
from runtime.server.errors import ApiError
from runtime.server.json_sse import read_json
from runtime.server.service import Service
from runtime.server.settings import Settings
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


def calling(server, key):
    address = f"ws://127.0.0.1:{server.port}/v1/realtime"
    return connect(address, proxy=None, additional_headers={"authorization": f"Bearer {key}"}, max_size=None)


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
    with calling(server, secret) as connection:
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
        connection.sendall(make().sent(A))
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
            connection.sendall(heavy.asking({"type": "image", "image": url}).sent(A))

        def in_a_call(stack):
            item = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": url}]}
            connection = stack.enter_context(calling(shared, A))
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
    assert "ERROR" not in shared.log.read_text()


def bytes_in_use(server):
    """The resident size would also count what glibc keeps of freed memory: up to 64 MiB for each thread."""
    start = len(server.log.read_text())
    server.process.send_signal(signal.SIGUSR1)
    total = re.compile(r"Total.*?in use bytes += +(\d+)\n", re.DOTALL)
    return int(eventually(lambda: total.search(server.log.read_text(), start))[1])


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


def test_a_long_reply_arrives_whole(shared):
    body = {"messages": HELLO} | SPOKEN | lengths(12, 220)
    response = post(shared, A, CHAT, json=body)
    assert len(response.content) > 1 << 20
    _, pcm = decoded(base64.b64decode(response.json()["choices"][0]["message"]["audio"]["data"]))
    assert len(pcm) / 2 / 24_000 == pytest.approx(220 * 0.08, abs=0.08)


def read_in_pieces(document):
    return large_json.Reader(document, Cancellation()).read()


def read(document):
    return asyncio.run(read_json(document, lambda value: value, "body"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\/,[{é中😀\n', max_size=40),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('a"é', max_size=4), inner, max_size=4),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(VALUES, st.booleans(), st.integers(12, 20), st.integers(0, 400), st.sampled_from([b"", b'"', b"\\", b"\xff"]))
def test_json_read_in_pieces_is_json_read_whole(value, escaped, piece, place, damage):
    def outcome(read, *given):
        try:
            return read(*given)
        except ValueError:
            return ValueError

    whole = json.dumps(value, ensure_ascii=escaped).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "_PIECE_BYTES", piece)
        assert read_in_pieces(whole) == value
        damaged = whole[:place] + damage + whole[place + 1 :]
        assert outcome(read_in_pieces, damaged) == outcome(from_json, damaged)


def test_large_json_is_bounded_and_stops_with_its_request():
    with serving_request() as context:
        assert read(json.dumps(["a,[{" * 200_000]).encode()) == ["a,[{" * 200_000]
        assert read(json.dumps(["é😀" * 200_000], ensure_ascii=False)) == ["é😀" * 200_000]
        for document in ("[" + " " * (9 << 20), f'{{"{"a" * (1 << 20)}": 1}}', f'{{"audio": "{"a" * 9_000_000}é"}}'):
            with pytest.raises(ApiError, match="too large"):
                read(document.encode())
        context.cancellation.cancel()
        with pytest.raises(RequestCancelledError):
            read(json.dumps("a" * (1 << 20)).encode())


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "@"}]},
        {"messages": [{"role": {"url": "@"}}]},
        {"messages": user({"image": "data:,", "max_pixels": "@"})},
        {"input": "Hi", "metadata": {"data": "@"}},
        {"tools": [{"type": "@"}]},
        {"session": {"instructions": "@"}},
    ],
    ids=json.dumps,
)
def test_only_a_file_may_be_longer_than_any_prompt(body):
    for spelling in f'"data:;base64,{"A" * 8_000_000}"', json.dumps(["A" * 1_000_001] * 8):
        with pytest.raises(ApiError, match="8,000,000 characters of text"):
            read_in_pieces(json.dumps(body).replace('"@"', spelling).encode())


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


@pytest.mark.parametrize(
    ("shape", "most"), [({"audio": "@"}, 40), ({"messages": user({"audio": "data:;base64,@"})}, 26)]
)
def test_a_file_is_never_copied_whole(shape, most):
    document = json.dumps(shape).replace("@", "a" * (32 << 20)).encode()
    tracemalloc.start()
    try:
        read_in_pieces(document)
        assert tracemalloc.get_traced_memory()[1] < most << 20
    finally:
        tracemalloc.stop()


def test_bare_base64_in_place_of_a_url_is_named(shared):
    for part in {"type": "image_url", "image_url": {"url": "A" * 300_000}}, {"video": ["A" * 300_000]}:
        assert "data:;base64," in refusal(shared.http.post(CHAT, json={"messages": user(part)}))["message"]


@pytest.mark.parametrize("piece", [4, 5, 8, 11])
def test_base64_read_in_pieces_is_base64_read_whole(monkeypatch, piece):
    monkeypatch.setattr(sources, "_TEXT_PIECE", piece)
    data = bytes(range(190, 251))
    text = b64(data)
    spellings = text, text.rstrip("="), "\r\n".join(text), text.replace("/", "%2F").replace("=", "%3D")
    for spelling in (*spellings, text.replace("/", "_").replace("+", "-")):
        assert sources.read(f"data:;base64,{spelling}", None, 1000) == data
    assert sources.read("data:," + "%ffa" * 9, None, 1000) == b"\xffa" * 9


def test_text_never_waits_for_a_thread(omni, monkeypatch):
    """However many long conversations are being rendered."""
    service, gate, stream = Service(omni, Settings(decode_threads=1)), threading.Event(), omni.stream
    monkeypatch.setattr(
        omni, "stream", lambda messages, **options: (messages == HELLO or gate.wait()) and stream(HELLO, **options)
    )

    async def ask(messages):
        with serving_request():
            return [event async for event in service.stream(messages, voice=None, max_tokens=1)]

    async def crowd():
        long = [asyncio.create_task(ask(HELLO * 15_000)) for _ in range(3)]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(ask(HELLO), 60)
            assert not any(task.done() for task in long)
        finally:
            gate.set()
        await asyncio.gather(*long)

    asyncio.run(crowd())
