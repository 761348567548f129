"""What eight listening callers notice of another's heavy or abandoned request, and what the server holds meanwhile.

    python -m bench.neighbours --tokenizer FOLDER

The model's graphs take no time, as in `bench.host`, so every wait is the host's. Each caller asks for a short spoken
reply, listens to it, and asks again. The heavy client leaves if it has no answer in time. Last, the server gets
SIGTERM with all the heavy requests in progress.
"""

from __future__ import annotations

import argparse
import http.client
import json
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from bench import report
from bench.report import Json
from bench.support import heavy
from bench.support.serving import Server, serving

CALLERS = 8
STALL_LIMIT_MS, MEMORY_CAP_MIB = 50, 2048
DRAIN_SECONDS = 1
_REPLY_SECONDS = 0.16
_STAY_SECONDS, _AFTER_SECONDS = 2.0, 1.5  # until the heavy client leaves, and from then on
_PATIENCE_SECONDS = 10
_QUESTION = {
    "messages": [{"role": "user", "content": "Hi"}],
    "modalities": ["text", "audio"],
    "stream": True,
    "min_tokens": 2,
    "max_tokens": 2,
    "min_audio_seconds": _REPLY_SECONDS,
    "max_audio_seconds": _REPLY_SECONDS,
}


def listen(server: Server, number: int, over: threading.Event) -> float:
    """The longest wait for a reply's first or next piece, in seconds. A refusal is a wait that did not end."""
    worst = 0.0
    over.wait(_REPLY_SECONDS * number / CALLERS)
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=_PATIENCE_SECONDS)) as connection:
        while True:
            last = time.monotonic()
            try:
                connection.request(
                    "POST", heavy.CHAT, json.dumps(_QUESTION).encode(), {"content-type": "application/json"}
                )
                response = connection.getresponse()
                while piece := response.read1():
                    if b'"error"' in piece:
                        return _PATIENCE_SECONDS
                    worst, last = max(worst, time.monotonic() - last), time.monotonic()
            except TimeoutError:
                return _PATIENCE_SECONDS
            if over.wait(_REPLY_SECONDS):
                return worst


def ask_and_leave(server: Server, request: heavy.Heavy) -> str:
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        request.send(connection)
        connection.settimeout(_STAY_SECONDS)
        with suppress(TimeoutError):
            return connection.recv(12)[9:].decode(errors="replace")
    return "left"


def beside(server: Server, requests: list[heavy.Heavy]) -> Json:
    process, over = psutil.Process(server.process.pid), threading.Event()
    peak = 0

    def watch() -> None:
        nonlocal peak
        while not over.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    with ThreadPoolExecutor(CALLERS + len(requests) + 1) as pool:
        try:
            pool.submit(watch)
            waits = [pool.submit(listen, server, number, over) for number in range(CALLERS)]
            answers = set(pool.map(lambda request: ask_and_leave(server, request), requests))
            time.sleep(_AFTER_SECONDS - 0.5)
            cores = process.cpu_percent(0.5) / 100
        finally:
            over.set()
    return {
        "answer": ", ".join(sorted(answers)),
        "worst stall, ms": 1000 * max(wait.result() for wait in waits),
        "peak memory, MiB": peak / 2**20,
        "busy cores, 1 s later": cores,
    }


def seconds_to_exit(server: Server, requests: list[heavy.Heavy]) -> float:
    with ExitStack() as stack:
        for request in requests:
            request.send(stack.enter_context(socket.create_connection(("127.0.0.1", server.port))))
        time.sleep(0.5)
        began = time.monotonic()
        server.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(DRAIN_SECONDS + _PATIENCE_SECONDS)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument("--cases", nargs="+", choices=list(heavy.REQUESTS), default=list(heavy.REQUESTS))
    parser.add_argument("--tokenizer", metavar="FOLDER", help="the published files; without them a byte is a token")
    parser.add_argument("--program", type=Path, help="runs another version's bench.support.idle")
    arguments = parser.parse_args()
    flags = [
        f"--drain-seconds={DRAIN_SECONDS}",
        *([f"--tokenizer={arguments.tokenizer}"] if arguments.tokenizer else []),
    ]
    made = {name: heavy.REQUESTS[name]() for name in arguments.cases}
    cases = {name: [request] * request.copies for name, request in made.items()}
    with serving(*flags, module="bench.support.idle", script=arguments.program) as server:
        beside(server, [])  # the first replies are slower
        rows: list[Json] = [{"beside": "nothing"} | beside(server, [])]
        rows += [{"beside": name} | beside(server, requests) for name, requests in cases.items()]
        exiting = seconds_to_exit(server, [request for requests in cases.values() for request in requests])
        status = server.process.poll()
    about = report.provenance(None)
    report.save("neighbours", {"about": about, "rows": rows, "seconds to exit": exiting, "exit status": status})
    print(report.table(rows))
    print(f"{exiting:.1f} s after SIGTERM, with a drain of {DRAIN_SECONDS} s, the exit status was {status}")
    for column, limit in {"worst stall, ms": STALL_LIMIT_MS, "peak memory, MiB": MEMORY_CAP_MIB}.items():
        print(f"{column}, over {limit:,}: {', '.join(row['beside'] for row in rows if row[column] > limit) or 'none'}")


if __name__ == "__main__":
    main()
