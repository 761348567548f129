"""The camera's recent frames, timed by the microphone's clock."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.features.live.settings import CallSettings
from runtime.features.voice_activity import SAMPLE_RATE
from runtime.inputs import sizing
from runtime.inputs.cache import MediaCache, content_key
from runtime.inputs.cancellation import watching
from runtime.inputs.media import Reader
from runtime.inputs.messages import naming
from runtime.inputs.options import InputOptions, ItemOptions
from runtime.models.config import Config
from runtime.prompt import require_vision

FRAME_TOKENS = 128  # of a pair, unless video_max_tokens says otherwise
_STALE_SECONDS = 2


class Frame(NamedTuple):
    """One camera image, resized for the encoder, with its content key."""

    pixels: Tensor
    key: bytes


def read_frame(config: Config, source: object, options: InputOptions) -> Frame:
    require_vision(config)
    with watching(options.cancellation), naming("frame"):
        image = Reader(config, options, MediaCache(), 0).image(source)
        size = sizing.frame_size(config.vision, image.size, 1, ItemOptions(), options, FRAME_TOKENS)
        pixels = torch.from_numpy(image.pixels(size))
    return Frame(pixels, content_key(content=pixels.numpy()))


class Camera:
    """The last few seconds of frames. A frame's time is the count of audio samples pushed before it."""

    def __init__(self) -> None:
        self._frames: deque[tuple[int, Frame]] = deque()
        self._offered = -1  # the time of the last frame, wanted or not

    def wants(self, position: int, settings: CallSettings) -> bool:
        """Frames that come at over twice the rate at which they are taken are not worth decoding."""
        clock_stands = position == self._offered  # no audio is coming, as when the user types
        self._offered = position
        if clock_stands or not self._frames:
            return True
        return position - self._frames[-1][0] >= SAMPLE_RATE / settings.inputs.fps / 2

    def push(self, frame: Frame, position: int, held_seconds: float) -> None:
        """`held_seconds` is the most audio that may yet join a turn."""
        if self._frames and self._frames[-1][0] == position:
            self._frames.pop()
        self._frames.append((position, frame))
        held_back = (held_seconds + _STALE_SECONDS) * SAMPLE_RATE
        while self._frames[0][0] < position - held_back:
            self._frames.popleft()

    def clear(self) -> None:
        self._frames.clear()

    def at(self, position: float) -> Frame | None:
        """The newest frame at that moment, or else the first since. None while the camera is off."""
        fresh = [(time, frame) for time, frame in self._frames if time >= position - _STALE_SECONDS * SAMPLE_RATE]
        earlier = [frame for time, frame in fresh if time <= position]
        if earlier:
            return earlier[-1]
        return fresh[0][1] if fresh else None
