"""Babble whose first moments a voice activity detector takes for speech, and long recordings with pauses."""

from __future__ import annotations

import functools
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.support.media import Samples

RATE = 16_000
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (300, 870, 2240))


@functools.cache
def _syllable(number: int) -> Samples:
    """A falling pitch, whose harmonics are shaped by formants that glide from one vowel to another."""
    random = np.random.default_rng(number)
    time = np.linspace(0, 1, round(random.uniform(0.14, 0.26) * RATE))
    pitch = random.uniform(110, 150) * (1 - 0.15 * time)
    first, last = np.array(_VOWELS)[random.permutation(len(_VOWELS))[:2]]
    formants = first[:, None] + (last - first)[:, None] * time
    orders = np.arange(1, 30)[:, None]
    gains = sum(1 / np.hypot(1, (orders * pitch - formant) / 60) for formant in formants) / orders**0.7
    sound = (gains * np.sin(2 * np.pi * orders * pitch.cumsum() / RATE)).sum(0) * np.sin(np.pi * time).clip(0) ** 0.5
    return np.asarray(0.4 * sound / np.abs(sound).max(), np.float32)


def babble(seconds: float, seed: int = 0) -> Samples:
    numbers = np.random.default_rng(seed).integers(32, size=int(seconds / 0.14) + 1)
    return np.concatenate([_syllable(number) for number in numbers.tolist()])[: round(seconds * RATE)]


def meeting(seconds: float, voice: Samples) -> Iterator[tuple[bool, Samples]]:
    """Pauses and utterances in turn, and which of the two each is. Some utterances, `voice` on a loop, last 45 s."""
    random, left = np.random.default_rng(0), round(seconds * RATE)
    while left:
        pause = np.zeros(round(random.choice([0.2, 0.8, 3.0, 7.0]) * RATE), np.float32)
        utterance = np.resize(voice, round(random.choice([1.5, 4, 9, 14, 45]) * RATE))
        for spoken, samples in enumerate((pause, utterance)):
            yield bool(spoken), samples[:left]
            left -= len(samples[:left])


def write_meeting(path: Path, seconds: float, voice: Samples) -> list[tuple[float, float]]:
    """Writes a WAV file, and returns when each utterance starts and ends."""
    utterances = []
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        for spoken, samples in meeting(seconds, voice):
            if spoken and len(samples):
                utterances.append((out.tell() / RATE, (out.tell() + len(samples)) / RATE))
            out.writeframes((samples * 32767).astype("<i2").tobytes())
    return utterances
