"""A request's options: their checks, their defaults, and the engine's tasks that they stand for."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from runtime._core import TOP_SCORES
from runtime.engine.request import SpeechTask, Task, TextTask
from runtime.errors import InputError
from runtime.inputs.messages import Tools
from runtime.inputs.options import InputOptions
from runtime.kernels.sampling import SamplingParams
from runtime.models.config import Config, SpeechConfig
from runtime.prompt import Prompt

DEFAULT_VOICE = "ethan"
TALKER_SAMPLING = SamplingParams(temperature=0.9, top_k=50, top_p=1.0, repetition_penalty=1.05)
UNLIMITED = 1 << 30  # the context is the limit
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024

SpeechFilter = Callable[[Iterator[str]], Iterable[str]]

# The least and the most that an option may be. Whole bounds ask for a whole number.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, UNLIMITED),
    "min_tokens": (0, UNLIMITED),
    "temperature": (0.0, 100.0),
    "top_k": (-1, UNLIMITED),
    "top_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "presence_penalty": (-100.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
    "max_audio_seconds": (0.0, 1e6),
    "min_audio_seconds": (0.0, 1e6),
    "logprobs": (0, TOP_SCORES),
    "max_segment_seconds": (1.0, 600.0),
    "sample_rate": (1, UNLIMITED),
    "speech_threshold": (0.0, 1.0),
    "prefix_seconds": (0.0, 5.0),
    "silence_seconds": (0.0, 10.0),
    "context": (64, UNLIMITED),
    "keep": (0.0, 1.0),
    "timeout": (0.0, math.inf),
    "seed": (-(1 << 63), (1 << 64) - 1),
}


def check_range(name: str, value: Any, rule: str | None = None) -> None:
    least, most = _RANGES[rule or name]
    kind, word = (numbers.Integral, "whole number") if isinstance(least, int) else (numbers.Real, "number")
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if value is not None and not (is_number and least <= value <= most):
        raise InputError(f"{name} must be a {word} from {least:,} to {most:,}, not {value!r}")


def sampling_with(defaults: SamplingParams, **chosen: Any) -> SamplingParams:
    settings = defaults._replace(**{name: value for name, value in chosen.items() if value is not None})
    # Colder than this, scores would overflow, and the draw is the greedy one anyway.
    greedy = settings.temperature < 1e-5 or settings.top_p == 0
    return settings._replace(temperature=0.0 if greedy else settings.temperature, top_k=max(0, settings.top_k))


def checkpoint_sampling(config: Config) -> SamplingParams:
    """Instruct's text is greedy; the Thinking and Captioner checkpoints sample."""
    stated = {name: config.generation.get(name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    settings = sampling_with(SamplingParams(temperature=1.0), **stated)
    return settings if config.generation.get("do_sample") else settings._replace(temperature=0.0)


def find_voice(config: Config, voice: object) -> tuple[SpeechConfig, int]:
    if config.speech is None:
        raise InputError(f"voice {voice!r} was asked for, and this model was loaded without speech or has none")
    if not isinstance(voice, str) or voice.lower() not in config.speech.voices:
        raise InputError(f"unknown voice {voice!r}; choose from {', '.join(sorted(config.speech.voices))}")
    return config.speech, config.speech.voices[voice.lower()]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `chat` and `stream`. None takes the checkpoint's default."""

    voice: str | None = "auto"  # "auto" speaks if the model can; None is text only
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives to give with each token's own
    tools: Tools | None = None
    speech_filter: SpeechFilter | None = None
    max_audio_seconds: float | None = None
    min_audio_seconds: float | None = None
    talker_temperature: float | None = None
    talker_top_k: int | None = None
    talker_top_p: float | None = None
    talker_repetition_penalty: float | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (rule := name.removeprefix("talker_")) in _RANGES:
                check_range(name, value, rule)
        if not isinstance(self.stop, str | list | tuple | None) or not (
            len(self.stops) <= MAX_STOPS
            and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in self.stops)
        ):
            raise InputError(f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS:,} characters")
        hook = self.speech_filter
        if hook is not None and (not callable(hook) or inspect.isasyncgenfunction(hook)):
            raise InputError("speech_filter must be a plain function from an iterator of text to an iterable of text")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def task(self, config: Config, prompt: Prompt) -> Task:
        sampling = sampling_with(
            checkpoint_sampling(config), **{name: getattr(self, name) for name in SamplingParams._fields}
        )
        max_tokens = self.max_tokens or config.generation.get("max_new_tokens") or UNLIMITED
        text = TextTask(sampling, (config.tokens.im_end,), max_tokens, self.min_tokens or 0, self.logprobs is not None)
        seed = secrets.randbits(64) if self.seed is None else int(self.seed) % (1 << 64)
        return Task(prompt, text, self.speech(config), seed, timeout=math.inf if self.timeout is None else self.timeout)

    def speech(self, config: Config) -> SpeechTask | None:
        if self.voice is None or (self.voice == "auto" and config.speech is None):
            if self.speech_filter:
                raise InputError("speech_filter needs a voice, and this reply has none")
            return None
        speech, voice = find_voice(config, DEFAULT_VOICE if self.voice == "auto" else self.voice)
        chosen = {name: getattr(self, f"talker_{name}", None) for name in SamplingParams._fields}
        rate = speech.code2wav.sample_rate / speech.code2wav.frame_samples
        most = UNLIMITED if self.max_audio_seconds is None else max(1, int(self.max_audio_seconds * rate + 1e-6))
        least = math.ceil((self.min_audio_seconds or 0) * rate - 1e-6)
        return SpeechTask(voice, sampling_with(TALKER_SAMPLING, **chosen), most, least)


def check_names(given: Iterable[str], known: set[str]) -> None:
    for name in sorted(set(given) - known):
        near = difflib.get_close_matches(name, known, 1)
        raise InputError(f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


def split_options(given: dict[str, Any]) -> tuple[Options, InputOptions]:
    ours, theirs = ({field.name for field in fields(kind)} for kind in (Options, InputOptions))
    check_names(given, ours | theirs)
    return (
        Options(**{name: value for name, value in given.items() if name in ours}),
        InputOptions(**{name: value for name, value in given.items() if name in theirs}),
    )
