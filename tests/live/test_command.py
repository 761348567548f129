"""`omni call`, with a stand-in for the sounddevice module."""

import re
import sys
import threading
import time
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from runtime.cli import arguments, main, sound
from tests.live.calling import Loudness, quiet, voice

RATE = 48_000


class SoundDevice:
    """A room with one device. `talker` is a generator that is given the room, and yields what the microphone hears."""

    class PortAudioError(Exception):
        pass

    def __init__(self, talker=None):
        self.played, self._talker, self._streams = [], talker, {}
        self.over = threading.Event()

    def query_devices(self, device, kind):
        if not self._talker:
            raise self.PortAudioError("Error querying device -1")
        return {"index": 0, "default_samplerate": float(RATE)}

    def InputStream(self, callback, blocksize, **_):  # noqa: N802
        self._capture, self._block = callback, blocksize
        return nullcontext()

    @contextmanager
    def OutputStream(self, callback, **_):  # noqa: N802
        threading.Thread(target=self._run, args=(callback,), daemon=True).start()
        yield

    def _run(self, fill):
        for samples in self._talker(self):
            for block in samples[: len(samples) // self._block * self._block].reshape(-1, self._block, 1):
                self._capture(block, self._block, None, None)
                fill(out := np.full_like(block, np.nan), self._block, None, None)
                self.played.append(out)
                time.sleep(self._block / RATE)
        self.over.set()
        self._capture(block, self._block, None, None)

    def sounding(self):
        return bool(self.played and self.played[-1].any())


def wait(condition):
    for _ in range(1500):
        if condition():
            return
        yield quiet(0.02, RATE)


@pytest.fixture
def talk(omni, script, monkeypatch, capsys):
    monkeypatch.setattr(arguments, "load_model", lambda *_, **__: nullcontext(omni))
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    script.write("Good", " day")
    read = sound.Microphone.read

    def run(talker, *flags):
        monkeypatch.setitem(sys.modules, "sounddevice", room := SoundDevice(talker))

        def read_until_over(microphone):
            if room.over.is_set():
                raise KeyboardInterrupt
            return read(microphone)

        monkeypatch.setattr(sound.Microphone, "read", read_until_over)
        assert main(["call", "--silence-seconds", "0.2", *flags]) == 0
        return room

    return run


def test_two_turns_and_a_barge_in(talk, capsys):
    printed = []

    def lines():
        printed.append(capsys.readouterr().out)
        return "".join(printed).split("\n")[:-1]

    def talker(room):
        yield voice(0.3, rate=RATE)
        yield from wait(lambda: room.sounding() and lines())
        yield voice(0.3, 1, RATE)
        yield from wait(lambda: not room.sounding())
        room.first_reply = sum(block.any() for block in room.played) * 0.016
        yield from wait(lambda: room.sounding() and len(lines()) == 4)

    room = talk(talker, "--min-audio-seconds", "30", "--max-audio-seconds", "30")
    you, first, mark, again, second = lines()
    assert you == again == "You: Good day"
    assert int(re.fullmatch(r"Omni: Good day.* \[first audio (\d+) ms after your last word\]", first)[1]) >= 200
    assert mark.startswith("[interrupted; you heard")
    assert second.startswith("Omni: Good day")
    assert 0 < room.first_reply < 20
    assert np.isfinite(room.played).all()


def test_without_barge_in_it_does_not_hear_its_own_voice(talk, capsys, monkeypatch):
    monkeypatch.setattr(sound.Speaker, "playing", True)
    talk(lambda _: [voice(0.3, rate=RATE), quiet(0.4, RATE)], "--no-barge-in")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("module", "words"), [(SoundDevice(), "no microphone was found"), (None, "the call extra")])
def test_no_device_is_an_error_before_the_model_loads(monkeypatch, capsys, module, words):
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    assert main(["call", "--model", "/no/such/model"]) == 1
    assert words in capsys.readouterr().err
