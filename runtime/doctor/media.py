"""Checks that the installed libraries write and read audio, images and video, by the runtime's own paths."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from runtime.first_start.check import failure

_TONE_HZ = 440
_RATE = 16_000
_SIDE = 64
_GREYS = (30, 90, 150, 210)  # one for each frame of a second of video
_GREY_TOLERANCE = 8


def check_media() -> bool:
    """Prints a line for each check, and carries on past a failure."""
    checks: dict[str, Callable[[], None]] = {
        f"speech as {name}": partial(_check_speech, name) for name in ("wav", "mp3", "opus", "aac", "flac")
    }
    checks["JPEG picture"] = _check_image
    checks["H.264 video with sound"] = _check_video
    failures = 0
    for name, check in checks.items():
        try:
            check()
            print(f"  {name:44} ok", flush=True)
        except Exception as error:  # noqa: BLE001 (a library that is missing or has changed may raise anything)
            failures += 1
            print(f"  {name:44} {failure(error)}", flush=True)
    return not failures


def _check_speech(name: str) -> None:
    from runtime.encoding import SAMPLE_RATE, encode_audio

    _expect_tone(encode_audio(_tone(SAMPLE_RATE), name))


def _check_image() -> None:
    from PIL import Image

    from runtime.inputs.images import ImageFile

    file = io.BytesIO()
    Image.fromarray(_flat(_GREYS[0])).save(file, "JPEG")
    _expect_grey(ImageFile(file.getvalue(), _SIDE**2).pixels(), _GREYS[0])


def _check_video() -> None:
    from runtime.inputs import video
    from runtime.inputs.options import Limits

    data, max_pixels = _video_file(), Limits().pixels
    timeline = video.scan(data, max_pixels)
    numbers = timeline.shown.tolist()
    if len(numbers) != len(_GREYS):
        raise ValueError(f"{len(_GREYS)} frames came back as {len(numbers)}")
    frames = dict(video.read_frames(data, timeline, set(numbers), max_pixels))
    for number, grey in zip(numbers, _GREYS, strict=True):
        _expect_grey(frames[number], grey)
    _expect_tone(data)


def _tone(rate: int) -> NDArray[np.float32]:
    return np.asarray(0.5 * np.sin(2 * np.pi * _TONE_HZ * np.arange(rate) / rate), np.float32)


def _flat(grey: int) -> NDArray[np.uint8]:
    return np.full((_SIDE, _SIDE, 3), grey, np.uint8)


def _video_file() -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        video = container.add_stream("libx264", len(_GREYS), width=_SIDE, height=_SIDE)
        soundtrack = container.add_stream("aac", _RATE, layout="mono")
        assert isinstance(video, av.VideoStream)
        for grey in _GREYS:
            container.mux(video.encode(av.VideoFrame.from_ndarray(_flat(grey), "rgb24")))
        audio = av.AudioFrame.from_ndarray(_tone(_RATE)[None], "fltp", "mono")
        audio.sample_rate, audio.pts = _RATE, 0
        container.mux([*video.encode(None), *soundtrack.encode(audio), *soundtrack.encode(None)])
    return file.getvalue()


def _expect_tone(data: bytes) -> None:
    from runtime.inputs.options import InputOptions
    from runtime.inputs.recording import Recording

    with Recording(data, _RATE, InputOptions()) as recording:
        samples = np.concatenate(list(recording))
    seconds = len(samples) / _RATE
    pitch = np.abs(np.fft.rfft(samples)).argmax() / seconds
    if abs(seconds - 1) > 0.15 or abs(pitch - _TONE_HZ) > 2:  # a codec may add its delay and fill its last frame
        raise ValueError(f"1 s at {_TONE_HZ} Hz came back as {seconds:.2f} s at {pitch:.0f} Hz")


def _expect_grey(pixels: NDArray[np.uint8], grey: int) -> None:
    if abs(pixels.mean() - grey) > _GREY_TOLERANCE:
        raise ValueError(f"a grey of {grey} came back as {pixels.mean():.0f}")
