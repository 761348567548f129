"""What the engine is asked to do."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from runtime._core import Priority, Steering, TextFeed
from runtime.kernels.sampling import SamplingParams
from runtime.prompt import Prompt


@dataclass(frozen=True)
class TextTask:
    """What the Thinker is to write."""

    sampling: SamplingParams
    end_tokens: tuple[int, ...]
    max_tokens: int  # 0 only fills the caches
    min_tokens: int = 0
    scored: bool = False
    steering: Steering | None = None  # the first; the reader must answer each lapse with `RequestHandle.steer`
    logits: Tensor | None = None  # a host buffer for each draw's; every later Steering must then bring a `choice`


@dataclass(frozen=True)
class SpeechTask:
    """What the Talker is to say, and where its text comes from."""

    voice: int
    sampling: SamplingParams
    max_frames: int
    min_frames: int = 0
    feed: TextFeed = TextFeed.THROUGH
    through_tokens: int | None = None  # a text that runs on past this many is fed by the host
    through_until: int | None = None  # and so is a text from this token on
    capped: bool = True


@dataclass(frozen=True)
class Task:
    """One request as the engine takes it: a prompt, and text, speech or both."""

    prompt: Prompt
    text: TextTask | None
    speech: SpeechTask | None
    seed: int
    priority: Priority = Priority.REALTIME
    held: bool = False  # it runs only a little ahead, and has no deadlines, until its handle is released
    encode_only: bool = False  # it is over once its media are encoded
    timeout: float = math.inf
    cache_salt: str | None = None  # it shares cached work only with tasks of the same salt
