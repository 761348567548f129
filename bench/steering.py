"""The host's cost for a token that is kept to a schema, and for one that is not.

    python -m bench.steering FOLDER

FOLDER has the published config and tokenizer. The core launches its steps through a mock driver, whose graphs take no
time and give the tokens of one order in JSON. So the time for a token is all the host's. On a GPU an unconstrained
token's is hidden behind the step before it, and a constrained token's is added to its step.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import report
from bench.support import models, native
from runtime import Omni
from runtime._core import MAX_CHUNKS, THINK_WORDS
from runtime.engine.device import Graph


def _record(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_LINE = _record(dish={"type": "string"}, count={"type": "integer"}, size={"enum": ["small", "large"]})
SCHEMA = _record(customer={"type": "string"}, lines={"type": "array", "items": _LINE}, note={"type": "string"})
ORDER = {
    "customer": "Ada Lovelace",
    "lines": [{"dish": "Noodles with sesame and spring onion", "count": 12, "size": "large"}] * 10,
    "note": "Please ring twice, and leave it with the neighbour on the second floor if nobody answers.",
}
TOOL = {"type": "function", "function": {"name": "order", "parameters": SCHEMA, "strict": True}}
CASES: dict[str, dict[str, Any]] = {
    "No constraint": {},
    "Text beside a strict tool": {"tools": [TOOL]},
    "A JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}


def measure(omni: Omni, options: dict[str, Any], repeats: int) -> dict[str, float]:
    text = json.dumps(ORDER)
    tokens = omni.tokenizer.encode(text)
    results = omni._engine.runner.buffers.results.numpy()
    script: Iterator[int] = iter(())

    def draw(graph: int) -> None:
        results[0] = results[MAX_CHUNKS * THINK_WORDS] = next(script, omni.config.tokens.im_end)

    stream: Any = omni._engine.stream
    runner = native.GraphRunner(draw)
    stream.library.mock_reset(runner, 0)
    prepared, each_token = [], []
    for _ in range(repeats):
        script = iter(tokens)
        began = time.monotonic()
        events = omni.stream("Hi", voice=None, max_tokens=len(tokens) + 1, **options)
        prepared.append(time.monotonic() - began)
        reply = events.reply()
        if reply.text != text or reply.timings.last_token is None or reply.timings.first_token is None:
            raise RuntimeError(f"the reply is not the script: {reply.text}")
        each_token.append((reply.timings.last_token - reply.timings.first_token) / len(tokens))
    return {
        "First request's set-up, ms": 1000 * prepared[0],
        "Later ones', ms": 1000 * report.spread(prepared[1:])["p50"],
        "Each token, ms": 1000 * report.spread(each_token)["p50"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=30)
    arguments = parser.parse_args()
    with (
        models.published_vocabulary(arguments.folder),
        mock.patch.object(native.MockStream, "capture", return_value=Graph(lambda: None, 1)),
    ):
        omni = native.load("random:tiny", tokenizer=arguments.folder)
    with omni:
        rows = [{"Reply": name} | measure(omni, options, arguments.repeats) for name, options in CASES.items()]
    about = report.provenance(torch.device("cpu"))
    report.save("steering", {"about": about, "rows": rows})
    print(f"{report.table(rows)}\n{report.caption(about)}")


if __name__ == "__main__":
    main()
