"""Audio and video files opened from bytes with PyAV, and their audio."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.inputs import lengths
from runtime.inputs.audio import Chunk, check_track, to_mono
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.options import ItemOptions

# Timestamps that disagree by less than this are rounding or a codec's delay, not a gap.
SYNC_SECONDS = 0.1

# Bytes with no header, by OpenAI's names: FFmpeg's name and the usual rate.
_HEADERLESS = {"g711_ulaw": ("mulaw", 8000), "g711_alaw": ("alaw", 8000), "pcm16": ("s16le", 24_000)}
_WARM_UP_SECONDS = 1.0  # decoded before a range, as a packet leans on those before it
_BATCH_FRAMES = 64
_JUMP_SECONDS = 10.0  # in a broadcast stream, FFmpeg takes a longer gap for a new clock
_MOST_FAILED = 2 / 3  # of a track's packets, past which FFmpeg too reports failure
_MAX_DECODED = 2.0  # a damaged packet can decode to any value, and a player clips it
_COUNTED = ("mp3", "flac", "tta", "wv", "ape")  # their headers count samples, not bytes

Track = TypeVar("Track", bound=av.stream.Stream)
# A packet, and what to add to its timestamps to get the seconds on the clock with which the file began.
Timed = tuple["av.Packet[Any]", float]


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
    lengths.check_whole(file)
    try:
        container = av.open(file, "r", demuxer, container_options=options)
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"is not audio or video in a known format, or is truncated ({_reason(error)})") from None
    with container:
        if "mp4" in container.format.name:  # a cut between two boxes shows in the index alone
            last = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
            lengths.check_stated(container.size or 0, max((entry.pos + entry.size for entry in last), default=0))
        try:
            yield container
        except av.FFmpegError as error:
            raise InputError(f"is damaged or truncated ({_reason(error)})") from None


def audio_chunks(
    data: bytes | BinaryIO, item: ItemOptions, start: float, origin: float | None = None
) -> Generator[Chunk, None, None]:
    """An audio track from `origin` on the file's clock, with silence in its gaps and well before `start`."""
    with opened(data, headerless(data, item) if isinstance(data, bytes) else None) as container:
        stream = audio_track(container, item.audio_track)
        if origin is None:  # where a player starts
            tracks = stream, default_track(container.streams.audio), video_track(container)
            origin = min(start_seconds(track) for track in tracks if track)
        clock = origin
        batch: list[NDArray[Any]] = []
        skipped = start - _WARM_UP_SECONDS  # comes back as a gap, if it is long enough to be taken for one
        frames = _frames(container, stream, origin + skipped if skipped > _WARM_UP_SECONDS else -math.inf)
        is_pcm = stream.codec_context.name.startswith("pcm")
        for (rate, count, sample_format), run in itertools.groupby(frames, key=lambda timed: _signature(timed[0])):
            for frame, shift, follows_loss in run:
                gap = 0.0 if frame.time is None else frame.time + shift - clock
                has_gap = gap > (0 if follows_loss else SYNC_SECONDS)
                if batch and (has_gap or len(batch) == _BATCH_FRAMES):
                    yield rate, _drain(batch, count, sample_format, is_pcm)
                if has_gap:
                    yield rate, np.broadcast_to(np.float32(0), round(gap * rate))  # no memory until it is kept
                    clock += gap
                batch.append(frame.to_ndarray())
                clock += frame.samples / rate
            yield rate, _drain(batch, count, sample_format, is_pcm)


def default_track(tracks: Sequence[Track]) -> Track | None:
    """The one that a player chooses: the first that is marked as the default, or else the first."""
    return max(tracks, key=lambda track: bool(track.disposition & av.stream.Disposition.default), default=None)


def video_track(container: InputContainer) -> av.VideoStream | None:
    cover = av.stream.Disposition.attached_pic
    return default_track([track for track in container.streams.video if not track.disposition & cover])


