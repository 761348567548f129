"""The microphone and the speaker of `omni call`, through PortAudio. Each runs at its device's own rate."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from runtime.inputs.audio import Resampler, Samples
from runtime.models.config import Code2WavConfig

_BLOCK_SECONDS = 0.016  # half of the detector's window
_STALL_SECONDS = 5


class Microphone:
    """Blocks of audio, in order. PortAudio's thread only queues them, since it must never wait."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._blocks: queue.SimpleQueue[Samples] = queue.SimpleQueue()

    def capture(self, frames: Samples, *_: object) -> None:
        self._blocks.put(frames[:, 0].copy())

    def read(self) -> Samples:
        try:
            return self._blocks.get(timeout=_STALL_SECONDS)
        except queue.Empty:
            raise OSError("the microphone has stopped: was it unplugged?") from None


class Speaker:
    """Plays the model's speech as it comes, and can drop what it has not yet played."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._resampler = Resampler(Code2WavConfig.sample_rate, rate)
        self._waiting = bytearray()
        self._lock = threading.Lock()

    @property
    def playing(self) -> bool:
        return bool(self._waiting)

    def play(self, samples: Samples) -> None:
        self._append(self._resampler.push(samples))

    def finish(self) -> None:
        self._append(self._resampler.flush())

    def clear(self) -> None:
        self._resampler.flush()
        with self._lock:
            self._waiting.clear()

    def fill(self, frames: Samples, *_: object) -> None:
        with self._lock:
            due = self._waiting[: frames.nbytes]
            del self._waiting[: frames.nbytes]
        frames[:, 0] = np.frombuffer(due.ljust(frames.nbytes, b"\0"), np.float32)

    def _append(self, samples: Samples) -> None:
        with self._lock:
            self._waiting += samples.tobytes()


class Devices:
    """A microphone and a speaker, by name or number, or else the system's. OSError says why one cannot be had."""

    def __init__(self, microphone: str | None, speaker: str | None) -> None:
        try:
            import sounddevice
        except ModuleNotFoundError as error:
            raise OSError(f"{error}: install the call extra, with pip install '.[call]' in a checkout") from None
        except OSError as error:
            raise OSError(f"{error}: install it, as with apt install libportaudio2") from None
        self._library = sounddevice
        self._input, self._output = self._find(microphone, "input"), self._find(speaker, "output")
        self.microphone = Microphone(round(self._input["default_samplerate"]))
        self.speaker = Speaker(round(self._output["default_samplerate"]))

    @contextmanager
    def running(self) -> Iterator[None]:
        library = self._library
        try:
            with (
                library.InputStream(callback=self.microphone.capture, **_stream_options(self._input)),
                library.OutputStream(callback=self.speaker.fill, **_stream_options(self._output)),
            ):
                yield
        except library.PortAudioError as error:
            raise OSError(f"a sound device failed: {error.args[0]}") from None

    def _find(self, name: str | None, kind: str) -> dict[str, Any]:
        try:
            return dict(self._library.query_devices(int(name) if name and name.isdecimal() else name, kind))
        except (self._library.PortAudioError, ValueError) as error:
            noun = "microphone" if kind == "input" else "speaker"
            advice = f"Connect one, or choose with --{noun} from those that `python -m sounddevice` lists"
            raise OSError(f"no {noun} was found ({error}). {advice}") from None


def _stream_options(device: dict[str, Any]) -> dict[str, Any]:
    rate = round(device["default_samplerate"])
    block = round(_BLOCK_SECONDS * rate)
    return {"device": device["index"], "samplerate": rate, "blocksize": block, "channels": 1, "latency": "low"}
