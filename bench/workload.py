"""Seeded requests, with their media decoded and in memory. No two seeds share anything that a cache could use."""

from __future__ import annotations

import bisect
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.report import Json
from bench.support import media
from runtime.inputs.tokenizer import Tokenizer

SAMPLE_RATE = 16_000
FRAME_SECONDS = 0.08


class Lengths(NamedTuple):
    """Of a reply. They are forced, so that no side gains by stopping early."""

    tokens: int
    frames: int  # 0 for text only

    def varied(self, share: float, seed: int) -> Lengths:
        """Both longer or shorter by up to `share`. Equal lengths would keep callers in step, and flatter a result."""
        scale = 1 + share * np.random.default_rng(seed).uniform(-1, 1)
        return Lengths(*(max(round(scale * count), min(count, 1)) for count in self))

    def options(self) -> Json:
        text = {"min_tokens": self.tokens, "max_tokens": self.tokens}
        seconds = self.frames * FRAME_SECONDS
        return text | ({"min_audio_seconds": seconds, "max_audio_seconds": seconds} if self.frames else {"voice": None})

    def generate_arguments(self) -> Json:
        """transformers completes a frame only when it draws the next."""
        draws = {"thinker": self.tokens} | ({"talker": self.frames + 1} if self.frames else {})
        limits = {f"{part}_{end}_new_tokens": count for part, count in draws.items() for end in ("min", "max")}
        return limits | {"return_audio": bool(self.frames), "thinker_do_sample": False}


def babble(seconds: float, seed: int) -> NDArray[np.float32]:
    """Noise whose spectrum and loudness change ten times a second. A steady tone would keep to a few experts."""
    random, length, step = np.random.default_rng(seed), round(seconds * SAMPLE_RATE), SAMPLE_RATE // 10
    bins = np.arange(step // 2 + 1)
    knots = np.geomspace(10, len(bins), 12)
    levels = [
        np.interp(bins, knots, random.normal(random.normal(), 1.5, len(knots))) for _ in range(-(-length // step))
    ]
    samples = np.fft.irfft(np.exp(levels) * np.fft.rfft(random.standard_normal((len(levels), step)))).ravel()[:length]
    return np.asarray(0.5 * samples / np.abs(samples).max(), np.float32)


def sound(seconds: float, seed: int) -> Json:
    return {"type": "audio", "audio": babble(seconds, seed)}


def picture(height: int, width: int, seed: int) -> Json:
    return {"type": "image", "image": media.picture(height, width, seed)}


def video(frames: int, height: int, width: int, seed: int) -> Json:
    """A pan over a scene, at two frames a second."""
    scene = media.picture(height, width + 8 * frames, seed)
    return {"type": "video", "video": np.stack([scene[:, 8 * i : 8 * i + width] for i in range(frames)])}


def text(tokenizer: Tokenizer, tokens: int, seed: int) -> Json:
    letters = "".join(np.random.default_rng(seed).choice(list(string.ascii_letters + string.digits), 8 * tokens))
    length = bisect.bisect_left(range(len(letters)), tokens, key=lambda end: len(tokenizer.encode(letters[:end])))
    return {"type": "text", "text": letters[:length]}


def asking(*parts: Json) -> list[Json]:
    return [{"role": "user", "content": list(parts)}]


def made_up_reply(tokens: int) -> Json:
    """Of about that length. A real one would be prefilled again all the same."""
    return {"role": "assistant", "content": "Yes." * (tokens // 2)}


def conversation(questions: Sequence[Json], reply: Json) -> list[Json]:
    """Each question but the last has been given `reply`."""
    return [message for question in questions for message in (*asking(question), reply)][:-1]
