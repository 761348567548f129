"""A video file's timeline, read from its packets and not its header, and the frames chosen from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from numpy.typing import NDArray
from PIL import Image

from runtime.errors import InputError
from runtime.inputs import containers
from runtime.inputs.colour import Coding, flattened
from runtime.inputs.containers import SYNC_SECONDS, opened, packets, start_seconds
from runtime.inputs.images import Pixels, check_pixels
from runtime.inputs.memory import ROOM
from runtime.inputs.sizing import Size

_FALLBACK_RATE = 25.0  # FFmpeg's, for a stream that tells nothing of time
_SCREEN_RATE = 30.0  # the least at which a video with no steady rate of its own is looked at
_MAX_FRAME_PIXELS = 8192 * 4352  # the most that H.264, HEVC and AV1 have a level for
_THREADED_PIXELS = 4096 * 2304  # above this, a frame for each thread is too much memory
_ROOM_PER_PIXEL = 8  # a decoder keeps many frames, though each is smaller than an image
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out a WebM's transparency


@dataclass(frozen=True, eq=False)
class Timeline:
    """A frame is known by the number of its packet in the file."""

    packet_times: NDArray[np.float64]  # seconds from the origin
    keyframes: NDArray[np.int64]
    shown: NDArray[np.int64]  # frames in the order of display
    origin: float  # on the file's clock: where image or audio starts
    rate: float  # frames a second; where that varies, a rate high enough to catch every change
    slots: int  # frames that it would have at that rate throughout
    size: Size  # as shown: upright, and in square pixels
    frame_pixels: int  # as stored
    lacks_order: bool  # the packets' times are those of decoding, and only the decoder knows the order of display
    matrix: tuple[int, int, int, int]  # the display matrix's rotation and mirroring
    audio_tracks: int
    sound_seconds: float  # as the header has it

    @property
    def nbytes(self) -> int:
        return self.packet_times.nbytes + self.keyframes.nbytes + self.shown.nbytes

    def frames_at(self, slots: Sequence[int]) -> list[int]:
        """What is on the screen in the middle of each slot."""
        places = self.packet_times[self.shown].searchsorted((np.array(slots) + 0.5) / self.rate) - 1
        return [int(frame) for frame in self.shown[places.clip(0)]]

    def work(self, frames: set[int]) -> int:
        """The pixels that must be decoded to get `frames`."""
        return int(_needed(self, frames).sum()) * self.frame_pixels


def scan(data: bytes, max_pixels: int) -> Timeline:
    """Decodes one frame, for its size and orientation."""
    with opened(data) as container:
        stream, codec = _video_track(container, max_pixels)
        is_bare = stream.start_time is None  # no container: only the codec knows the rate
        header_rate = float((stream.codec_context.framerate if is_bare else stream.average_rate) or _FALLBACK_RATE)
        tick = float(stream.time_base or 0)
        audio_tracks, sound = len(container.streams.audio), containers.default_track(container.streams.audio)
        audio_start = start_seconds(sound) if sound else None
        sound_seconds = (container.duration or 0) / av.time_base if sound else 0.0
        aspect = float(stream.sample_aspect_ratio or 1)
        is_untimed = container.format.name == "avi" or container.format.flags & av.format.Flags.no_timestamps.value
        # For older codecs FFmpeg works the order out.
        lacks_order = bool(is_untimed) and codec.has_b_frames and codec.name in ("h264", "hevc", "vvc")
        rows: list[tuple[float, float, bool, bool]] = []
        first = None
        with ExitStack() as room:
            room.enter_context(ROOM.holding(codec.width * codec.height))
            for packet, shift in packets(container, stream):
                stamp = packet.dts if packet.pts is None or lacks_order else packet.pts
                time = len(rows) / header_rate if stamp is None or (is_bare and lacks_order) else stamp * tick + shift
                rows.append((time, (packet.duration or 0) * tick, packet.is_keyframe, packet.is_discard))
                if first := first or next(iter(_frames_of(codec, packet)), None):
                    room.close()
            first = first or next(iter(_frames_of(codec, None)), None)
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

    slots = len(shown) + round((begin - origin) * rate)
    steady_times = np.arange(slots - len(shown), slots) / rate
    if np.abs(times[shown] - origin - steady_times).max() > min(0.5 / rate, SYNC_SECONDS / 2):
        rate = max(rate, _SCREEN_RATE)
        slots = max(round((begin - origin + seconds) * rate), 1)

    matrix = _display_matrix(first)
    height, width = first.height, max(round(first.width * aspect), 1)
    return Timeline(
        packet_times=times - origin,
        keyframes=keyframes,
        shown=shown,
        origin=origin,
        rate=rate,
        slots=slots,
        size=(width, height) if _swaps_sides(matrix) else (height, width),
        frame_pixels=first.height * first.width,
        lacks_order=lacks_order,
        matrix=matrix,
        audio_tracks=audio_tracks,
        sound_seconds=sound_seconds,
    )


def read_frames(
    data: bytes, timeline: Timeline, frames: set[int], max_pixels: int, spend: Callable[[int], object] = lambda _: None
) -> Generator[tuple[int, Pixels], None, None]:
    """Each of `frames`, upright and at full size, one at a time. `spend` is told of pixels beyond `timeline.work`."""
    show, times = _Screen(timeline.matrix).show, timeline.packet_times
    missing = set(frames)
    with closing(_decode(data, timeline, _needed(timeline, frames), frames, max_pixels, spend)) as decoded:
        for number, frame in decoded:
            if number in missing:
                missing.remove(number)
                yield number, show(frame)
    if not missing:
        return

    # Some packets are damaged or give no frame, and some keyframes are no place to start: play it through.
    pending = sorted(missing, key=lambda number: -times[number])
    needed = np.arange(len(times)) <= timeline.shown.max()
    spend(int(needed.sum()) * timeline.frame_pixels)
    on_screen = None
    with closing(_decode(data, timeline, needed, None, max_pixels, spend)) as decoded:
        for number, frame in decoded:
            while pending and times[number] >= times[pending[-1]]:
                is_due = times[number] - times[pending[-1]] < SYNC_SECONDS / 2
                yield pending.pop(), show(frame if is_due or on_screen is None else on_screen)
            if not pending:
                return
            on_screen = frame
    if on_screen is None:
        raise InputError("has no frame that can be decoded")
    yield from ((number, show(on_screen)) for number in pending)


class _Screen:
    """Shows one video's frames as a player does: in sRGB, over white and upright."""

    def __init__(self, matrix: tuple[int, int, int, int]) -> None:
        self._matrix = matrix
        self._converter = av.video.reformatter.VideoReformatter()

    def show(self, frame: av.VideoFrame) -> Pixels:
        pixels = self._rgb(frame)
        a, b, c, d = self._matrix  # (x, y) is shown at (ax + cy, bx + dy)
        if _swaps_sides(self._matrix):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

    def _rgb(self, frame: av.VideoFrame) -> Pixels:
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        pixel_format = "rgba" if has_alpha else "rgb24"
        profile = frame.side_data.get("ICC_PROFILE")
        coding = Coding(frame.color_primaries, frame.color_trc)
        pixels = np.asarray(self._converter.reformat(frame, format=pixel_format, threads=1).to_ndarray(), np.uint8)
        # Screen recorders leave zeros in a fourth byte that they do not use.
        if has_alpha and not pixels[..., 3].any() and (pixels != pixels[0, 0]).any():
            pixels = pixels[..., :3]
        if has_alpha or profile is not None or coding.is_wide:
            return np.array(flattened(Image.fromarray(pixels), None if profile is None else bytes(profile), coding))
        return pixels


