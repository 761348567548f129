"""How long a caller waits after their last word, and how often they are cut off: the turn model beside the timer.

    python -m bench.turns synthetic --model random:tiny    # Piper's voices; needs `pip install piper-tts`
    python -m bench.turns load --model random:tiny         # the CPU that 64 calls of those take
    python -m bench.turns recording --model random:tiny --speech FILE --start 3 --last-word 10.44

All audio is pushed at its real pace. The clock starts when the last word would have reached the microphone.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from select import select
from typing import NamedTuple

import numpy as np
import soxr

from bench import report, subject
from bench.live import REPLY
from bench.report import Json
from bench.support.utterances import RATE, Utterance, synthesised
from runtime import AudioChunk, Omni, SpeechStopped
from runtime.inputs.audio import Samples
from runtime.inputs.options import InputOptions
from runtime.inputs.recording import Recording

ENDINGS: dict[str, Json] = {"turn model": {"eagerness": "medium"}, "timer": {"silence_seconds": 0.5}}
PUSH_SECONDS = 0.02
SLACK_SECONDS = 0.3  # a turn that ends on speech so near the last word has not cut it off
PATIENCE_SECONDS = 10
CALLS, LOAD_SECONDS, LISTENING_SECONDS = 64, 16, 4


class Outcome(NamedTuple):
    """Waits are in milliseconds from the last word."""

    false_cuts: int
    turn_ended: float
    first_audio: float


def hold_turn(omni: Omni, settings: Json, said: Utterance) -> Outcome:
    step, sound = round(PUSH_SECONDS * said.rate), np.pad(said.samples, (0, PATIENCE_SECONDS * said.rate))
    false_cuts, ended = 0, None
    with omni.live(sample_rate=said.rate, **settings, **REPLY) as call:
        began = time.monotonic()
        for start in range(0, len(sound), step):
            due = began + (start + step) / said.rate
            while select([call.events], [], [], max(0.0, due - time.monotonic()))[0]:
                while event := call.events.poll():
                    waited = 1000 * (time.monotonic() - began - said.last_word)
                    if isinstance(event, SpeechStopped) and event.last_word < said.last_word - SLACK_SECONDS:
                        false_cuts += 1
                    elif isinstance(event, SpeechStopped):
                        ended = waited
                    elif isinstance(event, AudioChunk) and ended is not None:
                        return Outcome(false_cuts, ended, waited)
            call.push_audio(sound[start : start + step])
    raise SystemExit("a turn was never answered: check --last-word")


def synthetic(omni: Omni, utterances: Sequence[Utterance], at_once: int) -> Iterator[Json]:
    for name, settings in ENDINGS.items():
        with ThreadPoolExecutor(at_once) as callers:
            outcomes = list(callers.map(partial(hold_turn, omni, settings), utterances))
        for paused in (False, True):
            kept = [outcome for outcome, said in zip(outcomes, utterances, strict=True) if said.paused == paused]
            waits = [outcome.first_audio for outcome in kept]
            yield {
                "ending": name,
                "pause inside": paused,
                "utterances": len(kept),
                "cut off": sum(outcome.false_cuts > 0 for outcome in kept),
                "first audio, median ms": float(np.median(waits)),
                "90th percentile": float(np.percentile(waits, 90)),
                "over 1 s": sum(wait > 1000 for wait in waits),
            }


def recording(omni: Omni, samples: Samples, last_word: float) -> Iterator[Json]:
    sound = np.pad(samples, (0, RATE))
    noise = np.random.default_rng(0).normal(0, samples.std() / 10, len(sound)).astype(np.float32)
    forms = {
        "plain": Utterance(sound, last_word),
        "20 dB quieter": Utterance(sound * np.float32(0.1), last_word),
        "white noise, 20 dB down": Utterance(sound + noise, last_word),
        "8 kHz": Utterance(soxr.resample(sound, RATE, 8000), last_word, rate=8000),
    }
    for name, form in (("timer", "plain"), *(("turn model", form) for form in forms)):
        cuts, ended, audio = hold_turn(omni, ENDINGS[name], forms[form])
        yield {"ending": name, "sound": form, "turns": cuts + 1, "turn ended, ms": ended, "first audio, ms": audio}


def load(omni: Omni, utterances: Sequence[Utterance]) -> Iterator[Json]:
    """Each caller speaks and listens by turns. A reply is one token, so that the model's own work hides little."""
    step = round(PUSH_SECONDS * RATE)
    sounds = []
    for number, said in zip(range(CALLS), itertools.cycle(utterances)):
        cycle = np.pad(said.samples, (0, LISTENING_SECONDS * RATE))
        sounds.append(np.resize(np.roll(cycle, number * len(cycle) // CALLS), LOAD_SECONDS * RATE))
    for name, settings in ENDINGS.items():
        with ExitStack() as stack:
            calls = [stack.enter_context(omni.live(voice=None, max_tokens=1, **settings)) for _ in sounds]
            began, spent, turns = time.monotonic(), time.process_time(), 0
            for start in range(0, LOAD_SECONDS * RATE, step):
                time.sleep(max(0.0, began + start / RATE - time.monotonic()))
                for call, sound in zip(calls, sounds, strict=True):
                    call.push_audio(sound[start : start + step])
                    turns += sum(isinstance(event, SpeechStopped) for event in call.events.take())
            cores, took = (time.process_time() - spent) / LOAD_SECONDS, time.monotonic() - began
        yield {"ending": name, "calls": CALLS, "turns": turns, "cores": cores, "time / audio": took / LOAD_SECONDS}


def main() -> None:
    parser = subject.parser_for(__doc__)
    parser.add_argument("part", choices=("synthetic", "load", "recording"))
    parser.add_argument("--at-once", type=subject.positive, default=6, help="calls that share the synthetic speech")
    parser.add_argument("--speech", type=Path, help="a recording of one turn")
    parser.add_argument("--start", type=float, default=0.0, help="seconds into it")
    parser.add_argument("--last-word", type=float, help="seconds into it at which the last word ends")
    arguments = parser.parse_args()
    if arguments.part == "recording" and not (arguments.speech and arguments.last_word):
        parser.error("recording needs --speech and --last-word")
    with subject.chosen(arguments) as model, model.load() as omni:
        about = model.about()
        omni.live(eagerness="medium").close()
        omni.chat([{"role": "user", "content": [{"type": "audio", "audio": np.zeros(RATE, "f")}]}], **REPLY)
        if arguments.part == "recording":
            with Recording(arguments.speech, RATE, InputOptions()) as file:
                whole = np.concatenate(list(file))
            kept = whole[round(arguments.start * RATE) : round((arguments.last_word + SLACK_SECONDS) * RATE)]
            rows = list(recording(omni, kept, arguments.last_word - arguments.start))
        elif arguments.part == "load":
            rows = list(load(omni, list(synthesised())))
        else:
            rows = list(synthetic(omni, list(synthesised()), arguments.at_once))
    report.save(f"turns-{arguments.part}", {"about": about, "rows": rows})
    print(report.table(rows), report.caption(about), sep="\n\n")


if __name__ == "__main__":
    main()