def audio_track(container: InputContainer, number: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if (default := default_track(tracks)) is None:
        raise InputError("has no audio track")
    check_track(number, len(tracks))
    track = default if number is None else tracks[number]
    check_decoder(track)
    return track


def packets(container: InputContainer, stream: av.stream.Stream) -> Iterator[Timed]:
    if not container.format.flags & av.format.Flags.ts_discont.value:
        return zip(_demux(container, [stream]), itertools.repeat(0.0))
    played = {
        track.index: track
        for track in (stream, video_track(container), default_track(container.streams.audio))
        if track
    }
    return (timed for timed in _joined(_demux(container, list(played.values()))) if timed[0].stream is stream)


def check_counted(container: InputContainer, stream: av.AudioStream) -> None:
    """Find a cut before any work is done, in the formats where only the last packet shows it."""
    if container.format.name in _COUNTED:
        for _ in _demux(container, [stream]):
            pass


def _demux(container: InputContainer, streams: Sequence[av.stream.Stream]) -> Iterator[av.Packet[Any]]:
    last, size = None, 0
    with suppress(IndexError):  # PyAV raises it after the last packet when a track appeared partway through
        for packet in container.demux(*streams):
            check_cancelled()
            if packet.size:
                last, size = packet, size + packet.size
                yield packet
    if last and container.format.name in _COUNTED and container.duration_estimation_method == "stream":
        stream: Any = streams[0]
        stated = _seconds(stream, stream.duration)
        found = _seconds(stream, last.pts) + (0 if last.is_corrupt else _seconds(stream, last.duration))
        # Damage can hide an MP3's frames, but then their bytes are still there.
        has_its_bytes = 0 < stated * (stream.codec_context.bit_rate or 0) / 8 <= size
        if found < stated - SYNC_SECONDS and not has_its_bytes:
            raise InputError(f"is truncated: it lasts {found:.2f} s, and its header says {stated:.2f}")


def _joined(source: Iterator[av.Packet[Any]]) -> Iterator[Timed]:
    """Where the clock restarts or leaps, as between joined recordings, the new piece follows on from the old."""
    tracks: dict[int, tuple[float, float, float]] = {}  # each one's shift, last decoding time and end
    newest = 0.0  # the shift of the latest piece, which the tracks reach one after another
    for packet in source:
        stream: Any = packet.stream
        shift, last, end = tracks.get(stream.index, (newest, -math.inf, -math.inf))
        if packet.pts is not None and packet.dts is not None:
            shown, decoded = _seconds(stream, packet.pts), _seconds(stream, packet.dts)
            front = max((track[2] for track in tracks.values()), default=shown)
            if decoded < last - SYNC_SECONDS or shown + shift > front + _JUMP_SECONDS:
                if shift == newest or abs(shown + newest - front) > _JUMP_SECONDS:
                    newest = front - shown
                shift = newest = max(newest, end - shown)
            tracks[stream.index] = shift, decoded, max(end, shown + shift + _seconds(stream, packet.duration))
        yield packet, shift


def _seconds(stream: av.stream.Stream, ticks: int | None) -> float:
    return (ticks or 0) * float(stream.time_base or 0)


def start_seconds(stream: av.stream.Stream) -> float:
    return _seconds(stream, stream.start_time)


def check_decoder(stream: av.stream.Stream) -> None:
    if stream.codec_context is None:
        raise InputError(f"has no decoder for its {stream.type} track")


def _signature(frame: av.AudioFrame) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _drain(batch: list[NDArray[Any]], channels: int, sample_format: str, is_pcm: bool) -> NDArray[np.float32]:
    joined = np.concatenate(batch, axis=1)
    batch.clear()
    if joined.dtype.kind == "f" and not is_pcm:
        joined.clip(-_MAX_DECODED, _MAX_DECODED, out=joined)
    return to_mono(joined if av.AudioFormat(sample_format).is_planar else joined.reshape(-1, channels).T)


def _frames(
    container: InputContainer, stream: av.AudioStream, skip_before: float
) -> Iterator[tuple[av.AudioFrame, float, bool]]:
    """Each frame, the shift of its clock, and whether the packet before it was lost."""
    tick = _seconds(stream, 1)
    tried = failed = 0
    shift, follows_loss = 0.0, False
    for packet, shift in packets(container, stream):
        if packet.pts is not None and (packet.pts + (packet.duration or 0)) * tick + shift < skip_before:
            continue
        tried += 1
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            failed, follows_loss = failed + 1, True
            continue
        for frame in frames:
            yield frame, shift, follows_loss
            follows_loss = False
    if failed > _MOST_FAILED * tried:
        raise InputError(f"is damaged: {failed:,} of its {tried:,} packets of sound cannot be decoded")
    yield from ((frame, shift, False) for frame in stream.decode(None))


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
