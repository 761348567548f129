"""The wait for a live call's first audio after its turn is declared over, with speech pushed at its real pace.

    python -m bench.live --speech FILE    # a few seconds of real speech, which the turns repeat without its pauses

The clock starts just before the push that ends the turn, or the commit, and stops when the reader has the first audio.
`chat` gets the samples that the call heard, at another volume so that no cache answers.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench import report, subject
from bench.report import Json
from runtime import AudioChunk, Omni, Reply, TurnCommitted
from runtime.features.voice_activity import SAMPLE_RATE, WINDOW, VoiceDetector
from runtime.inputs.audio import Samples
from runtime.inputs.options import InputOptions
from runtime.inputs.recording import Recording

PIECE = SAMPLE_RATE // 50
REPLY: Json = {"min_tokens": 16, "max_tokens": 16, "min_audio_seconds": 0.8, "max_audio_seconds": 0.8}
RANDOM = np.random.default_rng(0)


def unbroken_speech(path: Path) -> Samples:
    with Recording(path, SAMPLE_RATE, InputOptions()) as recording:
        samples = np.concatenate(list(recording))
    voiced = np.flatnonzero(VoiceDetector().push(samples) > 0.9)
    if not len(voiced):
        raise SystemExit(f"{path} has no speech")
    return samples[: len(samples) // WINDOW * WINDOW].reshape(-1, WINDOW)[voiced].ravel()


def fresh(speech: Samples, seconds: float) -> Samples:
    return np.resize(speech, round(seconds * SAMPLE_RATE)) * np.float32(RANDOM.uniform(0.5, 1))


def live_wait(omni: Omni, samples: Samples, *, by_silence: bool) -> tuple[float, Samples]:
    """Also gives what the model heard."""
    sound = np.pad(samples, (0, 2 * SAMPLE_RATE * by_silence))
    with omni.live(detect_turns=by_silence, silence_seconds=0.5, **REPLY) as call:
        began = time.monotonic()
        for start in range(0, len(sound), PIECE):
            time.sleep(max(0.0, began + (start + PIECE) / SAMPLE_RATE - time.monotonic()))
            declared = time.monotonic()
            call.push_audio(sound[start : start + PIECE])
            if call.replying:
                break
        if not by_silence:
            declared = time.monotonic()
            call.commit()
        turn = next(event for event in call if isinstance(event, TurnCommitted))
        next(event for event in call if isinstance(event, AudioChunk))
        waited = time.monotonic() - declared
        next(event for event in call if isinstance(event, Reply))
    if len(turn.samples) < len(samples) - SAMPLE_RATE // 2:
        raise SystemExit("the detector heard only part of the turn: give clearer speech")
    return waited, turn.samples


def chat_wait(omni: Omni, samples: Samples) -> float:
    messages = [{"role": "user", "content": [{"type": "audio", "audio": 0.9 * samples}]}]
    began = time.monotonic()
    with omni.stream(messages, **REPLY) as events:
        next(event for event in events if isinstance(event, AudioChunk))
        waited = time.monotonic() - began
        events.reply()
    return waited


def waits(omni: Omni, speech: Samples, seconds: float, repeats: int) -> Json:
    runs = []
    for _ in range(repeats):
        silence, heard = live_wait(omni, fresh(speech, seconds), by_silence=True)
        commit, _ = live_wait(omni, fresh(speech, seconds), by_silence=False)
        runs.append((silence, commit, chat_wait(omni, heard)))
    silence, commit, chat = (1000 * statistics.median(column) for column in zip(*runs, strict=True))
    row = {"turn, s": seconds, "after silence, ms": silence, "after commit, ms": commit, "chat, ms": chat}
    return row | {"silence / chat": silence / chat}


def host_work(omni: Omni, speech: Samples, turns: int) -> Iterator[Json]:
    """From a commit until the engine has the request, as the history grows. These turns do not wait for the clock."""
    with omni.live(detect_turns=False, follow_playback=False, **REPLY) as call:
        seconds = []
        for number in range(1, turns + 1):
            call.push_audio(fresh(speech, 2))
            while omni.health().running:
                time.sleep(0.001)
            call.commit()
            reply = next(event for event in call if isinstance(event, Reply))
            seconds.append(reply.timings.prepared)
            if number in (5, turns // 4, turns):
                median = 1000 * statistics.median(seconds[-5:])
                yield {"turns": number, "prompt tokens": reply.usage.prompt_tokens, "host work, ms": median}


def main() -> None:
    parser = subject.parser_for(__doc__)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--seconds", type=subject.positive, nargs="+", default=[2, 30, 60])
    parser.add_argument("--repeats", type=subject.positive, default=3)
    parser.add_argument("--turns", type=subject.positive, default=100, help="of the call whose host work is timed")
    arguments = parser.parse_args()
    speech = unbroken_speech(arguments.speech)
    with subject.chosen(arguments) as model, model.load() as omni:
        about = model.about()
        waits(omni, speech, 1, 1)  # warms up
        tables = {
            "waits": [waits(omni, speech, seconds, arguments.repeats) for seconds in arguments.seconds],
            "history": list(host_work(omni, speech, arguments.turns)),
        }
    report.save("live", {"about": about} | tables)
    print(*map(report.table, tables.values()), report.caption(about), sep="\n\n")


if __name__ == "__main__":
    main()
