"""Talk with the model through a microphone and a speaker."""

from __future__ import annotations

import argparse
import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runtime import types
from runtime.cli import arguments as shared
from runtime.keywords import SpeechOptions, TextOptions

if TYPE_CHECKING:
    from runtime.cli.sound import Devices, Speaker
    from runtime.features.live.call import Call

_INSTRUCTIONS = "You are a voice assistant. Answer in a sentence or two."
_OPTIONS = ("instructions", "voice", "eagerness", "silence_seconds", "language")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", dest="instructions", default=_INSTRUCTIONS, metavar="TEXT", help="(%(default)s)")
    parser.add_argument("--voice", help="ethan, chelsie or aiden (ethan)")
    parser.add_argument("--language", help="of what you say, for the transcript")
    parser.add_argument("--eagerness", choices=("low", "medium", "high"), help="to take a pause for your turn's end")
    parser.add_argument("--silence-seconds", type=float, metavar="N", help="end turns by this timer instead")
    sound = parser.add_argument_group("sound", "`python -m sounddevice` lists the devices.")
    sound.add_argument("--microphone", metavar="DEVICE", help="a number, or part of a name (the system's)")
    sound.add_argument("--speaker", metavar="DEVICE", help="likewise")
    sound.add_argument(
        "--no-barge-in", dest="barge_in", action="store_false", help="do not listen during replies: for loudspeakers"
    )
    sampling = parser.add_argument_group("sampling", "The defaults are the checkpoint's.")
    shared.add_options(sampling, TextOptions)
    shared.add_options(sampling, SpeechOptions, besides=TextOptions.__annotations__)
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    from runtime.cli.sound import Devices

    devices = Devices(arguments.microphone, arguments.speaker)  # before the model, which takes a while to load
    options = shared.given(arguments, (*_OPTIONS, *TextOptions.__annotations__, *SpeechOptions.__annotations__))
    with (
        shared.load_model(arguments, max_streams=4) as omni,
        omni.live(sample_rate=devices.microphone.rate, transcribe=True, **options) as call,
        devices.running(),
    ):
        advice = " Wear headphones, or pass --no-barge-in." if arguments.barge_in else ""
        print(f"Listening; Ctrl-C leaves.{advice}", file=sys.stderr)
        _converse(call, devices, barge_in=arguments.barge_in)


def _converse(call: Call, devices: Devices, *, barge_in: bool) -> None:
    """The microphone sets the pace, so an event waits for one block at most."""
    listener, pushed = _Listener(devices.speaker), 0
    try:
        while True:
            block = devices.microphone.read()
            pushed += len(block)
            audio_began = time.monotonic() - pushed / devices.microphone.rate
            if devices.speaker.playing and not barge_in:
                block.fill(0)
            call.push_audio(block)
            while event := call.events.poll():
                listener.take(event, audio_began)
    except KeyboardInterrupt:  # the way to hang up
        listener.finish()


@dataclass
class _Line:
    """One turn of the printed transcript."""

    id: str
    unprinted: str
    ended: bool = False


class _Listener:
    """Plays a call's replies and prints its turns. A turn's transcript comes late, so the reply's text waits for it."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker
        self._lines: deque[_Line] = deque()
        self._reply = _Line("", "")
        self._last_word = 0.0  # by the monotonic clock
        self._wait: float | None = None

    def take(self, event: types.CallEvent, audio_began: float) -> None:
        match event:
            case types.SpeechStopped(name, _, last_word):
                self._last_word = audio_began + last_word
                self._lines.append(_Line(name, "You: "))
            case types.TurnTranscribed(name, transcript):
                self._end(name, transcript.text)
            case types.ReplyStarted(name):
                self._reply = _Line(name, "Omni: ")
                self._lines.append(self._reply)
                self._wait = None
            case types.TextDelta(text):
                self._reply.unprinted += text
            case types.AudioChunk(samples):
                if self._wait is None:
                    self._wait = time.monotonic() - self._last_word
                self._speaker.play(samples)
            case types.Reply():
                self._speaker.finish()
                cut = "" if event.finish_reason == "stop" else f" [cut short: {event.finish_reason}]"
                self._end(self._reply.id, cut + self._latency())
            case types.Interrupted(name, _, heard):
                self._speaker.clear()
                self._end(name, self._latency())
                self._lines.append(_Line("", f"[interrupted; you heard {heard!r}]", ended=True))
            case types.Failed(name, error):
                self._end(name, f" [failed: {error}]")
        self._print()

    def finish(self) -> None:
        for line in self._lines:
            line.ended = True
        self._print()

    def _latency(self) -> str:
        return "" if self._wait is None else f" [first audio {1000 * self._wait:.0f} ms after your last word]"

    def _end(self, name: str, text: str) -> None:
        for line in self._lines:
            if line.id == name and not line.ended:
                line.unprinted += text
                line.ended = True

    def _print(self) -> None:
        while self._lines:
            line = self._lines[0]
            print(line.unprinted, end="\n" if line.ended else "", flush=True)
            line.unprinted = ""
            if not line.ended:
                return
            self._lines.popleft()
