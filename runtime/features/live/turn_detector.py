"""Finds where turns start, pause and end in a stream of audio."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runtime.features.live.resampling import LowDelayResampler
from runtime.features.live.settings import CallSettings
from runtime.features.voice_activity import SAMPLE_RATE, WINDOW, VoiceDetector
from runtime.inputs.audio import Resampler, Samples

_START_WINDOWS = 3  # so that a click interrupts nothing
_PAUSE_WINDOWS = 2  # work on a reply and a verdict begins here
_ENDING_WINDOWS = 3  # no shorter pause ends a turn on a verdict
# The turn model has little to go on in a first word or two, and takes the gap after one for an ending.
_BRIEF_SAMPLES = round(0.8 * SAMPLE_RATE)
_BRIEF_ENDING_WINDOWS = 11
_HYSTERESIS = 0.7  # speech that has begun goes on down to this share of the threshold


class Mark(enum.Enum):
    """What happened at a point in the audio: speech began, went on after a pause, or ended its turn."""

    STARTED = enum.auto()
    RESUMED = enum.auto()
    ENDED = enum.auto()


@dataclass(eq=False)
class Pause:
    """A silence in a turn, and what the turn model has made of it."""

    least_windows: int  # before a verdict may end the turn
    is_hasty: bool  # the next verdict is on its first windows alone, and so counts only if it is a clear one
    is_ending: bool | None = None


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

    def question(self) -> list[Samples] | None:
        """If a verdict is due, what the turn model should hear after the turn's own audio."""
        if self.pause is None or self.pause.is_ending is not None:
            return None
        if self.pause.is_hasty:
            return []
        return [self._held[:WINDOW].copy()] if self._run >= _ENDING_WINDOWS else None

    def end_if_due(self) -> Iterator[Mark]:
        needed = max(1, math.ceil(self.silence_limit * SAMPLE_RATE / WINDOW))
        if self.pause and self.pause.is_ending:
            needed = min(needed, self.pause.least_windows)
        if self._speaking and self._run >= needed:
            self._await_speech()
            yield Mark.ENDED

    def reset(self) -> None:
        """Pass over all that is held back, and wait for new speech."""
        self.position += len(self._resampler.flush())
        self._give(len(self._held))
        self._voice = VoiceDetector()
        self._judged = 0
        self._await_speech()

    def change_input(self, settings: CallSettings) -> None:
        """Turns that the caller ends are resampled exactly as `chat` would. Finding their ends cannot wait for that."""
        self.reset()
        kind = LowDelayResampler if settings.detect_turns and settings.sample_rate != SAMPLE_RATE else Resampler
        self._resampler = kind(settings.sample_rate, SAMPLE_RATE)

    def rest(self) -> Samples:
        """What is held back of a turn that ends now."""
        self._held = np.concatenate((self._held, self._resampler.flush()))
        return self._give(0 if self.pause else len(self._held))

    def push(self, samples: Samples, settings: CallSettings) -> Iterator[Samples | Mark]:
        samples = self._resampler.push(samples)
        self._held = np.concatenate((self._held, samples))
        if not settings.detect_turns:
            yield self._give(len(self._held))
            return
        for chance in self._voice.push(samples):
            self._judged += WINDOW
            yield from (self._in_turn if self._speaking else self._between_turns)(chance, settings)

    def _await_speech(self) -> None:
        self.pause: Pause | None = None
        self._speaking = False
        self._run = 0  # windows in a row of speech between turns, or of silence in one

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
        if voiced and self.pause:
            self.pause = None
            yield Mark.RESUMED
        if not self.pause:
            yield self._give(self._judged)
            if self._run >= _PAUSE_WINDOWS:
                is_brief = self.last_voiced - self._first_voiced < _BRIEF_SAMPLES
                self.pause = Pause(_BRIEF_ENDING_WINDOWS if is_brief else _ENDING_WINDOWS, is_hasty=not is_brief)
        yield from self.end_if_due()

    def _give(self, count: int) -> Samples:
        given, self._held = self._held[:count], self._held[count:]
        self.position += count
        self._judged -= count
        return given.copy()  # a view would keep all that was held
