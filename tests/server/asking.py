"""Requests, and ways to read their answers."""

import base64
import io
import json
import socket

import av
import numpy as np

from bench.support.waiting import eventually

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
SPOKEN = {"modalities": ["text", "audio"]}
# Far longer than any test waits.
ENDLESS = {"messages": HELLO, "min_tokens": 1900, "min_audio_seconds": 99, "stream": True} | SPOKEN


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def saying(*chunks):
    """For the scripted server."""
    return [HELLO[0] | {"script": chunks}]


def calling(city):
    return "<tool_call>", json.dumps({"name": "weather", "arguments": {"city": city}}), "</tool_call>"


def b64(data):
    return base64.b64encode(data).decode()


def uri(data):
    return f"data:;base64,{b64(data)}"


def lengths(tokens, frames=0):
    speech = {"min_audio_seconds": frames * 0.08, "max_audio_seconds": frames * 0.08} if frames else {}
    return {"min_tokens": tokens, "max_tokens": tokens, "seed": 3} | speech


def assert_same_sound(pcm, samples):
    """To the last bit of 16, which the order of a sum can tip."""
    np.testing.assert_allclose(np.frombuffer(pcm, "<i2"), (samples * 32767).round(), atol=1, rtol=0)


def decoded(file):
    """The name of a file's codec, and its samples as 24 kHz PCM16."""
    with av.open(io.BytesIO(file)) as container:
        resampler = av.AudioResampler("s16", "mono", 24_000)
        frames = [part for frame in [*container.decode(audio=0), None] for part in resampler.resample(frame)]
        return container.streams.audio[0].cctx.codec.canonical_name, b"".join(f.to_ndarray().tobytes() for f in frames)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def send_raw(server, body, path=CHAT, **headers):
    """A connection with this request sent, and nothing read."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    usual = {"host": "localhost", "authorization": f"Bearer {server.key}", "content_type": "application/json"}
    fields = usual | {"content_length": len(data)} | headers
    head = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items() if value is not None)
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + data)
    return connection


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[9:])


def settle(server):
    names = "omni_http_requests_in_progress", "omni_http_body_bytes", "omni_engine_requests"
    eventually(lambda: not any(map(server.metric, names)), 20)
