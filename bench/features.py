"""Tools, reasoning, filters, `speak` and `transcribe`, timed through the Python call and the command line.

    python -m bench.features --speech FILE    # a few seconds of real speech, which the long recordings repeat

Without --speech, transcription is left out. A command's first audio is its own report, of its first and only request.
With random weights every segment runs on and is tried twice.
"""

from __future__ import annotations

import json
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from bench import report, subject
from bench.report import Json
from bench.support import speech
from runtime import AudioChunk, Events, Omni
from runtime.inputs.options import InputOptions
from runtime.inputs.recording import Recording

TOOLS = [{"type": "function", "function": {"name": "f"}}]
SENTENCE = "The train to the coast leaves from platform four at half past nine."

# The peak is read by the process itself, since the one that the system reports to a parent includes the parent's own.
_COMMAND = """
import sys; from runtime.cli import main
status = main(); print(open("/proc/self/status").read(), file=sys.stderr); sys.exit(status)
"""


def command(model: subject.Subject, *arguments: object, text: str = "") -> Json:
    line = [sys.executable, "-c", _COMMAND, *map(str, arguments), "--model", model.model, *model.flags()]
    start = time.monotonic()
    done = subprocess.run(line, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    row = {
        "command, s": time.monotonic() - start,
        "peak MiB": int(re.findall(r"VmHWM:\s*(\d+)", done.stderr)[0]) / 1024,
    }
    heard = re.findall(r"first audio ([\d,.]+\d)", done.stderr)
    return row | ({"command's first audio, ms": float(heard[0].replace(",", ""))} if heard else {})


def first_audio(omni: Omni, start: Callable[[], Events], repeats: int) -> Json:
    seconds = []
    for _ in range(repeats + 1):
        began = time.monotonic()
        with start() as events:
            next(event for event in events if isinstance(event, AudioChunk))
            seconds.append(time.monotonic() - began)
        while omni.health().running:
            time.sleep(0.001)
    return {"first audio, ms": 1000 * statistics.median(seconds[1:])}


def replies(model: subject.Subject, folder: Path, repeats: int) -> Iterator[Json]:
    def ask(options: Json) -> Events:
        # A new start each time, so that no cache answers.
        return omni.stream(f"{secrets.token_hex(4)} {SENTENCE}", min_audio_seconds=1, **options)

    (tools := folder / "tools.json").write_text(json.dumps(TOOLS))
    cases: dict[str, tuple[Json, list[object] | None]] = {
        "reply": ({}, []),
        "with a stop string": ({"stop": "§§§"}, ["--stop", "§§§"]),
        "with a tool": ({"tools": TOOLS}, ["--tools", tools]),
        "with a filter": ({"speech_filter": lambda pieces: pieces}, None),
    }
    with model.load() as omni:
        rows = {name: first_audio(omni, partial(ask, options), repeats) for name, (options, _) in cases.items()}
        # Every token reads as an empty reasoning block and a word, so the time is that of starting again.
        with mock.patch.object(omni.tokenizer, "_pieces", [b"<think></think>so"] * omni.config.vocab):
            rows["after reasoning"] = first_audio(omni, partial(ask, {}), repeats)
    for name, row in rows.items():
        flags = cases[name][1] if name in cases else None
        chat = "chat", SENTENCE, "--out", folder / "out.wav", "--max-audio-seconds", 2
        yield {"case": name} | row | ({} if flags is None else command(model, *chat, *flags))


def speaking(model: subject.Subject, folder: Path, repeats: int) -> Iterator[Json]:
    with model.with_defaults(speech_only=True).load() as omni:
        say = partial(omni.speak, min_audio_seconds=1)
        whole = first_audio(omni, lambda: say(SENTENCE), repeats)
        pieces = first_audio(omni, lambda: say(iter(SENTENCE)), repeats)
    speak = "speak", "--out", folder / "out.wav", "--max-audio-seconds", 2
    yield {"case": "speak"} | whole | command(model, *speak, SENTENCE)
    yield {"case": "speak, in pieces"} | pieces | command(model, *speak, text=SENTENCE)


def transcribing(model: subject.Subject, folder: Path, clip: Path, minutes: list[int]) -> Iterator[Json]:
    with Recording(clip, speech.RATE, InputOptions()) as recording:
        voice = np.concatenate(list(recording))
    path = folder / "meeting.wav"
    for length in minutes:
        utterances = speech.write_meeting(path, 60 * length, voice)
        with model.with_defaults(enable_audio_output=False).load() as omni:
            start = time.monotonic()
            segments = omni.transcribe(path).segments
            took = time.monotonic() - start
        # Loudness stands for speech, as the clip has pauses of its own. Times are in steps of 10 ms.
        loud, uses = np.zeros((2, 6000 * length), int)
        level = np.resize(voice, 45 * speech.RATE).reshape(-1, speech.RATE // 100).std(1)
        for begin, end in np.rint(np.multiply(utterances, 100)).astype(int):
            loud[begin:end] = level[: end - begin] > level.max() / 10
        for segment in segments:
            uses[round(100 * segment.start) : round(100 * segment.end)] += 1
        yield {
            "minutes": length,
            "segments": len(segments),
            "speech dropped, s": float((loud * (uses == 0)).sum() / 100),
            "repeated, s": float((uses > 1).sum() / 100),
            "call, s": took,
        } | command(model, "transcribe", path, "--out", folder / "meeting.srt")


def main() -> None:
    parser = subject.parser_for(__doc__)
    parser.add_argument("--speech", type=Path)
    parser.add_argument("--minutes", type=subject.positive, nargs="+", default=[12, 120])
    parser.add_argument("--repeats", type=subject.positive, default=21)
    arguments = parser.parse_args()
    with subject.chosen(arguments) as model, tempfile.TemporaryDirectory() as scratch:
        folder, about = Path(scratch), model.about()
        tables = {"speech": [*replies(model, folder, arguments.repeats), *speaking(model, folder, arguments.repeats)]}
        if arguments.speech:
            tables["transcripts"] = list(transcribing(model, folder, arguments.speech, arguments.minutes))
    report.save("features", {"about": about} | tables)
    print(*map(report.table, tables.values()), report.caption(about), sep="\n\n")


if __name__ == "__main__":
    main()
