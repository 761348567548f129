import asyncio
import json
import random
import signal
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, aclosing

import httpx
import numpy as np
import psutil
import pytest

from bench.support import media, speech
from bench.support.serving import serving
from bench.support.waiting import eventually
from runtime import BusyError, RequestCancelledError, Segment
from runtime.server.context import serving_request
from runtime.server.metrics import Metrics
from runtime.server.middleware.limits import ClientGoneError, LimitsMiddleware
from runtime.server.service import Service, _Work
from runtime.server.settings import Settings
from tests.server.asking import CHAT, ENDLESS, HELLO, SPOKEN, lengths, refusal, send_raw, settle, status_of, uri, user
from tests.server.conftest import ENGINE, MAX_BODY_BYTES, MAX_REQUESTS, SMALL

SHORT = {"messages": HELLO, "max_tokens": 1}


def test_200_disconnects_leave_nothing_behind(server):
    question = user({"type": "audio", "audio": uri(media.wav(media.sound(1)))})
    requests = [
        {"body": ENDLESS},
        {"body": ENDLESS | {"stream": False}},
        {"body": ENDLESS | {"messages": question, "stop": "never said", "audio": {"format": "mp3"}}},
        {"body": {"input": "On and on. " * 500, "min_audio_seconds": 60}, "path": "/v1/audio/speech"},
        {"body": b'{"messages": ', "content_length": 1000},
    ]
    process, chance = psutil.Process(server.process.pid), random.Random(0)
    settle(server)
    descriptors, tokens = process.num_fds(), server.metric("omni_tokens_total")
    gone, logged = server.metric("omni_http_requests_total", status="499"), len(server.log.read_text())
    for number in range(200):
        request = requests[number % len(requests)]
        with send_raw(server, **request) as connection:
            if number % 3 == 0 and number % len(requests) in (0, 2, 3):
                assert status_of(connection) in (200, 429)
            time.sleep(chance.choice([0, 0.002, 0.03]))
    settle(server)
    assert server.metric("omni_http_requests_total", status="499") - gone > 150
    assert server.metric("omni_tokens_total") == tokens  # none ran to its end
    assert server.metric("omni_free_slots") == ENGINE["max_streams"]
    assert server.metric("omni_cache_pages", state="held") == 0
    eventually(lambda: process.num_fds() <= descriptors, 10)
    assert "ERROR" not in server.log.read_text()[logged:]


def test_leaving_a_transcription_ends_its_work(omni, monkeypatch):
    pause = np.zeros(3 * speech.RATE, np.float32)
    recording = np.concatenate([part for seed in range(20) for part in (speech.babble(1, seed), pause)])
    transcribe, outcome = omni.transcribe, Future()

    def noting(*arguments, **options):
        try:
            outcome.set_result(transcribe(*arguments, **options))
        except RequestCancelledError:
            outcome.set_result("ended early")

    async def leave():
        with serving_request():
            async with aclosing(Service(omni, Settings()).transcribe(recording)) as made:
                assert isinstance(await anext(made), Segment)
        assert await asyncio.wrap_future(outcome) == "ended early"

    monkeypatch.setattr(omni, "transcribe", noting)
    asyncio.run(leave())


def test_a_full_queue_gives_429_while_streams_go_on(server):
    with ExitStack() as stack:
        running = [stack.enter_context(server.http.stream("POST", CHAT, json=ENDLESS)) for _ in range(4)]
        for _ in range(ENGINE["max_waiting"]):
            stack.enter_context(send_raw(server, ENDLESS))
        eventually(lambda: server.metric("omni_engine_requests", state="waiting") == ENGINE["max_waiting"])
        for path, body in ((CHAT, SHORT), (CHAT, ENDLESS), ("/v1/audio/speech", {"input": "Hello"})):
            response = server.http.post(path, json=body)
            assert (refusal(response, 429)["type"], response.headers["retry-after"]) == ("rate_limit_error", "1")
        made = server.metric("omni_cache_pages", state="held")
        eventually(lambda: server.metric("omni_cache_pages", state="held") > made)
        assert server.metric("omni_engine_requests", state="running") == 4
        assert all(any('"data"' in line for line in response.iter_lines()) for response in running)
    settle(server)
    assert server.http.post(CHAT, json=SHORT).status_code == 200


def test_too_many_requests_are_refused_before_their_bodies(server):
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(send_raw(server, b"{", content_length=1000))
        eventually(lambda: server.metric("omni_http_requests_in_progress") == MAX_REQUESTS)
        assert status_of(stack.enter_context(send_raw(server, b"", content_length=1000))) == 429
        assert server.http.get("/health").status_code == 200
    settle(server)


