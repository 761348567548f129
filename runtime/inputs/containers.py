"""Audio and video files opened from bytes with PyAV, and their audio."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.inputs.audio import Chunk, to_mono
from runtime.inputs.options import ItemOptions

# Timestamps that disagree by less than this are rounding or a codec's delay, not a gap.
SYNC_SECONDS = 0.1

# Bytes with no header, by OpenAI's names: FFmpeg's name and the usual rate.
_HEADERLESS = {"g711_ulaw": ("mulaw", 8000), "g711_alaw": ("alaw", 8000), "pcm16": ("s16le", 24_000)}
_WARM_UP_SECONDS = 1.0  # decoded before a range, as a packet leans on those before it
_BATCH_FRAMES = 64
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def headerless(data: bytes, item: ItemOptions) -> tuple[str, int] | None:
    """FFmpeg's name and the rate of bare samples, the one format that the content cannot tell."""
    if str(item.format) not in _HEADERLESS or data.startswith(b"RIFF"):
        return None
    name, rate = _HEADERLESS[str(item.format)]
    return name, round(item.sample_rate or rate)


@contextmanager
def opened(data: bytes | BinaryIO, bare: tuple[str, int] | None = None) -> Iterator[InputContainer]:
    # No protocol has this name, so a playlist or a reference to another file opens nothing.
    options, demuxer = {"protocol_whitelist": "none"}, None
    if bare:
        demuxer, options["sample_rate"] = bare[0], str(bare[1])
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(256)
    file.seek(0)
    try:
        container = av.open(file, "r", demuxer, container_options=options)
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"is not audio or video in a known format, or is truncated ({_reason(error)})") from None
    with container:
        if (declared := _declared_size(head, size, container)) > size:
            raise InputError(f"is truncated: it has {size:,} bytes, and its header needs {declared:,}")
        try:
            yield container
        except av.FFmpegError as error:
            raise InputError(f"is damaged or truncated ({_reason(error)})") from None


def audio_chunks(
    data: bytes | BinaryIO, item: ItemOptions, start: float, origin: float | None = None
) -> Generator[Chunk, None, None]:
    """The first audio track from `origin` on the file's clock, with silence in its gaps and well before `start`."""
    with opened(data, headerless(data, item) if isinstance(data, bytes) else None) as container:
        if not container.streams.audio:
            raise InputError("has no audio track")
        stream = container.streams.audio[0]
        origin = start_seconds(stream) if origin is None else origin
        clock = origin
        batch: list[NDArray[Any]] = []
        skipped = start - _WARM_UP_SECONDS  # comes back as a gap, if it is long enough to be taken for one
        frames = _frames(container, stream, origin + skipped if skipped > _WARM_UP_SECONDS else -math.inf)
        for (rate, count, sample_format), run in itertools.groupby(frames, key=_signature):
            for frame in run:
                gap = 0.0 if frame.time is None else frame.time - clock
                if batch and (gap > SYNC_SECONDS or len(batch) == _BATCH_FRAMES):
                    yield rate, _drain(batch, count, sample_format)
                if gap > SYNC_SECONDS:
                    yield rate, np.broadcast_to(np.float32(0), round(gap * rate))  # no memory until it is kept
                    clock += gap
                batch.append(frame.to_ndarray())
                clock += frame.samples / rate
            yield rate, _drain(batch, count, sample_format)


def packets(container: InputContainer, stream: av.stream.Stream) -> Iterator[av.Packet[Any]]:
    with suppress(IndexError):  # PyAV raises it after the last packet when a track appeared partway through
        yield from (packet for packet in container.demux(stream) if packet.size)


def start_seconds(stream: av.stream.Stream) -> float:
    return float((stream.start_time or 0) * (stream.time_base or 0))


def check_decoder(stream: av.stream.Stream) -> None:
    if stream.codec_context is None:
        raise InputError(f"has no decoder for its {stream.type} track")


def _signature(frame: av.AudioFrame) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _drain(batch: list[NDArray[Any]], channels: int, sample_format: str) -> NDArray[np.float32]:
    joined = np.concatenate(batch, axis=1)
    batch.clear()
    return to_mono(joined if av.AudioFormat(sample_format).is_planar else joined.reshape(-1, channels).T)


def _frames(container: InputContainer, stream: av.AudioStream, skip_before: float) -> Iterator[av.AudioFrame]:
    check_decoder(stream)
    first_pts = skip_before / (stream.time_base or 1)
    for packet in packets(container, stream):
        if packet.pts is not None and packet.pts + (packet.duration or 0) < first_pts:
            continue
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            if not stream.codec_context.name.startswith("mp3"):  # MP3 files often have tags between their frames
                raise
    yield from stream.decode(None)


def _declared_size(data: bytes, actual: int, container: InputContainer) -> int:
    """The bytes that a file which starts with `data` promises. FFmpeg would stop at the cut without a word."""
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        # Writers to a pipe leave a huge size, and some others count a header twice.
        return size if actual + 64 < size < 0x7F00_0000 else 0
    if data.startswith(_MATROSKA) and 0 < (at := data.find(_SEGMENT, 0, 128) + 4) < len(data):
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1  # what a live recorder writes
        size = int.from_bytes(data[at : at + width], "big") & unknown
        return 0 if size == unknown else at + width + size
    if "mp4" in container.format.name:
        last = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
        return max((entry.pos + entry.size for entry in last), default=0)
    return 0


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
