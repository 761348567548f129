"""Small requests that ask for much work, and large ones that are slow to read."""

from __future__ import annotations

import base64
import io
import json
import socket
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from bench.support import media, speech

CHAT, TRANSCRIPTIONS, REALTIME = "/v1/chat/completions", "/v1/audio/transcriptions", "/v1/realtime"
UPGRADE = f"upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: {'A' * 22}=="


class Heavy(NamedTuple):
    path: str
    content_type: str
    body: bytes
    copies: int = 1

    def send(self, connection: socket.socket, key: str = "") -> None:
        """With no client library, whose copies of the body would stall the callers that are being timed."""
        head = f"{self.path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        if self.path == REALTIME:
            connection.sendall(f"GET {head}{UPGRADE}\r\n\r\n".encode())
            while b"session.created" not in (answer := connection.recv(1 << 16)):
                assert answer, "the call was refused"
            connection.sendall(b"\x81\xff" + len(self.body).to_bytes(8) + bytes(4))  # one text frame, masked with zeros
        else:
            fields = f"content-type: {self.content_type}\r\ncontent-length: {len(self.body)}"
            connection.sendall(f"POST {head}{fields}\r\n\r\n".encode())
        connection.sendall(self.body)


def part(kind: str, file: bytes, **options: object) -> dict[str, object]:
    return {"type": kind, kind: f"data:;base64,{base64.b64encode(file).decode()}", **options}


def asking(*parts: object, copies: int = 1) -> Heavy:
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    return Heavy(CHAT, "application/json", json.dumps(body).encode(), copies)


def transcribing(file: bytes, copies: int = 1) -> Heavy:
    opening = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return Heavy(TRANSCRIPTIONS, "multipart/form-data; boundary=b", opening + file + b"\r\n--b--\r\n", copies)


def pictures(count: int, side: int) -> list[dict[str, object]]:
    """Bytes after its end make each a file of its own, which no cache holds."""
    file = media.picture_file(Image.new("1", (side, side)))
    return [part("image", file + b"%d" % number, min_pixels=1024, max_pixels=1024) for number in range(count)]


def silence(hours: float) -> bytes:
    """A FLAC file of 8 kHz, whose frames are as long as they can be."""
    file = io.BytesIO()
    with av.open(file, "w", "flac") as container:
        stream = container.add_stream("flac", 8000, {"frame_size": "65535", "compression_level": "0"}, layout="mono")
        for minute in range(round(60 * hours)):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 480_000), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, 480_000 * minute
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def _huge_video() -> Heavy:
    clip = media.video_file(media.numbered_frames(30), soundtrack=media.sound(1))
    return asking(part("video", clip, min_pixels=4e10))


def _large_webp() -> Heavy:
    return asking(part("image", media.picture_file(Image.new("RGB", (8000, 6000)), "WEBP", method=0), max_pixels=1024))


def _messages(message: object, count: int, copies: int = 1) -> Heavy:
    return Heavy(CHAT, "application/json", json.dumps({"messages": [message] * count}).encode(), copies)


def _long_appends() -> Heavy:
    event = {"type": "input_audio_buffer.append", "audio": "A" * 32_000_000}
    return Heavy(REALTIME, "", json.dumps(event).encode(), copies=4)


REQUESTS: dict[str, Callable[[], Heavy]] = {
    "1000-pictures": lambda: asking(*pictures(1000, 4000), copies=4),
    "100-pictures": lambda: asking(*pictures(100, 4000), copies=4),
    "huge-picture": lambda: asking(*pictures(1, 12_247), copies=4),
    "large-webp": _large_webp,
    "silence": lambda: transcribing(silence(5.99)),
    "huge-video": _huge_video,
    "120-MB-text": lambda: asking("a " * 60_000_000),
    "long-text": lambda: asking("The quick brown fox. " * 185_000),
    "transcriptions": lambda: transcribing(media.wav(np.tile(speech.babble(10), 30)), copies=6),
    "90-MB-file": lambda: asking(part("audio", media.wav(np.zeros(45_000_000, np.float32)))),
    "empty-messages": lambda: _messages({}, 15_000),
    "short-messages": lambda: _messages({"role": "user", "content": "Hi"}, 15_000, copies=4),
    "100-MB-role": lambda: _messages({"role": "a" * 100_000_000}, 1),
    "32-MB-events": _long_appends,
}
