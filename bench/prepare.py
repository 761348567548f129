"""Preparation on the host, against qwen-omni-utils followed by the transformers processor.

    python -m bench.prepare FOLDER    # with the published config, tokenizer and chat template

Both sides go from a file on disk to what their model takes. Ours leaves mel features to the device, so it is timed
both without them and with them computed on the CPU. qwen-omni-utils needs decord, and `ffmpeg` on the PATH.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.support import media
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.checkpoint import read_config
from runtime.models.config import Json
from runtime.models.mel import LogMel
from runtime.prompt import AudioInput

Side = Callable[[list[Json]], int]  # messages to the number of tokens


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    make: Callable[[], bytes]
    repeats: int
    compared: bool = True  # the reference's float frames outgrow memory on the longest video


def speech(seconds: float, rate: int = 44_100) -> bytes:
    return media.wav(media.sound(seconds, rate), rate)


def photo(height: int, width: int) -> bytes:
    return media.picture_file(media.picture(height, width), "JPEG", quality=90)


def film(times: int) -> bytes:
    """The worked example or a multiple of it: a pan over a scene at 720p, with x264's default frame types."""
    scene = media.picture(720, 1280 + 3 * 79)
    clip = media.video_file([scene[:, 3 * shift : 3 * shift + 1280] for shift in range(79)])
    return media.looped(clip, 31 * times, media.sound(81.593 * times, 44_100), 44_100)


CASES = (
    Case("audio 5 s, 16 kHz", "audio", lambda: speech(5, 16_000), 101),
    Case("audio 5 s, 44.1 kHz", "audio", lambda: speech(5), 101),
    Case("audio 50 s, 44.1 kHz", "audio", lambda: speech(50), 15),
    Case("photo 1.2 MP", "image", lambda: photo(956, 1275), 15),
    Case("photo 12 MP", "image", lambda: photo(3024, 4032), 7),
    Case("video 82 s", "video", lambda: film(1), 3),
    Case("video 816 s", "video", lambda: film(10), 1, compared=False),
)


def messages_for(kind: str, path: Path) -> list[Json]:
    # No cap on frames or total pixels, so that ten times the length is ten times the work.
    budget = {"max_pixels": 300 * 32 * 32, "max_frames": 2000, "total_pixels": 1 << 30} if kind == "video" else {}
    return [{"role": "user", "content": [{"type": kind, kind: str(path), **budget}, {"type": "text", "text": "Well?"}]}]


def ours(folder: Path, with_mel: bool) -> Side:
    config = read_config(folder)
    tokenizer, mel = Tokenizer.from_folder(folder, config), LogMel(config.audio, torch.device("cpu"))

    def run(messages: list[Json]) -> int:
        prompt, _ = Preparer(config, tokenizer, 1 << 20).prepare(messages, InputOptions())  # its cache is empty
        for span in prompt.spans:
            if with_mel and isinstance(span.medium, AudioInput):
                mel(span.medium.data)
        return len(prompt.token_ids)

    return run


def reference(folder: Path) -> Side:
    from qwen_omni_utils import process_audio_info, process_vision_info
    from transformers import Qwen3OmniMoeProcessor

    processor: Any = Qwen3OmniMoeProcessor.from_pretrained(folder)

    def run(messages: list[Json]) -> int:
        images, videos, sampling = process_vision_info(messages, return_video_kwargs=True, image_patch_size=16)
        tensors = processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
            audio=process_audio_info(messages, use_audio_in_video=True),
            images=images,
            videos=videos,
            fps=sampling["fps"][0] if videos else None,
            use_audio_in_video=True,
            return_tensors="pt",
        )
        return int(tensors["input_ids"].numel())

    return run


def median_seconds(sides: list[Side], messages: list[Json], repeats: int) -> list[float]:
    """The sides take turns, so that a busy machine slows them alike."""
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(repeats):
        tokens = set()
        for side, record in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            tokens.add(side(messages))
            record.append(time.perf_counter() - start)
        if len(tokens) != 1:
            raise RuntimeError(f"the sides disagree on the number of tokens: {tokens}")
    return [statistics.median(record) for record in seconds]


def peak_megabytes(folder: Path, warm_up: list[Json], messages: list[Json], is_ours: bool) -> float:
    """How far one call raises the resident memory of a new process. Linux only."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    side = ours(folder, with_mel=False) if is_ours else reference(folder)
    side(warm_up)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    side(messages)
    return (peak() - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=("audio", "image", "video"))
    arguments = parser.parse_args()
    folder = arguments.folder
    sides = [ours(folder, with_mel=False), ours(folder, with_mel=True), reference(folder)]
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)

    print("| Input | Ours, ms | With CPU mel, ms | Reference, ms | Speed-up | Ours, MiB | Reference, MiB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, fresh:
        small, path = Path(scratch, "small.wav"), Path(scratch, "medium")
        small.write_bytes(speech(0.1))
        warm_up = messages_for("audio", small)
        median_seconds(sides, warm_up, 1)
        for case in (case for case in CASES if arguments.only in (None, case.kind)):
            path.write_bytes(case.make())
            messages = messages_for(case.kind, path)
            seconds = median_seconds(sides if case.compared else sides[:2], messages, case.repeats)
            cells = [f"{1000 * value:,.1f}" for value in seconds]
            cells += [f"{seconds[2] / seconds[0]:.1f}x ({seconds[2] / seconds[1]:.1f}x)"] if case.compared else ["", ""]
            for is_ours in (True, False):
                measured = is_ours or case.compared
                job = fresh.submit(peak_megabytes, folder, warm_up, messages, is_ours) if measured else None
                cells.append(f"{job.result():,.0f}" if job else "")
            print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
