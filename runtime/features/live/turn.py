"""The turn that is being spoken: a clip, or with the camera on a video with audio."""

from __future__ import annotations

import math

import torch

from runtime.features.live.camera import Camera, Frame
from runtime.features.live.conversation import new_id
from runtime.features.live.streaming_mel import StreamingMel
from runtime.inputs import images, sizing
from runtime.inputs.audio import Samples
from runtime.inputs.cache import content_key
from runtime.inputs.layout import Item, MediaShape
from runtime.models.config import Config
from runtime.models.mel import LogMel
from runtime.prompt import AudioInput, EncoderOutput, VisualInput


class Turn:
    """The user's turn in progress: its audio and frame pairs so far, which it can give as a prompt's item."""

    def __init__(self, config: Config, mel: LogMel, start: int, fps: float) -> None:
        self.id = new_id()
        self.start = start
        self.mel = StreamingMel(mel)
        self.pairs: list[VisualInput] = []
        self._config, self._fps = config, fps
        self._unpaired: list[Frame] = []
        self._latest: Frame | None = None

    @property
    def tokens(self) -> int:
        return self._shape(self.pairs, self.mel.frames).rows

    @property
    def block_tokens(self) -> int:
        """What one more block would add."""
        audio = self._config.audio
        pairs = self.pairs[:1] * self._pairs_within(audio.block_chunks * audio.chunk_frames)
        return self._shape(pairs, audio.block_chunks * audio.chunk_frames).rows

    @property
    def prefilled_pairs(self) -> int:
        """How many pairs are taken to be prefilled: those before the last whole block."""
        audio = self._config.audio
        return self._pairs_within(self.mel.closed_frames - audio.block_chunks * audio.chunk_frames)

    def push(self, samples: Samples, camera: Camera) -> None:
        """Frame k is the newest at k / fps seconds. A camera that comes on after the first block misses this turn."""
        self.mel.push(samples)
        group, period = self._config.vision.patch_frames, self._config.audio.sample_rate / self._fps
        while self._latest or not self.mel.closed_frames:
            due = (len(self.pairs) * group + len(self._unpaired)) * period
            if due >= self.mel.length or not (frame := camera.at(self.start + due) or self._latest):
                break
            if self._latest and (size := self._latest.pixels.shape[:2]) != frame.pixels.shape[:2]:
                frame = Frame(images.resize(frame.pixels.numpy(), (size[0], size[1])), frame.key)
            self._latest = frame
            self._unpaired.append(frame)
            if len(self._unpaired) == group:
                self.pairs.append(self._pair(self._unpaired, EncoderOutput()))
                self._unpaired = []

    def opening(self) -> Item:
        """Stands for the turn in a prompt that is wanted for the history before it."""
        return self._item(self.pairs[:1], self.mel.whole(), self.mel.frames)

    def closed(self) -> Item | None:
        """The part whose rows are settled: the whole blocks, with their frames."""
        frames = self.mel.closed_frames
        return self._item(self.pairs[: self._pairs_within(frames)], self.mel.closed(), frames) if frames else None

    def whole(self) -> Item:
        """As `chat` would have it if it ended here."""
        repeats = self._unpaired[-1:] * (self._config.vision.patch_frames - len(self._unpaired))
        last = [self._pair(self._unpaired + repeats, None)] if self._unpaired else []
        return self._item(self.pairs + last, self.mel.whole(), self.mel.frames)

    def _pairs_within(self, frames: int) -> int:
        audio = self._config.audio
        return math.ceil(frames * audio.hop / audio.sample_rate * self._fps / self._config.vision.patch_frames)

    def _pair(self, frames: list[Frame], encoded: EncoderOutput | None) -> VisualInput:
        pixels, patch = torch.stack([frame.pixels for frame in frames]), self._config.vision.patch
        grid = 1, pixels.shape[1] // patch, pixels.shape[2] // patch
        return VisualInput(pixels, grid, content_key("pair", grid, [frame.key for frame in frames]), encoded)

    def _item(self, pairs: list[VisualInput], audios: tuple[AudioInput, ...], frames: int) -> Item:
        return Item(self._shape(pairs, frames), tuple(pairs), audios)

    def _shape(self, pairs: list[VisualInput], frames: int) -> MediaShape:
        vision, audio_tokens = self._config.vision, self._config.audio.tokens(frames)
        if not pairs:
            return MediaShape(audio_tokens=audio_tokens)
        height, width = (side // sizing.token_side(vision) for side in pairs[0].data.shape[1:3])
        return MediaShape((len(pairs), height, width), audio_tokens, vision.patch_frames / self._fps)
