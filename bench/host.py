"""The host's share of a request, which a GPU will not hide.

    python -m bench.host

The engine runs as it does on a card, with padded steps that the core launches itself, but through a mock driver whose
graphs take no time. The vocabulary is the published one, since a slot's set-up grows with it.
"""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from bench import report, workload
from bench.support import native
from runtime import AudioChunk, Omni
from runtime.engine.device import Graph
from runtime.loading import presets


def idle_model() -> Omni:
    raw = presets.preset_json("random:tiny")
    raw["thinker_config"]["text_config"]["vocab_size"] = 152_064
    with (
        mock.patch.object(presets, "preset_json", return_value=raw),
        mock.patch.object(native.MockStream, "capture", return_value=Graph(lambda: None, 1)),
    ):
        omni: Omni = native.load("random:tiny", max_context=8192, max_streams=64)
    return omni


def measure(omni: Omni, seconds: float, lengths: workload.Lengths, repeats: int) -> dict[str, float]:
    stream: Any = omni._engine.stream
    stream.library.mock_reset(None, 0)
    uploads: list[float] = []

    def noted(upload: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda source: uploads.append(time.monotonic()) or upload(source)  # type: ignore[func-returns-value]

    features = torch.zeros(round(100 * seconds), omni.config.audio.mel_bins)  # they are the device's work
    times = defaultdict(list)
    with (
        mock.patch.object(stream, "upload", noted(stream.upload)),
        mock.patch.object(omni._engine.model, "mel", return_value=features),
    ):
        for seed in range(repeats):
            messages = workload.asking(workload.sound(seconds, seed))
            launches, began = stream.library.mock_launches(), time.monotonic()
            events = omni.stream(messages, **lengths.options())
            next(event for event in events if isinstance(event, AudioChunk))
            times["Call to first samples, ms"].append(time.monotonic() - began)
            timings = events.reply().timings
            steps = stream.library.mock_launches() - launches
            times["Call to first launch, ms"].append(uploads[-1] - began)
            times["Each later step, ms"].append((timings.finished - (timings.first_audio or 0)) / steps)
    return {name: 1000 * report.spread(values)["p50"] for name, values in sorted(times.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument("--repeats", type=int, default=50)
    repeats = parser.parse_args().repeats
    with idle_model() as omni:
        rows = [
            {"Question": f"{seconds} s"} | measure(omni, seconds, lengths, repeats)
            for seconds, lengths in {5: workload.Lengths(35, 125), 50: workload.Lengths(350, 1250)}.items()
        ]
    about = report.provenance(torch.device("cpu"))
    report.save("host", {"about": about, "rows": rows})
    print(f"{report.table(rows)}\n{report.caption(about)}")


if __name__ == "__main__":
    main()
