"""What `omni serve` holds after many calls, with Python's cyclic collector off. Each has a large picture and a reply.

python -m bench.call_churn
"""

from __future__ import annotations

import argparse
import base64
import json
from collections.abc import Iterator

import psutil
from websockets.sync.client import connect

from bench import report, subject
from bench.report import Json
from bench.support import media
from bench.support.serving import serving
from bench.support.uncollected import bytes_in_use
from bench.support.waiting import eventually

MODEL = "--model", "random:tiny", "--max-context", "1024", "--max-streams", "2", "--cache-tokens", "2048"


def churn(calls: int) -> Iterator[Json]:
    frame = base64.b64encode(media.picture_file(media.picture(1080, 1920), "JPEG")).decode()
    question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "What is this?"}]}
    events = (
        {"type": "input_image_buffer.append", "image": frame},
        {"type": "conversation.item.create", "item": question},
        {"type": "response.create", "response": {"max_tokens": 2, "max_audio_seconds": 0.08}},
    )
    with serving(*MODEL, module="bench.support.uncollected") as server:
        process = psutil.Process(server.process.pid)
        for number in range(1, calls + 1):
            with connect(f"ws://127.0.0.1:{server.port}/v1/realtime", proxy=None) as socket:
                for event in events:
                    socket.send(json.dumps(event))
                while json.loads(socket.recv(60))["type"] != "response.done":
                    pass
            if number in (calls // 10, calls // 2, calls):
                eventually(lambda: server.metric("omni_open_calls") == 0)
                yield {
                    "calls": number,
                    "in use, MiB": bytes_in_use(server) / 2**20,
                    "resident, MiB": process.memory_info().rss / 2**20,
                    "descriptors": process.num_fds(),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=subject.positive, default=500)
    print(report.table(list(churn(parser.parse_args().calls))))


if __name__ == "__main__":
    main()
