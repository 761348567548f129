"""Samples of any type, rate and channel count as mono float32 at the model's rate."""

from __future__ import annotations

import io
import itertools
import math
import wave
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.inputs.cancellation import check_cancelled
from runtime.models.config import AudioConfig

Samples = NDArray[np.float32]
Chunk = tuple[float, Samples]  # a rate, and mono samples at that rate

_MAX_CHANNELS = 64
_RATES = (1_000, 768_000)
_MAX_PEAK = 16.0  # 24 dB over full scale: past any recording, and short of integers that were cast to floats
_BLOCK = 1 << 17


def to_mono(channels: NDArray[Any]) -> Samples:
    """The mean of [channels, n], with integers scaled so that their full range is -1 to 1."""
    if channels.dtype.kind == "f":
        _check_scale(channels)
    samples: Samples = channels[0].astype(np.float32, copy=len(channels) > 1)
    inverted = _inverted(channels) if len(channels) > 1 else []
    for number, channel in enumerate(channels[1:], start=1):  # far quicker than a reduction over interleaved channels
        if number in inverted:
            samples += 2 * _rest(channels) - channel.astype(np.float32)
        else:
            samples += channel
    full_scale = 1 if channels.dtype.kind == "f" else 2 ** (8 * channels.itemsize - 1)
    if (divisor := len(channels) * full_scale) != 1:
        samples /= divisor
    if channels.dtype.kind == "u":
        samples -= 1
    return samples


def _rest(channels: NDArray[Any]) -> int:
    """The value of silence."""
    return 1 << (8 * channels.itemsize - 1) if channels.dtype.kind == "u" else 0


def _inverted(channels: NDArray[Any]) -> list[int]:
    """Where a sum would cancel the sound, as when one side is wired backwards: the channels to turn over."""
    glimpse = channels[:, :: channels.shape[1] // 1024 | 1].astype(np.float32) - _rest(channels)
    products = glimpse @ glimpse.T
    if products.sum() >= 0.2 * products.trace():  # unrelated channels give 1
        return []
    powers = products.diagonal()
    lead = np.argmax(powers >= powers.max() / 2)  # the first loud one, which is the same from block to block
    return np.flatnonzero(products[lead] < 0).tolist()


def array_chunks(array: NDArray[Any], rate: float) -> Iterator[Chunk]:
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        raise InputError(f"samples must be floats, or integers of 8, 16 or 32 bits, not {array.dtype}")
    channels = np.atleast_2d(array)
    if len(channels) > channels.shape[1]:
        channels = channels.T
    if array.ndim not in (1, 2) or len(channels) > _MAX_CHANNELS:
        raise InputError(f"the array must be [samples], [channels, samples] or the reverse, not {list(array.shape)}")
    for start in range(0, channels.shape[1] if array.size else 0, _BLOCK):
        check_cancelled()
        yield rate, to_mono(channels[:, start : start + _BLOCK])


def plain_wav(data: bytes) -> Iterator[Chunk] | None:
    """A well-formed 16-bit WAV, read in place. It is the usual spoken question, and FFmpeg would double its cost."""
    file = io.BytesIO(data)
    try:
        with wave.open(file, "rb") as header:
            channels, width, rate, frames = header.getparams()[:4]
            samples = np.frombuffer(data, "<i2", frames * channels, file.tell()).reshape(frames, channels)
    except (wave.Error, EOFError, RuntimeError, ValueError):
        return None
    return array_chunks(samples, rate) if width == 2 and frames > channels else None


def collect(audio: AudioConfig, chunks: Iterable[Chunk], start: float, end: float | None, limit: float) -> Samples:
    """The audio between two times, or an empty array. Stops as soon as it lasts more than `limit` seconds."""
    pieces = list(resampled(chunks, audio.sample_rate, start, end, limit))
    count = sum(map(len, pieces))
    if 0 < count < 2 * audio.hop:  # the spectrogram mirrors half a window at each end
        pieces.append(np.zeros(2 * audio.hop - count, np.float32))
    return np.concatenate(pieces) if pieces else np.empty(0, np.float32)


def resampled(chunks: Iterable[Chunk], target: int, start: float, end: float | None, limit: float) -> Iterator[Samples]:
    for rate, run in itertools.groupby(_cut(chunks, start, end, limit), key=lambda chunk: chunk[0]):
        resampler = Resampler(rate, target)
        yield from (resampler.push(samples) for _, samples in run)
        yield resampler.flush()


def _check_scale(samples: NDArray[Any]) -> None:
    peak = np.abs([samples.min(initial=0), samples.max(initial=0)]).max()
    if not np.isfinite(peak):
        raise InputError("has samples that are NaN or infinite")
    if peak > _MAX_PEAK:
        raise InputError(
            f"has float samples that reach {peak:g}, where full scale is 1: "
            "pass integer samples as integers, or divide 16-bit ones by 32768"
        )


def check_rate(rate: float) -> None:
    if not _RATES[0] <= rate <= _RATES[1]:
        raise InputError(f"has a sample rate of {rate:g} Hz; it must be from {_RATES[0]:,} to {_RATES[1]:,}")


def check_track(number: int | None, tracks: int) -> None:
    if number is not None and number >= tracks:
        raise InputError(f"audio_track is {number}, and it has {tracks} audio track(s), counted from 0")


def check_seconds(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise InputError(f"has more than the {limit:.1f} s of sound that the context and the limits leave room for")


def _cut(chunks: Iterable[Chunk], start: float, end: float | None, limit: float) -> Iterator[Chunk]:
    """Cuts at the source's own rate and rounds down, as librosa does."""
    elapsed = kept = 0.0
    for rate, run in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
        check_rate(rate)
        first = int((start - elapsed) * rate)
        stop = first + int((end - start) * rate) if end else 1 << 62
        seen = 0
        for _, samples in run:
            inside = samples[max(first - seen, 0) : max(stop - seen, 0)]
            check_cancelled()
            seen += len(samples)
            kept += len(inside) / rate
            check_seconds(kept, limit)
            if len(inside):
                yield rate, inside
            if seen >= stop:
                return
        elapsed += seen / rate


class Resampler:
    """For audio that arrives in pieces. It holds some samples back until `flush`, which also starts it afresh."""

    def __init__(self, rate: float, target: int) -> None:
        self.rate, self._ratio = rate, target / rate
        self._stream = None
        self._taken = self._given = 0
        if rate != target:
            import soxr

            self._stream = soxr.ResampleStream(rate, target, 1, quality="HQ")

    def push(self, samples: Samples) -> Samples:
        out: Samples = self._stream.resample_chunk(np.ascontiguousarray(samples)) if self._stream else samples
        self._taken, self._given = self._taken + len(samples), self._given + len(out)
        return out

    def flush(self) -> Samples:
        tail = np.empty(0, np.float32)
        if self._stream:
            tail = self._stream.resample_chunk(tail, last=True)
            self._stream.clear()
        # soxr rounds the length and librosa rounds it up; one sample can decide a token.
        missing = math.ceil(self._taken * self._ratio) - self._given - len(tail)
        self._taken = self._given = 0
        return np.pad(tail, (0, max(missing, 0)))
