"""Turns a request's options, which `runtime.keywords` lists, into the engine's task."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from runtime.engine.request import SpeechTask, Task, TextTask
from runtime.errors import InputError
from runtime.inputs.constraint import Constraint, constraint_of
from runtime.inputs.messages import Tools
from runtime.inputs.options import InputOptions
from runtime.kernels.sampling import SamplingParams
from runtime.keywords import UNLIMITED, ChatOptions, MediaOptions, ReplyOptions, TransformersSampling
from runtime.models.config import Config, SpeechConfig
from runtime.prompt import Prompt
from runtime.validation import between, check_names, rules_of

DEFAULT_VOICE = "ethan"
TALKER_SAMPLING = SamplingParams(temperature=0.9, top_k=50, top_p=1.0, repetition_penalty=1.05)


def sampling_with(defaults: SamplingParams, **chosen: Any) -> SamplingParams:
    settings = defaults._replace(**{name: value for name, value in chosen.items() if value is not None})
    # Colder than this, scores would overflow, and the draw is the greedy one anyway.
    greedy = settings.temperature < 1e-5 or settings.top_p == 0
    return settings._replace(temperature=0.0 if greedy else settings.temperature, top_k=max(0, settings.top_k))


def checkpoint_sampling(config: Config) -> SamplingParams:
    """Instruct's text is greedy; the Thinking and Captioner checkpoints sample."""
    stated = {name: config.generation.get(name) for name in TransformersSampling.__annotations__}
    settings = sampling_with(SamplingParams(temperature=1.0), **stated)
    # Thinking's file says how to sample, and leaves out `do_sample`.
    says_how = any(stated[name] is not None for name in ("temperature", "top_k", "top_p"))
    return settings if config.generation.get("do_sample", says_how) else settings._replace(temperature=0.0)


def find_voice(config: Config, voice: object) -> tuple[SpeechConfig, int]:
    if config.speech is None:
        raise InputError(f"voice {voice!r} was asked for, and this model was loaded without speech or has none")
    if not isinstance(voice, str) or voice.lower() not in config.speech.voices:
        raise InputError(f"unknown voice {voice!r}; choose from {', '.join(sorted(config.speech.voices))}")
    return config.speech, config.speech.voices[voice.lower()]


@dataclass(init=False)
class Options:
    """A reply's options, checked. `given` holds the voice and those that were set, and is never changed."""

    given: ReplyOptions
    constraint: Constraint | None

    def __init__(self, **given: Unpack[ReplyOptions]) -> None:
        chosen: Any = {name: value for name, value in given.items() if value is not None}
        for name, rule in rules_of(ReplyOptions).items():
            if name in chosen:
                rule.check(name, chosen[name])
        self.given = chosen | {"voice": given.get("voice", "auto")}
        self.constraint = constraint_of(
            chosen.get("response_format"),
            chosen.get("tools"),
            chosen.get("tool_choice"),
            several_calls=chosen.get("parallel_tool_calls", True),
            cache_salt=chosen.get("cache_salt"),
        )
        if self.constraint and chosen.get("ignore_eos"):
            raise InputError(f"ignore_eos cannot go with {self.constraint.keyword}, whose JSON ends the reply")

    def changed(self, **changes: Unpack[ReplyOptions]) -> Options:
        return Options(**self.given | changes)

    @property
    def tools(self) -> Tools | None:
        """Those that the model is shown."""
        return None if self.given.get("tool_choice") == "none" else self.given.get("tools")

    @property
    def stops(self) -> tuple[str, ...]:
        stop = self.given.get("stop") or ()
        return (stop,) if isinstance(stop, str) else tuple(stop)

    def task(self, config: Config, prompt: Prompt) -> Task:
        given = self.given
        sampling = self._sampling(checkpoint_sampling(config))
        max_tokens = given.get("max_tokens") or config.generation.get("max_new_tokens") or UNLIMITED
        text = TextTask(
            sampling, self._end_tokens(config), max_tokens, given.get("min_tokens") or 0, "logprobs" in given
        )
        seed, timeout = given.get("seed"), given.get("timeout")
        seed = secrets.randbits(64) if seed is None else int(seed) % (1 << 64)
        timeout = math.inf if timeout is None else timeout
        return Task(prompt, text, self.speech(config), seed, timeout=timeout, cache_salt=given.get("cache_salt"))

    def speech(self, config: Config) -> SpeechTask | None:
        name = self.given["voice"]
        unspoken_json = self.constraint and self.constraint.answer and "speech_filter" not in self.given
        if name is None or (name == "auto" and (config.speech is None or unspoken_json)):
            if "speech_filter" in self.given:
                raise InputError("speech_filter needs a voice, and this reply has none")
            return None
        speech, voice = find_voice(config, DEFAULT_VOICE if name == "auto" else name)
        rate = speech.code2wav.sample_rate / speech.code2wav.frame_samples
        seconds = self.given.get("max_audio_seconds")
        most = UNLIMITED if seconds is None else max(1, int(seconds * rate + 1e-6))
        least = math.ceil((self.given.get("min_audio_seconds") or 0) * rate - 1e-6)
        return SpeechTask(voice, self._sampling(TALKER_SAMPLING, "talker_"), most, least)

    def _end_tokens(self, config: Config) -> tuple[int, ...]:
        chosen = tuple(self.given.get("stop_token_ids") or ())
        for token in chosen:
            between(0, config.vocab - 1).check("each of stop_token_ids", token)
        return chosen if self.given.get("ignore_eos") else (config.tokens.im_end, *chosen)

    def _sampling(self, defaults: SamplingParams, prefix: str = "") -> SamplingParams:
        """Each field of the kernel's `SamplingParams` takes the option of the same name."""
        return sampling_with(defaults, **{name: self.given.get(prefix + name) for name in SamplingParams._fields})


def pick(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The keywords that the TypedDict `kind` lists."""
    return {name: value for name, value in given.items() if name in kind.__annotations__}


def split_options(given: Mapping[str, Any], kind: type = ChatOptions) -> tuple[Options, InputOptions]:
    check_names(given, kind)
    return Options(**pick(given, ReplyOptions)), InputOptions(**pick(given, MediaOptions))
