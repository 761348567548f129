"""Cuts a stream of audio at its pauses. No sample is in two clips, and only silence is in none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from runtime.features.voice_activity import SAMPLE_RATE, WINDOW, VoiceDetector
from runtime.inputs.audio import Samples
from runtime.inputs.cancellation import check_cancelled

# Below the detector's usual 0.5: noise that is kept costs a little time, and speech that is dropped is lost.
THRESHOLD = 0.3
SILENCE = 10 ** (-55 / 20)  # a window's RMS. The detector misses singing, so it never decides what is left out
BACKGROUND = 0.1  # of the loudest window so far. Sound below this that is not speech is a pause
# In windows of 32 ms.
MARGIN = 8  # of quiet kept on each side of speech
SHORT_PAUSE, LONG_PAUSE = 16, 64  # the first ends a clip of ENOUGH, and the second any
ENOUGH = 256

_STEP = 128 * WINDOW  # a few milliseconds of the detector, and enough for its full speed


class Clip(NamedTuple):
    """A stretch of the recording that is transcribed as one request."""

    start: int  # in samples
    samples: Samples
    speech_probability: float  # of its likeliest window


class Splitter:
    """Cuts one recording into clips of at most `max_seconds`, at pauses where it can. Long silences are left out."""

    def __init__(self, max_seconds: float) -> None:
        self.position = 0  # the samples taken so far
        self._most = int(max_seconds * SAMPLE_RATE / WINDOW)
        self._detector = VoiceDetector()
        self._held = np.zeros(0, np.float32)
        self._scores: list[float] = []  # for the windows at the start of what is held: how bad a place each is to cut
        self._chances: list[float] = []  # for the same windows: how likely each is to be speech
        self._speech_end = 0  # in those windows, of speech or any sound as loud; 0 while there is none
        self._sound_end = 0  # likewise, of all that is not silence
        self._pause = LONG_PAUSE  # windows since the last speech
        self._loudest = SILENCE

    def split(self, blocks: Iterable[Samples]) -> Iterator[Clip]:
        for block in (whole[at : at + _STEP] for whole in blocks for at in range(0, len(whole), _STEP)):
            check_cancelled()
            self._held = np.concatenate((self._held, block))
            self.position += len(block)
            yield from self._advance(block)
        yield from self._advance(np.zeros(-self.position % WINDOW, np.float32))
        if self._sound_end:
            yield self._cut(self._sound_end + MARGIN)

    def _advance(self, block: Samples) -> Iterator[Clip]:
        chances = self._detector.push(block).tolist()
        fresh = self._held[len(self._scores) * WINDOW :][: len(chances) * WINDOW]
        levels = np.pad(fresh, (0, len(chances) * WINDOW - len(fresh))).reshape(-1, WINDOW).std(axis=1).tolist()
        for chance, level in zip(chances, levels, strict=True):
            self._loudest = max(self._loudest, level)
            is_speech = chance >= THRESHOLD or level > max(SILENCE, BACKGROUND * self._loudest)
            if is_speech and self._sound_end and not self._speech_end and len(self._scores) >= LONG_PAUSE:
                yield self._cut(len(self._scores) - MARGIN)  # or the words would be timed from the faint sound's start
            self._scores.append(chance + level / self._loudest)
            self._chances.append(chance)
            self._pause = 0 if is_speech else self._pause + 1
            if is_speech:
                self._speech_end = len(self._scores)
            if is_speech or level > SILENCE:
                self._sound_end = len(self._scores)
            if windows := self._ready():
                has_sound = self._sound_end > 0
                clip = self._cut(windows)
                if has_sound:
                    yield clip

    def _ready(self) -> int:
        """How many windows to cut off now, if any."""
        length, end = len(self._scores), self._sound_end + MARGIN
        if not self._sound_end:
            # A shorter pause may hide a soft word, so the next clip gets all the rest of it.
            return max(length - MARGIN, 0) if self._pause >= min(LONG_PAUSE, self._most // 2) else 0
        if self._speech_end and self._pause >= (SHORT_PAUSE if self._speech_end >= ENOUGH else LONG_PAUSE):
            return end if end <= length else self._speech_end + MARGIN
        if length - self._sound_end >= LONG_PAUSE:
            return end
        return min(self._quietest(), end) if length >= self._most else 0

    def _quietest(self) -> int:
        """The middle of the five windows that are softest and least like speech, in the later half."""
        first = len(self._scores) // 2
        return first + int(np.convolve(self._scores[first:], np.ones(5), "valid").argmin()) + 2

    def _cut(self, windows: int) -> Clip:
        likeliest, self._chances = max(self._chances[:windows], default=0.0), self._chances[windows:]
        clip = Clip(self.position - len(self._held), self._held[: windows * WINDOW].copy(), likeliest)
        self._held, self._scores = self._held[windows * WINDOW :], self._scores[windows:]
        self._speech_end = max(0, self._speech_end - windows)
        self._sound_end = max(0, self._sound_end - windows)
        return clip
