"""A call's settings: its own, and those of `chat`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from runtime.errors import InputError
from runtime.features.live.turn_model import EAGERNESS, Eagerness
from runtime.features.transcribe.transcriber import transcription_prompt
from runtime.inputs.audio import check_rate
from runtime.inputs.options import InputOptions
from runtime.keywords import UNLIMITED, CallOptions, ChatOptions, MediaOptions, ReplyOptions
from runtime.options import Options, pick
from runtime.validation import SWITCH, Rule, between, check_fields, check_names

MAX_FPS = 30
TIMER_SECONDS = 0.5  # of silence, where the turn model cannot be had
_Switch = Annotated[bool, SWITCH]
_EAGERNESS = Rule("low, medium or high", lambda value: isinstance(value, str) and value in EAGERNESS)


@dataclass(frozen=True)
class CallSettings:
    """A call's settings, checked. `changed` makes a new set from the keywords of `CallOptions`."""

    instructions: Annotated[str, Rule("a str", lambda value: isinstance(value, str), shows_value=False)] = ""
    sample_rate: Annotated[int, between(1, UNLIMITED)] = 16_000
    detect_turns: _Switch = True
    speech_threshold: Annotated[float, between(0.0, 1.0)] = 0.5
    prefix_seconds: Annotated[float, between(0.0, 5.0)] = 0.3
    silence_seconds: Annotated[float | None, between(0.0, 10.0)] = None
    eagerness: Annotated[str | None, _EAGERNESS] = None
    idle_seconds: Annotated[float | None, between(0.1, 3600.0)] = None
    auto_reply: _Switch = True
    interruptible: _Switch = True
    follow_playback: _Switch = True
    transcribe: _Switch = False
    transcribe_only: _Switch = False
    language: str | None = None
    context: Annotated[int, between(64, UNLIMITED)] = 32_768
    keep: Annotated[float, between(0.0, 1.0)] = 0.5
    options: Options = field(default_factory=Options)
    inputs: InputOptions = field(default_factory=InputOptions)

    def __post_init__(self) -> None:
        check_fields(self)
        check_rate(self.sample_rate)
        transcription_prompt(self.language, None, None)
        if self.inputs.fps > MAX_FPS:
            raise InputError(f"a call's fps may be at most {MAX_FPS}, not {self.inputs.fps:g}")

    @property
    def wants_turn_model(self) -> bool:
        return self.detect_turns and (self.eagerness is not None or self.silence_seconds is None)

    @property
    def chosen_eagerness(self) -> Eagerness:
        return EAGERNESS[self.eagerness or "medium"]

    def silence_limit(self, *, with_turn_model: bool) -> float:
        """The seconds of silence that always end a turn."""
        if self.silence_seconds is not None:
            return self.silence_seconds
        return self.chosen_eagerness.limit if with_turn_model else TIMER_SECONDS

    def changed(self, given: Mapping[str, Any]) -> CallSettings:
        check_names(given, CallOptions)
        own = {name: value for name, value in given.items() if name not in ChatOptions.__annotations__}
        options = self.options.changed(**pick(given, ReplyOptions))
        return replace(self, options=options, inputs=replace(self.inputs, **pick(given, MediaOptions)), **own)
