"""Cuts a stream of audio at its pauses. No sample is in two clips, and every window that may be speech is in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from runtime.features.voice_activity import SAMPLE_RATE, WINDOW, VoiceDetector
from runtime.inputs.audio import Samples

# Below the detector's usual 0.5: noise that is kept costs a little time, and speech that is dropped is lost.
THRESHOLD = 0.3
# In windows of 32 ms.
MARGIN = 8  # of quiet kept on each side of speech
SHORT_PAUSE, LONG_PAUSE = 16, 64  # the first ends a clip of ENOUGH, and the second any
ENOUGH = 256


class Clip(NamedTuple):
    """A stretch of the recording that is transcribed as one request."""

    start: int  # in samples
    samples: Samples


class Splitter:
    """Cuts one recording into clips of at most `max_seconds`, at pauses where it can. Long silences are left out."""

    def __init__(self, max_seconds: float) -> None:
        self.position = 0  # the samples taken so far
        self._most = int(max_seconds * SAMPLE_RATE / WINDOW)
        self._detector = VoiceDetector()
        self._held = np.zeros(0, np.float32)
        self._chances: list[float] = []  # of speech, for the windows at the start of what is held
        self._speech_end = 0  # in those windows; 0 while there is no speech
        self._pause = LONG_PAUSE  # windows since the last speech

    def split(self, blocks: Iterable[Samples]) -> Iterator[Clip]:
        for block in blocks:
            self._held = np.concatenate((self._held, block))
            self.position += len(block)
            yield from self._advance(block)
        yield from self._advance(np.zeros(-self.position % WINDOW, np.float32))
        if self._speech_end:
            yield self._cut(self._speech_end + MARGIN)

    def _advance(self, block: Samples) -> Iterator[Clip]:
        for chance in self._detector.push(block).tolist():
            self._chances.append(chance)
            length = len(self._chances)
            if chance >= THRESHOLD:
                self._speech_end = length
            self._pause = pause = 0 if chance >= THRESHOLD else self._pause + 1
            if not self._speech_end:
                # A shorter pause may hide a soft word, so the next clip gets all the rest of it.
                if length > MARGIN and pause >= min(LONG_PAUSE, self._most // 2):
                    self._cut(length - MARGIN)
            elif pause >= (SHORT_PAUSE if self._speech_end >= ENOUGH else LONG_PAUSE):
                yield self._cut(self._speech_end + MARGIN)
            elif length >= self._most:
                yield self._cut(min(self._quietest(), self._speech_end + MARGIN))

    def _quietest(self) -> int:
        """The middle of the five windows least like speech, in the later half."""
        first = len(self._chances) // 2
        return first + int(np.convolve(self._chances[first:], np.ones(5), "valid").argmin()) + 2

    def _cut(self, windows: int) -> Clip:
        clip = Clip(self.position - len(self._held), self._held[: windows * WINDOW].copy())
        self._held, self._chances = self._held[windows * WINDOW :], self._chances[windows:]
        self._speech_end = max(0, self._speech_end - windows)
        return clip
