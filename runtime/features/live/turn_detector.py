"""Finds where turns start, pause and end in a stream of audio."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

import numpy as np

from runtime.features.live.resampling import LowDelayResampler
from runtime.features.live.settings import CallSettings
from runtime.features.voice_activity import SAMPLE_RATE, WINDOW, VoiceDetector
from runtime.inputs.audio import Resampler, Samples

_START_WINDOWS = 3  # so that a click interrupts nothing
_PAUSE_WINDOWS = 3
# The turn model has little to go on in a first word or two, and takes the gap after one for an ending.
_BRIEF_SAMPLES = round(0.8 * SAMPLE_RATE)
_BRIEF_PAUSE_WINDOWS = 11
_HYSTERESIS = 0.7  # speech that has begun goes on down to this share of the threshold


class Mark(enum.Enum):
    """What happened at a point in the audio: speech began, went on after a pause, or ended its turn."""

    STARTED = enum.auto()
    RESUMED = enum.auto()
    ENDED = enum.auto()


class TurnDetector:
    """Gives the audio that belongs to turns, and marks between the pieces.

    A pause's audio is held back until speech resumes, so a turn is cut at the same sample however long the wait is.
    """

    def __init__(self) -> None:
        self.position = 0  # of the next sample that it will give or pass over
        self.last_voiced = 0  # the position at which speech was last heard in a turn
        self._first_voiced = 0
        self.silence_limit = 0.0  # the seconds of silence that end a turn
        self._resampler: Resampler | LowDelayResampler = Resampler(SAMPLE_RATE, SAMPLE_RATE)
        self._held: Samples = np.zeros(0, np.float32)
        self._judged = 0  # of those samples, the detector has seen so many
        self.reset()

    @property
    def heard(self) -> int:
        return self.position + len(self._held)

    @property
    def may_have_ended(self) -> bool:
        """Whether this is a pause that the turn model should judge."""
        brief = self.last_voiced - self._first_voiced < _BRIEF_SAMPLES
        return self.paused and (not brief or self._run >= _BRIEF_PAUSE_WINDOWS)

    def reset(self) -> None:
        """Pass over all that is held back, and wait for new speech."""
        self.position += len(self._resampler.flush())
        self._give(len(self._held))
        self._voice = VoiceDetector()
        self._speaking = self.paused = False
        self._judged = 0
        self._run = 0  # windows in a row of speech between turns, or of silence in one

    def change_input(self, settings: CallSettings) -> None:
        """Turns that the caller ends are resampled exactly as `chat` would. Finding their ends cannot wait for that."""
        self.reset()
        kind = LowDelayResampler if settings.detect_turns and settings.sample_rate != SAMPLE_RATE else Resampler
        self._resampler = kind(settings.sample_rate, SAMPLE_RATE)

    def end_turn(self) -> None:
        """The pause so far is taken for the turn's end."""
        self._speaking = self.paused = False
        self._run = 0

    def rest(self) -> Samples:
        """What is held back of a turn that ends now."""
        self._held = np.concatenate((self._held, self._resampler.flush()))
        return self._give(0 if self.paused else len(self._held))

    def push(self, samples: Samples, settings: CallSettings) -> Iterator[Samples | Mark]:
        samples = self._resampler.push(samples)
        self._held = np.concatenate((self._held, samples))
        if not settings.detect_turns:
            yield self._give(len(self._held))
            return
        for chance in self._voice.push(samples):
            self._judged += WINDOW
            yield from (self._in_turn if self._speaking else self._between_turns)(chance, settings)

    def _between_turns(self, chance: float, settings: CallSettings) -> Iterator[Samples | Mark]:
        self._run = self._run + 1 if chance >= settings.speech_threshold else 0
        self._give(max(0, self._judged - self._run * WINDOW - round(settings.prefix_seconds * SAMPLE_RATE)))
        if self._run == _START_WINDOWS:
            self._speaking = True
            self._run = 0
            self.last_voiced = self.position + self._judged
            self._first_voiced = self.last_voiced - _START_WINDOWS * WINDOW
            yield Mark.STARTED
            yield self._give(self._judged)

    def _in_turn(self, chance: float, settings: CallSettings) -> Iterator[Samples | Mark]:
        voiced = chance >= settings.speech_threshold * (1 if self._run else _HYSTERESIS)
        self._run = 0 if voiced else self._run + 1
        if voiced:
            self.last_voiced = self.position + self._judged
        if voiced and self.paused:
            self.paused = False
            yield Mark.RESUMED
        if not self.paused:
            yield self._give(self._judged)
            self.paused = self._run >= _PAUSE_WINDOWS
        if self._run >= max(1, math.ceil(self.silence_limit * SAMPLE_RATE / WINDOW)):
            self.end_turn()
            yield Mark.ENDED

    def _give(self, count: int) -> Samples:
        given, self._held = self._held[:count], self._held[count:]
        self.position += count
        self._judged -= count
        return given.copy()  # a view would keep all that was held