def test_huge_bodies_are_refused(server):
    with send_raw(server, b"", content_length=1 << 40) as connection:
        assert status_of(connection) == 413
    pieces = [bytes(1 << 20)] * (1 + (MAX_BODY_BYTES >> 20))
    for path, kind in ((CHAT, "application/json"), ("/v1/audio/translations", "multipart/form-data; boundary=b")):
        opening = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'
        refusal(server.http.post(path, content=iter([opening, *pieces]), headers={"content-type": kind}), 413)
    assert "brackets" in refusal(server.http.post(CHAT, json={"messages": [[]] * 600_000}), 413)["message"]
    settle(server)


def test_a_head_that_never_ends_is_cut_off(scripted):
    with (
        socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * (64 << 20))


def test_a_body_that_never_comes_is_given_up(scripted):
    with send_raw(scripted, b"{", content_length=1000) as connection:
        assert status_of(connection) == 408


def test_a_client_that_does_not_read_holds_no_slot(server):
    tokens = server.metric("omni_tokens_total", kind="completion")
    with send_raw(server, {"messages": HELLO, "stream": True} | SPOKEN | lengths(5, 20)):
        eventually(lambda: server.metric("omni_tokens_total", kind="completion") == tokens + 5)
        assert server.metric("omni_free_slots") == ENGINE["max_streams"]


def request(limits, body=b""):
    """A request whose client stays, and never takes a byte."""
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    return limits({"type": "http", "path": CHAT, "headers": []}, receive, lambda _: asyncio.Future())


def test_a_stalled_reply_is_abandoned_and_bodies_share_a_budget(omni):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start"})

    async def both():
        return await asyncio.gather(request(limits, bytes(60)), request(limits, bytes(60)), return_exceptions=True)

    limits = LimitsMiddleware(app, Settings(client_timeout=0.05, max_held_bytes=100), Metrics(omni))
    assert list(map(type, asyncio.run(both()))) == [ClientGoneError, BusyError]
    assert (limits.requests, limits.held_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("slow", "work", "threads"),
    [(user({"type": "video", "video": "data:,"}), _Work.SLOW, 2), (HELLO * 15_000, _Work.TEXT, 9)],
    ids=["videos", "long conversations"],
)
def test_a_question_waits_for_no_thread_and_videos_take_only_their_own(omni, monkeypatch, slow, work, threads):
    service, gate, decoding = Service(omni, Settings(decode_threads=2)), threading.Event(), []
    stream = omni.stream

    def held(messages, **options):
        if messages != HELLO:
            decoding.append(messages)
            gate.wait()
        return stream(HELLO, **options)

    async def ask(messages, tokens):
        with serving_request():
            return [event async for event in service.stream(messages, voice=None, **lengths(tokens))]

    async def crowd():
        others = [asyncio.create_task(ask(slow, 1900)) for _ in range(9)]
        await asyncio.sleep(0)
        assert len((await asyncio.wait_for(ask(HELLO, 2), 60))[-1].token_ids) == 2
        assert not any(task.done() for task in others)
        for task in others:
            task.cancel()
        await asyncio.wait(others)

    monkeypatch.setattr(omni, "stream", held)
    try:
        asyncio.run(crowd())
    finally:
        gate.set()
    service._preparing[work]._executor.shutdown()
    assert len(decoding) == threads
    eventually(lambda: omni.health().running == 0, 2)


def test_sigterm_lets_streams_end_and_then_cuts_the_rest():
    with serving("--model=random:tiny", *SMALL, "--drain-seconds=4") as server, ExitStack() as stack:
        # Once all of it is made it overfills the socket, and so cannot end in time, whatever the machine's speed.
        unread = stack.enter_context(server.http.stream("POST", CHAT, json=ENDLESS))
        eventually(lambda: server.metric("omni_engine_requests") == 0, 300)
        brief = stack.enter_context(server.http.stream("POST", CHAT, json=ENDLESS | lengths(10, 8)))
        server.process.send_signal(signal.SIGTERM)
        *_, last, done = filter(None, brief.iter_lines())
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        with pytest.raises(httpx.TransportError):
            eventually(lambda: not server.http.get("/health"))
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.RemoteProtocolError):
            unread.read()
        assert "Traceback" not in server.log.read_text()


def test_a_failed_engine_ends_streams_with_an_error_and_fails_health():
    with serving("--model=random:tiny", *SMALL, module="tests.server.scripted") as server:
        with server.http.stream("POST", CHAT, json=ENDLESS) as response:
            refusal(server.http.post(CHAT, json={"messages": [HELLO[0] | {"script": "close"}]}), 503)
            *_, last, done = filter(None, response.iter_lines())
        assert (json.loads(last[6:])["error"]["code"], done) == ("engine_error", "data: [DONE]")
        refusal(server.http.get("/health"), 503)
