"""The protocol's forms of audio."""

from __future__ import annotations

import base64
import functools
from typing import Literal

import av
import numpy as np
import pybase64
from numpy.typing import NDArray

from runtime import Resampler, encode_audio
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields

SAMPLE_RATE = 24_000  # of the protocol's PCM by default, and of the model's speech
_LAWS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}


class Format(Fields):
    """PCM at 24 or 16 kHz, or G.711."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[16000, 24000] | None = None

    @property
    def sample_rate(self) -> int:
        return 8000 if self.type in _LAWS else self.rate or SAMPLE_RATE


def from_base64(text: str | bytes, param: str) -> bytes:
    """Bytes are what a large event's reader has already decoded."""
    try:
        return text if isinstance(text, bytes) else pybase64.b64decode(text, validate=True)
    except ValueError:
        raise invalid(param, "is not base64") from None


def decode(text: str | bytes, form: Format, param: str) -> NDArray[np.int16]:
    data = from_base64(text, param)
    if form.type in _LAWS:
        return _expansion(_LAWS[form.type])[np.frombuffer(data, np.uint8)]
    if len(data) % 2:
        raise invalid(param, "has an odd number of bytes, and a sample of PCM has two")
    return np.frombuffer(data, "<i2")


class Encoder:
    """Turns one reply's speech into base64 in the session's output format."""

    def __init__(self, form: Format) -> None:
        self._law, self._resampler = _LAWS.get(form.type), Resampler(SAMPLE_RATE, form.sample_rate)

    def push(self, samples: NDArray[np.float32]) -> str:
        return self._text(self._resampler.push(samples))

    def finish(self) -> str:
        return self._text(self._resampler.flush())

    def _text(self, samples: NDArray[np.float32]) -> str:
        data = encode_audio(samples.clip(-1, 1), "pcm16")  # resampling overshoots
        if self._law:
            data = _compression(self._law)[np.frombuffer(data, "<u2")].tobytes()
        return base64.b64encode(data).decode()


# G.711 has no state, so FFmpeg's codecs are run once over every value.
@functools.cache
def _expansion(law: str) -> NDArray[np.int16]:
    [frame] = _codec(law, "r").decode(av.Packet(bytes(range(256))))
    return np.asarray(frame.to_ndarray()[0], np.int16)


@functools.cache
def _compression(law: str) -> NDArray[np.uint8]:
    frame = av.AudioFrame.from_ndarray(np.arange(1 << 16, dtype=np.uint16).view(np.int16)[None], "s16", "mono")
    frame.sample_rate = 8000
    return np.frombuffer(b"".join(map(bytes, _codec(law, "w").encode(frame))), np.uint8)


def _codec(law: str, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    codec = av.CodecContext.create(law, mode)
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    return codec
