"""Each medium of a request, measured: audio is decoded at once, and pixels wait until their size is settled."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from runtime.errors import InputError
from runtime.inputs import audio, images, sizing, sources
from runtime.inputs.cache import MediaCache, content_key
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.images import ImageFile, Pixels
from runtime.inputs.messages import Part, naming
from runtime.inputs.options import FILE_SAMPLING, InputOptions, ItemOptions
from runtime.models.config import Config
from runtime.prompt import AudioInput


@dataclass(frozen=True, eq=False)
class Footage:
    """An image or a video's chosen frames, not yet decoded."""

    size: sizing.Size  # of the source, upright
    frames: list[int]  # the source's number for each; one may repeat
    fps: float | None  # None for an image
    key: Callable[[], bytes]  # of the source
    read: Callable[[sizing.Size], Generator[tuple[int, Pixels], None, None]]  # each number once, at that size


@dataclass(frozen=True, eq=False)
class Medium:
    """One part of a message, read: its audio decoded, and its image or frames measured."""

    part: Part
    footage: Footage | None = None
    audio: AudioInput | None = None


class Reader:
    """Reads the media of one request, and keeps count of what is left of its limits."""

    def __init__(self, config: Config, options: InputOptions, cache: MediaCache, room: int) -> None:
        self._config = config
        self._options = options
        self._limits = options.limits
        self._cache = cache.salted(options.cache_salt)
        self._bytes_left = options.limits.bytes
        self._audio_tokens_left = room
        self._pixels_spent = Counter[str]()  # by the name of the limit

    def read(self, part: Part) -> Medium:
        check_cancelled()
        if part.kind == "audio":
            return Medium(part, audio=self._clip(part.source, part.options))
        if part.kind == "image":
            return Medium(part, _stills([self.image(part.source)], [0], None))
        if isinstance(part.source, list | tuple | np.ndarray | torch.Tensor):
            return Medium(part, self._frame_list(part.source, part.options))
        if frames := sources.listed_frames(part.source, self._limits.frames):
            return Medium(part, self._frame_list(frames, part.options))
        return self._video_file(part)

    def _spend(self, limit_name: str, pixels: int) -> None:
        self._pixels_spent[limit_name] += pixels
        if self._pixels_spent[limit_name] > (limit := getattr(self._limits, limit_name)):
            raise InputError(f"takes the request past the {limit:,} pixels that it may have decoded ({limit_name})")

    def _bytes(self, source: object) -> bytes:
        data = sources.read(source, self._options.fetch, self._bytes_left)
        self._bytes_left -= len(data)
        return data

    def _clip(self, source: object, item: ItemOptions) -> AudioInput:
        if (array := as_array(source)) is not None:
            audio.check_track(item.audio_track, 1)
            rate = item.sample_rate or self._config.audio.sample_rate
            key, chunks = content_key(rate, content=array), audio.array_chunks(array, rate)
        elif wav := audio.plain_wav(data := self._bytes(source)):
            audio.check_track(item.audio_track, 1)
            key, chunks = content_key(content=data), wav
        else:
            from runtime.inputs import containers

            key = content_key(containers.headerless(data, item), item.audio_track, content=data)
            chunks = containers.audio_chunks(data, item, item.audio_start)
        clip = self._audio(key, chunks, item.audio_start, item.audio_end)
        if clip is None:
            ranged = item.audio_start or item.audio_end
            raise InputError("has no sound in the time range asked for" if ranged else "has no sound")
        return clip

    def _audio(
        self, source_key: bytes, chunks: Iterable[audio.Chunk], start: float, end: float | None
    ) -> AudioInput | None:
        config = self._config.audio
        tokens_per_second = config.sample_rate / config.hop / config.chunk_frames * config.chunk_tokens
        limit = min(self._limits.seconds, max(self._audio_tokens_left, 0) / tokens_per_second)
        key = content_key("sound", source_key, float(start), float(end or math.inf))
        samples = self._cache.get(key, lambda: audio.collect(config, chunks, start, end, limit))
        audio.check_seconds(len(samples) // config.hop * config.hop / config.sample_rate, limit)  # a cached one too
        frames = len(samples) // config.hop
        self._audio_tokens_left -= config.tokens(frames)
        return AudioInput(torch.from_numpy(samples), frames, key) if frames else None

    def image(self, source: object) -> ImageFile:
        check_cancelled()
        if (array := as_array(source)) is not None:
            image = ImageFile(images.from_array(array, 0), self._limits.pixels)
        else:
            image = ImageFile(source if isinstance(source, Image.Image) else self._bytes(source), self._limits.pixels)
        self._spend("total_image_pixels", math.prod(image.size))
        return image

    def _frame_list(self, source: Any, item: ItemOptions) -> Footage:
        if refused := [name for name in FILE_SAMPLING if getattr(item, name)]:
            raise InputError(f"{refused[0]} applies to video files; a list of frames is used whole")
        if (array := as_array(source)) is not None:
            source = images.from_array(array, 1)
        sizing.check_frame_count(len(source), self._options)
        fps = item.sample_fps or item.fps or self._options.fps
        if len(source) / fps > self._limits.seconds:
            raise InputError(
                f"at {fps:g} frames a second, it lasts longer than the limit of {self._limits.seconds:g} s"
            )
        stills = []
        for number, frame in enumerate(source):
            with naming(f"frame {number}"):
                stills.append(self.image(frame))
        return _stills(stills, self._whole_steps(range(len(stills))), fps)

    def _video_file(self, part: Part) -> Medium:
        from runtime.inputs import containers, video

        item, max_pixels = part.options, self._limits.pixels
        data = self._bytes(part.source)
        key = content_key("video", content=data)
        timeline = self._cache.get(content_key(key, max_pixels), lambda: video.scan(data, max_pixels))
        group = self._config.vision.patch_frames
        slots, fps = sizing.choose_frames(
            timeline.slots, timeline.rate, group, item, self._options, timeline.sound_seconds
        )
        frames = self._whole_steps(timeline.frames_at(slots))
        spend = functools.partial(self._spend, "total_video_pixels")
        spend(timeline.work(set(frames)))

        def read(size: sizing.Size) -> Generator[tuple[int, Pixels], None, None]:
            with closing(video.read_frames(data, timeline, set(frames), max_pixels, spend)) as decoded:
                yield from ((number, images.resize(pixels, size).numpy()) for number, pixels in decoded)

        footage = Footage(timeline.size, frames, fps, lambda: key, read)
        audio.check_track(item.audio_track, timeline.audio_tracks)
        listen = (
            self._options.setting("use_audio_in_video") if item.use_audio_in_video is None else item.use_audio_in_video
        )
        if not (listen and timeline.audio_tracks):
            return Medium(part, footage)
        chunks = containers.audio_chunks(data, item, item.video_start, timeline.origin)
        return Medium(
            part, footage, self._audio(content_key(key, item.audio_track), chunks, item.video_start, item.video_end)
        )

    def _whole_steps(self, frames: Sequence[int]) -> list[int]:
        return [*frames, *[frames[-1]] * (-len(frames) % self._config.vision.patch_frames)]


def _stills(stills: Sequence[ImageFile], frames: list[int], fps: float | None) -> Footage:
    return Footage(
        size=stills[0].size,
        frames=frames,
        fps=fps,
        key=lambda: content_key([still.key() for still in stills]),
        read=lambda size: ((number, still.pixels(size)) for number, still in enumerate(stills)),
    )


def as_array(source: object) -> NDArray[Any] | None:
    if isinstance(source, torch.Tensor):
        return (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    return source if isinstance(source, np.ndarray) else None
