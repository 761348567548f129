"""What `omni serve` adds to first audio on loopback, for a 5 s spoken question.

For each request, the engine's own time to first audio is read from /metrics and taken from the client's. What is left
is HTTP, JSON, the threads between, and the client's socket. The same questions also go to the Python API, in turns.
"""

from __future__ import annotations

import argparse
import base64
import json
import socket
import time
from typing import Any

from bench import report, workload
from bench.report import Json
from bench.subject import Subject
from bench.support import media
from bench.support.serving import Server, serving
from runtime import AudioChunk, Omni

LENGTHS = workload.Lengths(tokens=1, frames=1)  # no work after first audio competes for the cores
_WARM_UP = 5


def through_server(server: Server, connection: socket.socket, wav: bytes) -> tuple[float, float]:
    """Seconds from the first byte sent to the first audio received, and the engine's share of them."""
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}
    asked = {"messages": workload.asking(part), "modalities": ["text", "audio"], "stream": True}
    body = json.dumps(asked | LENGTHS.options()).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
    before, received = server.metric("omni_first_audio_seconds_sum"), bytearray()

    def read_until(*marks: bytes) -> None:
        start = 0
        for mark in marks:
            while (found := received.find(mark, start)) < 0:
                received.extend(piece := connection.recv(1 << 16))
                if not piece or b'"error"' in received:
                    raise RuntimeError(f"the server answered {received[:600]!r}")
            start = found

    began = time.monotonic()
    connection.sendall(request)
    read_until(b'"data":"', b"\n\n")
    took = time.monotonic() - began
    read_until(b"[DONE]", b"0\r\n\r\n")
    return took, server.metric("omni_first_audio_seconds_sum") - before


def through_python(omni: Omni, wav: bytes) -> float:
    began = time.monotonic()
    with omni.stream(workload.asking({"type": "audio", "audio": wav}), **LENGTHS.options()) as events:
        next(event for event in events if isinstance(event, AudioChunk))
        took = time.monotonic() - began
        events.reply()
    return took


def measure(model: str, device: str, requests: int) -> Json:
    engine: dict[str, Any] = {"device": device, "max_context": 2048, "max_streams": 4, "cache_tokens": 8192}
    rows = []
    with (
        serving(f"--model={model}", *Subject(model, engine).flags()) as server,
        Omni.from_pretrained(model, **engine) as omni,
        socket.create_connection(("127.0.0.1", server.port)) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for seed in range(_WARM_UP + requests):
            wav = media.wav(workload.babble(5, seed))
            served, inside = through_server(server, connection, wav)
            direct = through_python(omni, wav)
            rows.append(
                {
                    "Python API": direct,
                    "server": served,
                    "server, less Python API": served - direct,
                    "server, less its engine's own time": served - inside,
                }
            )
        about = report.provenance(omni.device) | {"model": model, "requests": requests}
    spreads = {name: report.spread([1000 * row[name] for row in rows[_WARM_UP:]]) for name in rows[0]}
    return {"about": about, "milliseconds": spreads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_out_flag(parser)
    parser.add_argument("--model", default="random:tiny", help="loaded twice; the overhead does not depend on it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, default=200)
    results = measure(**vars(parser.parse_args()))
    report.save("server_overhead", results)
    print(report.table({"first audio, ms": name} | row for name, row in results["milliseconds"].items()))
    print(report.caption(results["about"]))


if __name__ == "__main__":
    main()
