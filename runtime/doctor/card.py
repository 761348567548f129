"""`omni doctor --report`: a first start on this GPU, and its times beside their floors, in a file for a maintainer."""

from __future__ import annotations

import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime.engine.memory import Capacity
from runtime.first_start import record, sequence
from runtime.first_start.check import failure
from runtime.first_start.rehearsal import META, Blueprint
from runtime.kernels import hardware
from runtime.kernels.ops import Ops
from runtime.loading.source import ModelSource
from runtime.models.config import DecoderConfig
from runtime.models.model import Model
from runtime.models.weights import Weights
from runtime.omni import Omni
from runtime.types import AudioChunk, Reply

_QUESTION_SECONDS = 5
_LENGTHS = (64, 50)  # tokens of the reply that times a token, and frames of the one that times a frame
_REPEATS = 7
_COPY_BYTES = 1 << 28  # far more than an L2 cache
_PATH = re.compile(r"(?<![\w/])/[^\s'\"\\]+")


def write_report(
    path: Path,
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    capacity: Capacity,
    load: Callable[[], Omni],
) -> bool:
    """It is written whatever fails, and again after each step, in case the GPU hangs."""
    blueprint = Blueprint.of(source, dtype, capacity)
    report: dict[str, Any] = {
        "gpu": asdict(hardware.device_info(device)) if device.type == "cuda" else None,
        "versions": {"python": platform.python_version()} | record.versions(device),
        "cores": len(os.sched_getaffinity(0)),
        "model": {
            "dtype": str(dtype),
            "formats": sorted({str(scheme) for scheme in blueprint.schemes.values() if scheme}),
            "random weights": source.folder is None,
            "speech": source.config.speech is not None,
            **asdict(capacity),
        },
    }

    def save() -> None:
        # Messages of other libraries may name files.
        path.write_text(_PATH.sub("PATH", json.dumps(report, indent=1)) + "\n")

    save()
    os.environ[sequence.SWITCH] = "again"
    try:
        report["bytes a second"] = rate = _copy_rate(device)
        with load() as omni:
            report["start-up seconds"] = omni.startup.seconds
            report["first start"] = omni.first_start and asdict(omni.first_start)
            print(omni.startup, flush=True)
            save()
            times, prompt_rows = _times(omni)
        floors = _least_bytes(source, dtype, prompt_rows)
        report["times"] = {
            name: {"ms": 1000 * seconds, "floor ms": 1000 * floors[name] / rate} for name, seconds in times.items()
        }
        for name, row in report["times"].items():
            print(f"{name}: {row['ms']:.2f} ms, with a floor of {row['floor ms']:.2f}")
    except Exception as error:  # noqa: BLE001 (a failure is what the report is for)
        report["error"] = f"{type(error).__name__}: {error}".replace(source.name, "MODEL")
        if isinstance(error, sequence.CheckError) and error.outcome:
            report["first start"] = asdict(error.outcome)
        print(failure(error))
    save()
    print(f"Wrote {path}")
    return "error" not in report


def _copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, destination = torch.zeros((2, _COPY_BYTES), dtype=torch.uint8, device=device)
    copies = 32

    def seconds() -> float:
        began = time.perf_counter()
        for _ in range(copies):
            destination.copy_(source)
        destination[0].item()  # waits for the device
        return time.perf_counter() - began

    return 2 * copies * _COPY_BYTES / min(seconds() for _ in range(3))


def _times(omni: Omni) -> tuple[dict[str, float], int]:
    """Medians in seconds, and the rows of the prompt. Each request has new noise, so that no cache answers it."""
    random, (tokens, frames) = np.random.default_rng(0), _LENGTHS
    samples: dict[str, list[float]] = {}

    def question() -> list[dict[str, Any]]:
        noise = random.uniform(-0.5, 0.5, _QUESTION_SECONDS * omni.config.audio.sample_rate).astype(np.float32)
        return [{"role": "user", "content": [{"type": "audio", "audio": noise}]}]

    for _ in range(_REPEATS):
        if speech := omni.config.speech:
            length = frames * speech.code2wav.frame_samples / speech.code2wav.sample_rate
            messages, began = question(), time.perf_counter()
            # Three tokens allow this much speech, and leave nearly all of it the GPU to itself.
            events = omni.stream(
                messages, max_tokens=3, min_tokens=3, min_audio_seconds=length, max_audio_seconds=length
            )
            arrivals = [time.perf_counter() for event in events if isinstance(event, AudioChunk)]
            samples.setdefault("first audio", []).append(arrivals[0] - began)
            samples.setdefault("frame", []).append((arrivals[-1] - arrivals[0]) / (frames - 1))
        reply: Reply = omni.chat(question(), voice=None, max_tokens=tokens, min_tokens=tokens)
        first, last = reply.timings.first_token or 0, reply.timings.last_token or 0
        samples.setdefault("token", []).append((last - first) / (tokens - 1))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}, reply.usage.prompt_tokens


def _least_bytes(source: ModelSource, dtype: torch.dtype, prompt_rows: int) -> dict[str, float]:
    """Of the weights that each measure must read, if experts are picked uniformly."""
    config = source.config
    weights = Weights(META, dtype, source.schemes(source.quantize, source.quantize_talker))
    Model(config, weights, Ops())
    sizes = {name: sum(view.nbytes for view in place.views) for name, place in weights.destinations.items()}

    def size(*prefixes: str) -> int:
        return sum(count for name, count in sizes.items() if name.startswith(prefixes) and "embedding" not in name)

    def one_pass(prefix: str, stack: DecoderConfig, rows: int) -> float:
        routed = sum(count for name, count in sizes.items() if name.startswith(prefix) and ".experts." in name)
        return size(prefix) - routed * (1 - stack.experts_per_token / stack.experts) ** rows

    head = size("thinker.lm_head.")
    least = {"token": one_pass("thinker.model.layers.", config.thinker, 1) + head}
    if speech := config.speech:
        least["frame"] = (
            one_pass("talker.model.layers.", speech.talker, 1)
            + (speech.codebooks - 1) * size("talker.code_predictor.model.layers.")
            + size("talker.text_projection.", "talker.codec_head.", "talker.code_predictor.lm_head.", "code2wav.")
        )
        least["first audio"] = (
            size("thinker.audio_tower.")
            + one_pass("thinker.model.layers.", config.thinker, prompt_rows)
            + head
            + one_pass("talker.model.layers.", speech.talker, prompt_rows)
            + least["frame"]
        )
    return least
