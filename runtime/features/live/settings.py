"""A call's settings: its own, and those of `chat`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

from runtime.errors import InputError
from runtime.features.transcribe.transcriber import instruction
from runtime.inputs.audio import check_rate
from runtime.inputs.options import InputOptions
from runtime.options import Options, check_names, check_range

MAX_FPS = 30


@dataclass(frozen=True)
class CallSettings:
    instructions: str = ""
    sample_rate: int = 16_000
    detect_turns: bool = True
    speech_threshold: float = 0.5
    prefix_seconds: float = 0.3
    silence_seconds: float = 0.5
    auto_reply: bool = True
    interruptible: bool = True
    follow_playback: bool = True
    transcribe: bool = False
    language: str | None = None
    context: int = 32_768
    keep: float = 0.5
    options: Options = field(default_factory=Options)
    inputs: InputOptions = field(default_factory=InputOptions)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            default = getattr(CallSettings, name, None)
            if isinstance(default, bool | str) and not isinstance(value, type(default)):
                raise InputError(f"{name} must be a {type(default).__name__}, not a {type(value).__name__}")
            if type(default) in (int, float):
                check_range(name, "None" if value is None else value)
        check_rate(self.sample_rate)
        instruction(self.language, None, None)
        if self.inputs.fps > MAX_FPS:
            raise InputError(f"a call's fps may be at most {MAX_FPS}, not {self.inputs.fps:g}")

    def changed(self, given: dict[str, Any]) -> CallSettings:
        groups = [
            {f.name for f in fields(kind)} - {"options", "inputs"} for kind in (CallSettings, Options, InputOptions)
        ]
        check_names(given, set().union(*groups))
        own, options, inputs = ({name: given[name] for name in given.keys() & group} for group in groups)
        return replace(self, options=replace(self.options, **options), inputs=replace(self.inputs, **inputs), **own)
