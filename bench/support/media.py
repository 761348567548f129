"""Makes the sounds, pictures and videos that tests and benchmarks use. Every maker is deterministic."""

from __future__ import annotations

import io
import struct
import wave
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Samples = NDArray[np.float32]
Pixels = NDArray[np.uint8]

_BITS = 12


def sound(seconds: float, rate: int = 16_000, seed: int = 0) -> Samples:
    """A wandering tone that swells and fades, over a little noise."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * random.uniform(200, 500) * time + 40 * np.sin(3.1 * time)) * np.sin(1.7 * time + 1)
    return np.asarray(0.4 * tone + 0.01 * random.standard_normal(len(time)), np.float32)


def picture(height: int, width: int, seed: int = 0) -> Pixels:
    """Soft blotches of colour with fine grain, which compress about as a photo does."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(32, 208, (height // 24 + 2, width // 24 + 2, 3), np.uint8))
    grain = random.integers(0, 12, (height, width, 1), np.uint8)
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return np.asarray(smooth + grain, np.uint8)


def numbered_frames(count: int, height: int = 64, width: int = 96) -> list[Pixels]:
    """Frames that show their own number as black and white bars, which survive coding and resizing."""
    bit = np.arange(width) * _BITS // width
    return [np.tile(((n >> bit & 1) * 255).astype(np.uint8)[:, None], (height, 1, 3)) for n in range(count)]


def frame_numbers(frames: Any) -> list[int]:
    pixels = np.asarray(frames)
    middles = ((np.arange(_BITS) + 0.5) * pixels.shape[2] / _BITS).astype(int)
    return [int(number) for number in (pixels[:, pixels.shape[1] // 2, middles, 1] > 127) @ (1 << np.arange(_BITS))]


def picture_file(image: Pixels | Image.Image, container: str = "PNG", **settings: Any) -> bytes:
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, container, **settings)
    return file.getvalue()


def heic_file(pixels: Pixels, quarter_turns: int = 0) -> bytes:
    """One HEVC frame in the fewest boxes that make a HEIF file. A viewer turns it anticlockwise."""

    def box(kind: bytes, *content: bytes) -> bytes:
        return struct.pack(">I4s", 8 + sum(map(len, content)), kind) + b"".join(content)

    def find(kind: bytes) -> bytes:
        start = movie.rindex(kind) - 4
        return movie[start : start + int.from_bytes(movie[start : start + 4])]

    # With B-frames allowed, x265 now and then gives a lone frame a timestamp that the muxer refuses.
    movie = video_file([pixels], codec="libx265", codec_options={"x265-params": "log-level=none:qp=10:bframes=0"})
    frame, version = find(b"mdat")[8:], bytes(4)
    size = box(b"ispe", version, struct.pack(">II", pixels.shape[1], pixels.shape[0]))
    properties = box(b"ipco", find(b"hvcC"), size, box(b"irot", bytes([quarter_turns])))
    head = box(b"ftyp", b"heic", version, b"mif1heic")
    meta = box(
        b"meta",
        version,
        box(b"hdlr", version, bytes(4), b"pict", bytes(13)),
        box(b"pitm", version, struct.pack(">H", 1)),
        box(b"iloc", version, struct.pack(">5H2I", 0x4400, 1, 1, 0, 1, len(head) + 8, len(frame))),
        box(b"iinf", version, struct.pack(">H", 1), box(b"infe", struct.pack(">B3x2H4sx", 2, 1, 0, b"hvc1"))),
        box(b"iprp", properties, box(b"ipma", version, struct.pack(">IH4B", 1, 1, 3, 0x81, 2, 0x83))),
    )
    return head + box(b"mdat", frame) + meta


def wav(samples: Samples, rate: int = 16_000) -> bytes:
    """16-bit WAV from [n] or [n, channels]. Needs no PyAV."""
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, len(samples), "NONE", ""))
        out.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def audio_file(samples: Samples, rate: int, container: str, codec: str, layout: str = "mono", **options: str) -> bytes:
    """The same samples on every channel."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", container, options=options) as out:
        write_sound(out, out.add_stream(codec, rate, layout=layout), samples, 0)
    return file.getvalue()


def video_file(
    frames: Sequence[Pixels],
    fps: Fraction | int = 30,
    *,
    container: str = "mp4",
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
    codec_options: dict[str, str] | None = None,
    container_options: dict[str, str] | None = None,
    times: Iterable[float] | None = None,  # of each frame in seconds, for a variable rate
    matrix: tuple[int, int, int, int] | None = None,  # (x, y) is shown at (ax + cy, bx + dy)
    soundtrack: Samples | None = None,
    sound_rate: int = 16_000,
    sound_codec: str = "aac",
    sound_start: float = 0.0,
) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", container, options=container_options or {}) as out:
        stream: Any = out.add_stream(codec, fps, options=codec_options or {})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        tick = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
        stream.cctx.time_base = tick
        if matrix:
            a, b, c, d = (entry << 16 for entry in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        track = None if soundtrack is None else out.add_stream(sound_codec, sound_rate, layout="mono")
        stamps = range(len(frames)) if times is None else [round(time / tick) for time in times]
        for pixels, stamp in zip(frames, stamps, strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgba" if pixels.shape[2] == 4 else "rgb24"
            )
            frame.pts, frame.time_base = stamp, tick
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
        if soundtrack is not None:
            write_sound(out, track, soundtrack, sound_start)
    return file.getvalue()


def looped(clip: bytes, repeats: int, soundtrack: Samples, sound_rate: int) -> bytes:
    """A long MP4 for the price of a short one: the packets of a silent clip, over and over."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as out:
        for repeat in range(repeats):
            with av.open(io.BytesIO(clip), "r") as source:
                original = source.streams.video[0]
                if not repeat:
                    stream = out.add_stream_from_template(original)
                    track = out.add_stream("aac", sound_rate, {"aac_coder": "fast"}, layout="mono")
                shift = repeat * (original.duration or 0)
                for packet in source.demux(original):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        out.mux(packet)
        write_sound(out, track, soundtrack, 0)
    return file.getvalue()


def write_sound(out: Any, stream: Any, samples: Samples, start: float) -> None:
    import av

    rate, layout = stream.cctx.sample_rate, stream.cctx.layout
    for offset in range(0, len(samples), rate):
        planes = np.tile(samples[offset : offset + rate], (layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout.name)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate) + offset
        out.mux(stream.encode(frame))
    out.mux(stream.encode(None))
