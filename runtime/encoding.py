"""Speech in the formats that clients ask for, whole or as it is made."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Mapping
from typing import Literal, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 24_000

Samples = NDArray[np.float32]
AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"]


class Format(NamedTuple):
    """How FFmpeg writes one audio format, and the media type that HTTP gives it."""

    media_type: str
    muxer: str | None = None  # None for bare samples
    codec: str = "pcm_s16le"
    options: Mapping[str, str] = {}  # that only this muxer knows


AUDIO_FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": Format("audio/ogg", "ogg", "libopus", {"page_duration": "20000"}),  # or a page lasts a second
    "aac": Format("audio/aac", "adts", "aac"),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav", "wav"),
    "pcm": Format("audio/pcm"),
    "pcm16": Format("audio/pcm"),
}
_BIT_RATE = 64_000
_MUXING = {"fflags": "+bitexact", "flush_packets": "1"}  # no tags, and nothing held back


def pcm16(samples: Samples) -> bytes:
    return (samples * 32767).round().astype("<i2").tobytes()


class _Pipe(io.BytesIO):
    """A muxer cannot go back to mend a header that has been sent."""

    def seekable(self) -> bool:
        return False

    def drain(self) -> bytes:
        data = self.getvalue()
        self.truncate(self.seek(0))
        return data


class _Muxer:
    """Encodes samples into one file. The last `write` closes it."""

    def __init__(self, form: Format, file: io.BytesIO) -> None:
        self._container = av.open(file, "w", form.muxer, container_options={**_MUXING, **form.options})
        stream = self._container.add_stream(form.codec, SAMPLE_RATE, layout="mono", bit_rate=_BIT_RATE)
        assert isinstance(stream, av.AudioStream)
        self._stream, self._position = stream, 0

    def write(self, samples: Samples, last: bool) -> None:
        self._container.start_encoding()
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm16(samples), np.int16)[None], "s16", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, self._position
            self._position += len(samples)
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()


def encode_audio(samples: Samples, name: str) -> bytes:
    """A whole file, whose header tells its length."""
    if AUDIO_FORMATS[name].muxer is None:
        return pcm16(samples)
    file = io.BytesIO()
    _Muxer(AUDIO_FORMATS[name], file).write(samples, last=True)
    return file.getvalue()


class StreamEncoder:
    """The pieces that it returns join to make one file. A codec holds some samples back, so a piece may be empty."""

    def __init__(self, name: str) -> None:
        self._pipe = _Pipe()
        self._muxer = _Muxer(AUDIO_FORMATS[name], self._pipe) if AUDIO_FORMATS[name].muxer else None

    async def push(self, samples: Samples, *, last: bool = False) -> bytes:
        if self._muxer is None:
            return pcm16(samples)
        await asyncio.to_thread(self._muxer.write, samples, last)
        return self._pipe.drain()

    async def finish(self) -> bytes:
        return await self.push(np.zeros(0, np.float32), last=True)
