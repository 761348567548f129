"""Events of megabytes, which take another way through the server than small ones, and the WebSocket under them."""

import json
import socket

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from bench.support import heavy, media
from runtime import Cancellation, RequestCancelledError
from runtime.encoding import pcm16
from runtime.server import large_json
from runtime.server.websocket import MAX_MESSAGE_BYTES
from tests.live.calling import KEY, Loudness, quiet, socket_to, voice
from tests.live.test_realtime import MANUAL, SHORT, audio_of, calling, encoded

SOUND = encoded(pcm16(voice(5, rate=24_000)))
PICTURE = encoded(media.picture_file(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)))
ITEM = {
    "type": "message",
    "role": "user",
    "content": [
        {"type": "input_audio", "audio": SOUND},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"},
    ],
}
RESPOND = {"type": "response.create"}
CONVERSATIONS = {
    "buffers": [
        {"type": "input_image_buffer.append", "image": PICTURE},
        {"type": "input_audio_buffer.append", "audio": SOUND},
        {"type": "input_audio_buffer.commit"},
        RESPOND,
    ],
    "item": [{"type": "conversation.item.create", "item": ITEM}, RESPOND],
    "input": [RESPOND | {"response": {"input": [ITEM]}}],
}


@pytest.mark.parametrize("events", CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_media_read_in_pieces_get_the_reply_of_media_read_whole(url, monkeypatch, events):
    def reply(slash):
        with calling(url, audio=MANUAL, **SHORT) as client:
            for event in events:
                client.connection._connection.send(json.dumps(event).replace("/", slash))
            answer = client.until("response.done")
        return audio_of(answer), answer[-1].response.usage.input_tokens

    assert min(len(SOUND), len(PICTURE)) > large_json.WHOLE_BYTES
    in_place, escaped = reply("/"), reply(r"\/")
    monkeypatch.setattr(large_json, "WHOLE_BYTES", MAX_MESSAGE_BYTES)
    assert in_place == escaped == reply("/")


@pytest.mark.parametrize(
    ("audio", "problem"),
    [(SOUND + "!", "is not base64"), (f"data:;base64,{SOUND}", "is not base64"), ([SOUND], "a valid string")],
    ids=["damaged", "data URI", "list"],
)
def test_a_large_bad_event_is_named_and_the_call_goes_on(url, audio, problem):
    with calling(url) as client:
        client.send({"type": "input_audio_buffer.append", "audio": audio, "event_id": "mine"})
        error = client.until("error")[-1].error
        assert (error.param, error.event_id, error.message.endswith(problem)) == ("audio", "mine", True)
        client.connection.input_audio_buffer.clear()
        client.until("input_audio_buffer.cleared")


def test_text_keeps_its_characters_however_it_is_cut_up(url):
    text = "é中😀" * 20_000
    whole = json.dumps({"type": "nothing", "event_id": text}, ensure_ascii=False)
    with socket_to(url) as connection:
        connection.recv(60)
        for message in whole, whole.encode(), [whole[:9], "", whole[9:]]:
            connection.send(message)
            assert json.loads(connection.recv(60))["error"]["event_id"] == text


@pytest.mark.parametrize(
    ("byte", "count", "code"),
    [(b" ", 2 * MAX_MESSAGE_BYTES, 1009), (b"\xff", 1, 1007)],
    ids=["too long", "not UTF-8"],
)
def test_a_message_that_cannot_be_taken_closes_the_call(url, byte, count, code):
    with socket_to(url) as connection:
        connection.recv(60)
        connection.send(byte * count, text=True)
        with pytest.raises(ConnectionClosed) as closed:
            connection.recv(60)
    assert closed.value.rcvd.code == code


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("host: xn--bcher-kva.example:80\r\norigin: http://xn--bcher-kva.example:80", b"101"),
        ("host: bücher.example", b"400"),
        ("host: localhost\r\nsec-websocket-protocol: é", b"400"),
    ],
)
def test_headers_beyond_ascii(url, caplog, headers, status):
    opening = f"GET {heavy.REALTIME} HTTP/1.1\r\nauthorization: Bearer {KEY}\r\n{headers}\r\n{heavy.UPGRADE}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
        connection.sendall(opening.encode())
        assert connection.recv(12)[9:] == status
    assert "ERROR" not in caplog.text


def test_a_long_push_and_a_frame_stop_with_the_calls_cancellation(omni, monkeypatch):
    cancellation, pushed, push = Cancellation(), [], Loudness.push

    def cancelling(detector, samples):
        pushed.append(len(samples))
        cancellation.cancel()
        return push(detector, samples)

    monkeypatch.setattr(Loudness, "push", cancelling)
    with omni.live(cancellation=cancellation) as call:
        with pytest.raises(RequestCancelledError):
            call.push_audio(quiet(5))
        assert pushed == [16_000]
        with pytest.raises(RequestCancelledError):
            call.push_frame(media.picture(64, 64))
