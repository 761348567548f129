"""Spoken requests from the hub's Piper voices, with and without a pause inside. Needs `pip install piper-tts`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soxr
from huggingface_hub import hf_hub_download

from bench.support.media import Samples

RATE = 16_000
VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
PAUSES = (0.4, 0.7, 1.0, 1.3)  # seconds, taken in turn
# The bar is where a speaker might stop to think.
SENTENCES = (
    "Could you book me a table for | four people on Friday?",
    "I would like to change my flight to | the one on Sunday morning.",
    "What is the quickest way to get from the station to | the old town?",
    "My order arrived yesterday, but | the box was empty.",
    "Please remind me to call my | sister after lunch.",
    "Can you tell me whether it is going to | rain this afternoon?",
    "I was thinking that we could | leave a little earlier.",
    "The printer stopped working when I | changed the paper.",
    "How much would it cost if | I paid for the whole year?",
    "Add some milk, some eggs and | a loaf of bread to my list.",
    "I need to cancel the meeting because | my train is late.",
    "Do you know the name of the | actor in that film?",
)


class Utterance(NamedTuple):
    samples: Samples  # it may go on after the last word
    last_word: float  # seconds
    paused: bool = False
    rate: int = RATE


def synthesised() -> Iterator[Utterance]:
    """Piper's noise is off, so each run gets the same sound."""
    from piper import PiperVoice, SynthesisConfig

    def say(voice: PiperVoice, text: str) -> Samples:
        chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        loud = np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 100)
        return soxr.resample(0.5 * samples[loud[0] : loud[-1]], voice.config.sample_rate, RATE)

    for name in VOICES:
        stem = f"en/{name.replace('-', '/')}/{name}"
        voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", stem + e) for e in (".onnx", ".onnx.json")))
        for number, sentence in enumerate(SENTENCES):
            opening, rest = sentence.split(" | ")
            pause = np.zeros(round(PAUSES[number % len(PAUSES)] * RATE), np.float32)
            broken = np.concatenate((say(voice, f"{opening},"), pause, say(voice, rest)))
            for samples, paused in ((say(voice, f"{opening} {rest}"), False), (broken, True)):
                yield Utterance(samples, len(samples) / RATE, paused)