def _needed(timeline: Timeline, frames: set[int]) -> NDArray[np.bool_]:
    """The packets from each frame's keyframe up to its own."""
    times, keyframes = timeline.packet_times, timeline.keyframes
    if timeline.lacks_order:  # frames are known only by counting them
        return np.ones(len(times), bool)
    needed = np.zeros(len(times), bool)
    for frame in frames:
        place = int(keyframes.searchsorted(frame, side="right")) - 1
        if place > 0 and times[frame] < times[keyframes[place]]:  # an open group's first frames lean on the one before
            place -= 1
        needed[keyframes[place] if place > 0 else 0 : frame + 1] = True
    return needed


def _decode(
    data: bytes,
    timeline: Timeline,
    needed: NDArray[np.bool_],
    wanted: set[int] | None,
    max_pixels: int,
    spend: Callable[[int], object],
) -> Generator[tuple[int, av.VideoFrame], None, None]:
    largest = timeline.frame_pixels
    with ExitStack() as room, opened(data) as container:
        room.enter_context(ROOM.holding(_ROOM_PER_PIXEL * largest))
        stream, codec = _video_track(container, max_pixels)
        codec.thread_type = "AUTO" if largest <= _THREADED_PIXELS else "SLICE"
        # H.264 marks the frames that no other leans on. HEVC's mark holds within one temporal layer only.
        keep = wanted if codec.name == "h264" and not timeline.lacks_order else None
        in_order = iter(timeline.shown.tolist())
        last, is_whole = int(np.flatnonzero(needed)[-1]), bool(needed[0])
        for number, (packet, _) in zip(range(last + 1), packets(container, stream), strict=False):
            if not needed[number]:
                continue
            packet.pts = number  # the frame carries it out of the decoder
            codec.skip_frame = "DEFAULT" if keep is None or number in keep else "NONREF"
            frames = _frames_of(codec, packet)
            if ends_run := number == last or not needed[number + 1]:
                frames += _frames_of(codec, None)
                codec.flush_buffers()
            for frame in frames:
                if (pixels := frame.width * frame.height) > largest:  # a call's recording grows with its bandwidth
                    largest = pixels
                    room.close()
                    room.enter_context(ROOM.holding(_ROOM_PER_PIXEL * largest))
                spend(max(pixels - timeline.frame_pixels, 0))
                # With intra refresh a keyframe only begins a repair, and the frames decoded from it are part grey.
                is_whole = is_whole or frame.pict_type == PictureType.I
                if is_whole and (known_as := next(in_order, None) if timeline.lacks_order else frame.pts) is not None:
                    yield known_as, frame
            is_whole = is_whole and not ends_run


def _frames_of(codec: av.VideoCodecContext, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
    with suppress(av.FFmpegError):  # a player passes over a damaged packet
        return codec.decode(packet)
    return []


def _video_track(container: InputContainer, max_pixels: int) -> tuple[av.VideoStream, av.VideoCodecContext]:
    if (stream := containers.video_track(container)) is None:
        raise InputError("has no video track")
    containers.check_decoder(stream)
    codec, max_pixels = stream.codec_context, math.floor(min(max_pixels, _MAX_FRAME_PIXELS))
    check_pixels((codec.height or 1, codec.width or 1), max_pixels)
    if codec.name in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        codec = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r"))
    codec.options = {"max_pixels": str(max_pixels)}  # for frames that outgrow the header
    return stream, codec


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """All of it: `frame.rotation` hides a mirror."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return a, b, c, d


def _swaps_sides(matrix: tuple[int, int, int, int]) -> bool:
    return abs(matrix[1]) > abs(matrix[0])
