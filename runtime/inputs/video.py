"""A video file's timeline, read from its packets and not its header, and the frames chosen from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.inputs.containers import SYNC_SECONDS, check_decoder, opened, packets, start_seconds
from runtime.inputs.images import Pixels, check_pixels
from runtime.inputs.sizing import Size

_FALLBACK_RATE = 25.0  # FFmpeg's, for a stream that tells nothing of time


@dataclass(frozen=True, eq=False)
class Timeline:
    """A frame is known by the number of its packet in the file."""

    packet_times: NDArray[np.float64]  # seconds from the origin
    keyframes: NDArray[np.int64]
    shown: NDArray[np.int64]  # frames in the order of display
    origin: float  # on the file's clock: where image or audio starts
    rate: float  # mean frames a second
    slots: int  # frames that it would have at that rate throughout
    size: Size  # upright
    matrix: tuple[int, int, int, int]  # the display matrix's rotation and mirroring
    has_audio: bool

    @property
    def nbytes(self) -> int:
        return self.packet_times.nbytes + self.keyframes.nbytes + self.shown.nbytes

    def frames_at(self, slots: Sequence[int]) -> list[int]:
        """What is on the screen in the middle of each slot."""
        places = self.packet_times[self.shown].searchsorted((np.array(slots) + 0.5) / self.rate) - 1
        return [int(frame) for frame in self.shown[places.clip(0)]]


def scan(data: bytes, max_pixels: int) -> Timeline:
    """Decodes one frame, for its size and orientation."""
    with opened(data) as container:
        stream = _video_track(container, max_pixels)
        is_bare = stream.start_time is None  # no container: only the codec knows the rate
        header_rate = float((stream.codec_context.framerate if is_bare else stream.average_rate) or _FALLBACK_RATE)
        tick = float(stream.time_base or 0)
        audio_start = start_seconds(container.streams.audio[0]) if container.streams.audio else None
        rows: list[tuple[float, float, bool, bool]] = []
        first = None
        for packet in packets(container, stream):
            stamp = packet.dts if packet.pts is None else packet.pts
            time = len(rows) / header_rate if stamp is None else stamp * tick
            rows.append((time, (packet.duration or 0) * tick, packet.is_keyframe, packet.is_discard))
            first = first or next(iter(stream.decode(packet)), None)
        first = first or next(iter(stream.decode(None)), None)
    if first is None:
        raise InputError("has no frame that can be decoded")

    times, durations, is_key, is_discarded = np.array(rows).T
    keyframes = np.flatnonzero(is_key) if is_key.any() else np.zeros(1, np.int64)
    # A cut stream may begin with frames that cannot be decoded, and an edit list may hide some.
    shown = np.flatnonzero((times >= times[keyframes[0]]) & (is_discarded == 0))
    shown = shown[np.argsort(times[shown], kind="stable")]
    begin, span = times[shown[0]], np.ptp(times[shown])
    seconds = span + (durations[shown[-1]] or span / max(len(shown) - 1, 1) or 1 / header_rate)
    # Containers round timestamps, so the header's rate is the more exact where the two agree.
    rate = header_rate if abs(seconds * header_rate - len(shown)) < 0.5 else float(len(shown) / seconds)
    origin = float(audio_start if audio_start is not None and audio_start < begin - SYNC_SECONDS else begin)

    matrix = _display_matrix(first)
    return Timeline(
        packet_times=times - origin,
        keyframes=keyframes,
        shown=shown,
        origin=origin,
        rate=rate,
        slots=len(shown) + round((begin - origin) * rate),
        size=(first.width, first.height) if _swaps_sides(matrix) else (first.height, first.width),
        matrix=matrix,
        has_audio=audio_start is not None,
    )


def read_frames(data: bytes, timeline: Timeline, frames: set[int], max_pixels: int) -> Iterator[tuple[int, Pixels]]:
    """Each of `frames`, upright and at full size, one at a time."""
    converter = av.video.reformatter.VideoReformatter()

    def upright(frame: av.VideoFrame) -> Pixels:
        pixels = np.asarray(converter.reformat(frame, format="rgb24", threads=1).to_ndarray(), np.uint8)
        a, b, c, d = timeline.matrix  # (x, y) is shown at (ax + cy, bx + dy)
        if _swaps_sides(timeline.matrix):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

    times = timeline.packet_times
    missing = set(frames)
    for number, frame in _decode(data, _needed(timeline, frames), frames, max_pixels):
        if number in missing:
            missing.remove(number)
            yield number, upright(frame)
    if not missing:
        return

    # Some packets give no frame, and some keyframes are no place to start: play it through, and take the next frame.
    pending = sorted(missing, key=lambda number: -times[number])
    latest = None
    for latest in _decode(data, np.ones(len(times), bool), None, max_pixels):
        while pending and times[latest[0]] >= times[pending[-1]]:
            yield pending.pop(), upright(latest[1])
    for number in reversed(pending):  # at the very end there is no next frame
        if latest is None or times[number] - times[latest[0]] > 2.5 / timeline.rate:
            raise InputError(f"is damaged or truncated: no frame at {times[number]:.2f} s can be decoded")
        yield number, upright(latest[1])


def _needed(timeline: Timeline, frames: set[int]) -> NDArray[np.bool_]:
    """The packets from each frame's keyframe up to its own."""
    times, keyframes = timeline.packet_times, timeline.keyframes
    needed = np.zeros(len(times), bool)
    for frame in frames:
        place = int(keyframes.searchsorted(frame, side="right")) - 1
        if place > 0 and times[frame] < times[keyframes[place]]:  # an open group's first frames lean on the one before
            place -= 1
        needed[keyframes[place] if place > 0 else 0 : frame + 1] = True
    return needed


def _decode(
    data: bytes, needed: NDArray[np.bool_], wanted: set[int] | None, max_pixels: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    with opened(data) as container:
        stream = _video_track(container, max_pixels)
        codec = stream.codec_context
        codec.thread_type = "AUTO"
        # H.264 marks the frames that no other leans on. HEVC's mark holds within one temporal layer only.
        keep = wanted if codec.name == "h264" else None
        last, is_whole = int(np.flatnonzero(needed)[-1]), bool(needed[0])
        for number, packet in zip(range(last + 1), packets(container, stream), strict=False):
            if not needed[number]:
                continue
            packet.pts = number  # the frame carries it out of the decoder
            codec.skip_frame = "DEFAULT" if keep is None or number in keep else "NONREF"
            frames = codec.decode(packet)
            if ends_run := number == last or not needed[number + 1]:
                frames += codec.decode(None)
                codec.flush_buffers()
            for frame in frames:
                # With intra refresh a keyframe only begins a repair, and the frames decoded from it are part grey.
                is_whole = is_whole or frame.pict_type == PictureType.I
                if is_whole and frame.pts is not None:
                    yield frame.pts, frame
            is_whole = is_whole and not ends_run


def _video_track(container: InputContainer, max_pixels: int) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:  # a song's cover
            check_decoder(stream)
            codec = stream.codec_context
            check_pixels((codec.height or 1, codec.width or 1), max_pixels)
            codec.options = {"max_pixels": str(max_pixels)}  # for frames that outgrow the header
            return stream
    raise InputError("has no video track")


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """All of it: `frame.rotation` hides a mirror."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return a, b, c, d


def _swaps_sides(matrix: tuple[int, int, int, int]) -> bool:
    return abs(matrix[1]) > abs(matrix[0])
