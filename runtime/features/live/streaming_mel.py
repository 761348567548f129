"""A turn's mel features, made a second at a time and handed over in the encoder's blocks."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from runtime.inputs.audio import Samples
from runtime.inputs.cache import content_key
from runtime.models.mel import DYNAMIC_RANGE, LogMel, features
from runtime.prompt import AudioInput


class _Block:
    """The log-mel levels of one encoder block.

    Levels are clamped to a floor that rises with the turn's loudest moment. A block whose levels all lie above the
    floor is unaffected, so it keeps its key and stays in the prefix cache.
    """

    def __init__(self, chunks: list[Tensor], frames_before: int) -> None:
        self._levels = torch.cat(chunks)
        self._least, self._frames = float(self._levels.min()), frames_before + len(self._levels)
        self._key = content_key("levels", frames_before > 0, content=self._levels.numpy())
        self._made: tuple[float, AudioInput] | None = None

    def audio(self, floor: float) -> AudioInput:
        floor = max(floor, self._least)
        if self._made is None or self._made[0] != floor:
            key = content_key(floor, content=self._key)
            self._made = floor, AudioInput(features(self._levels, floor), self._frames, key)
        return self._made[1]


class StreamingMel:
    """Computes a turn's mel features as audio arrives. They equal those of the same audio given whole."""

    def __init__(self, mel: LogMel) -> None:
        self.pieces: list[Samples] = []
        self.length = 0
        self._mel, self._config = mel, mel.config
        self._blocks: list[_Block] = []
        self._chunks: list[Tensor] = []  # the levels of the block that is open
        self._done = 0  # frames
        self._rest: Samples = np.zeros(0, np.float32)  # from half a window before the next frame
        self._loudest = -math.inf

    @property
    def closed_frames(self) -> int:
        return len(self._blocks) * self._config.block_chunks * self._config.chunk_frames

    @property
    def frames(self) -> int:
        return max(2, self.length // self._config.hop)

    def push(self, samples: Samples) -> None:
        config, half = self._config, self._config.fft_size // 2
        self.pieces.append(samples)
        self.length += len(samples)
        self._rest = np.concatenate((self._rest, samples))
        while self.length >= (self._done + config.chunk_frames - 1) * config.hop + half:
            self._chunks.append(self._levels(self._rest, config.chunk_frames))
            self._loudest = max(self._loudest, float(self._chunks[-1].max()))
            self._done += config.chunk_frames
            self._rest = self._rest[self._done * config.hop - half - self.length :]
            if len(self._chunks) == config.block_chunks:
                self._blocks.append(_Block(self._chunks, self.closed_frames))
                self._chunks = []

    def closed(self) -> tuple[AudioInput, ...]:
        """The blocks that are whole, as they will be unless the turn grows louder."""
        return _floored(self._blocks, self._loudest)

    def whole(self) -> tuple[AudioInput, ...]:
        """All blocks, if the turn ended here. It may go on."""
        chunks, loudest = self._chunks, self._loudest
        if count := self.frames - self._done:
            rest = np.pad(self._rest, (0, max(0, 2 * self._config.hop - self.length)))  # as `audio.collect` does
            chunks = [*chunks, self._levels(rest, count)]
            loudest = max(loudest, float(chunks[-1].max()))
        return _floored([*self._blocks, _Block(chunks, self.closed_frames)] if chunks else self._blocks, loudest)

    def _levels(self, rest: Samples, count: int) -> Tensor:
        half = self._config.fft_size // 2
        return self._mel.levels(torch.from_numpy(np.pad(rest, (0 if self._done else half, half), "reflect")), count)


def _floored(blocks: list[_Block], loudest: float) -> tuple[AudioInput, ...]:
    return tuple(block.audio(loudest - DYNAMIC_RANGE) for block in blocks)
