"""Settings for a request and for one item in it. The only place where ms-swift's variables are read."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from runtime.errors import InputError
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.sources import Fetch, fetch_any
from runtime.validation import SWITCH, Rule, at_least, check_fields, is_number

_HUGE = 1e15  # above any real setting, and small enough that the arithmetic stays finite
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class _Unset(float):
    """A default that can be told from the same number given by a caller."""


def _from(least: float) -> Rule:
    return Rule(f"a number from {least:g} and below {_HUGE:g}", lambda n: is_number(n) and least <= n < _HUGE)


def _instance(kind: type) -> Rule:
    return Rule(f"a {kind.__name__}", lambda value: isinstance(value, kind))


_ABOVE_ZERO = Rule(f"a number above 0 and below {_HUGE:g}", lambda n: is_number(n) and 0 < n < _HUGE)
_FRAME_SAMPLING = Rule("'qwen' or 'vllm'", lambda value: value in ("qwen", "vllm"))
_Switch = Annotated[bool | None, SWITCH._replace(accepts=lambda value: value in (True, False))]  # 0 and 1 too
_Start = Annotated[float, _from(0)]
_End = Annotated[float | None, _ABOVE_ZERO]
_FPS = _from(1e-5)  # a frame a day, or so
_Rate = Annotated[float | None, _FPS]
_Amount = Annotated[float | None, _from(1)]
_Budget = Annotated[int | None, _from(1)]
_LIMIT = Rule("a number of at least 0", lambda n: is_number(n) and n >= 0)


def _whole(text: str) -> int:
    return int(float(text))  # "1e8" is a common way to write a pixel budget


def _ratio(text: str) -> float:
    above, _, below = text.partition("/")  # FFmpeg writes a rate as "30/1"
    return float(above) / float(below or 1)


# For each setting: its variable, how that is read, and the default.
_VARIABLES: dict[str, tuple[str, Callable[[str], Any], Any]] = {
    "use_audio_in_video": ("USE_AUDIO_IN_VIDEO", _SWITCHES.__getitem__, True),
    "fps": ("FPS", _ratio, 2.0),
    "min_frames": ("FPS_MIN_FRAMES", _whole, 4),
    "max_frames": ("FPS_MAX_FRAMES", _whole, 768),
    "image_max_tokens": ("IMAGE_MAX_TOKEN_NUM", _whole, None),
    "video_max_tokens": ("VIDEO_MAX_TOKEN_NUM", _whole, None),
    "video_total_pixels": ("VIDEO_TOTAL_PIXELS", _whole, None),
}


def _variable(name: str, parse: Callable[[str], Any], default: Any) -> Any:
    if not (text := os.environ.get(name, "").strip()):
        return default
    with suppress(KeyError, ValueError, ArithmeticError):
        if isinstance(value := parse(text.lower()), bool) or _ABOVE_ZERO.accepts(value):
            return value
    raise InputError(f"the environment variable {name} cannot be {text!r}")


def audio_output_enabled() -> bool:
    """Whether to load the Talker and Code2Wav when the caller does not say."""
    return bool(_variable("ENABLE_AUDIO_OUTPUT", _SWITCHES.__getitem__, True))


@dataclass(frozen=True)
class Limits:
    """What a request may bring. The context bounds what is kept; these bound the work of getting there."""

    items: Annotated[int, _LIMIT] = 1024
    bytes: Annotated[int, _LIMIT] = 4 << 30  # of all files together
    text_characters: Annotated[int, _LIMIT] = 4_000_000
    pixels: Annotated[int, _LIMIT] = 150_000_000  # of one image or frame, before resizing
    seconds: Annotated[float, _LIMIT] = 6 * 3600  # used of one clip or video
    frames: Annotated[int, _LIMIT] = 16_384  # taken from one video
    total_image_pixels: Annotated[int, _LIMIT] = 2 * 10**9  # of all images and listed frames, before resizing
    total_video_pixels: Annotated[int, _LIMIT] = 10**12  # of all the frames that video files must decode

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class InputOptions:
    """How a request's media are read and sized. Read a field that has one of ms-swift's variables with `setting`."""

    use_audio_in_video: _Switch = None
    frame_sampling: Annotated[Literal["qwen", "vllm"], _FRAME_SAMPLING] = "qwen"
    fps: Annotated[float, _FPS] = _Unset(2.0)  # lists of frames and cameras read this, and never the variable FPS
    min_frames: _Budget = None
    max_frames: _Budget = None
    image_max_tokens: _Budget = None
    video_max_tokens: _Budget = None
    video_total_pixels: _Budget = None
    # Left free when videos are scaled to fit, up to a quarter of the context.
    reply_tokens: Annotated[int, _from(0)] = 4096
    enable_thinking: _Switch = None  # for the chat template; None leaves it unset
    trust_tags: _Switch = None  # whether users and tools may spell the tool and think tags too
    continue_final_message: _Switch = None  # the reply carries on the last message, which is the assistant's
    limits: Annotated[Limits, _instance(Limits)] = Limits()
    fetch: Annotated[Fetch, Rule("a function from a location and a limit to bytes", callable)] = fetch_any
    cancellation: Annotated[Cancellation | None, _instance(Cancellation)] = None
    cache_salt: str | None = None  # `Options` checks it

    def __post_init__(self) -> None:
        check_fields(self)

    def setting(self, name: str) -> Any:
        """The field, its variable or its default. A variable may be stray, so it is read only when it is needed."""
        given = getattr(self, name)
        return _variable(*_VARIABLES[name]) if given is None or isinstance(given, _Unset) else given


@dataclass(frozen=True)
class ItemOptions:
    """What may stand beside a medium in its part, under the names that qwen-omni-utils uses."""

    audio_start: _Start = 0.0
    audio_end: _End = None
    audio_track: Annotated[int | None, at_least(0)] = None  # counted from 0; None is the file's default
    sample_rate: _Amount = None  # of an array or of headerless bytes
    format: str | None = None  # matters for headerless bytes only
    min_pixels: _Amount = None
    max_pixels: _Amount = None
    resized_height: _Amount = None
    resized_width: _Amount = None
    total_pixels: _Amount = None
    video_start: _Start = 0.0
    video_end: _End = None
    fps: _Rate = None
    sample_fps: _Rate = None  # of a list of frames
    nframes: _Amount = None
    min_frames: _Amount = None
    max_frames: _Amount = None
    use_audio_in_video: _Switch = None

    def __post_init__(self) -> None:
        check_fields(self)
        for kind, start, end in (
            ("audio", self.audio_start, self.audio_end),
            ("video", self.video_start, self.video_end),
        ):
            if end is not None and end <= start:
                raise InputError(f"{kind}_end ({end}) must come after {kind}_start ({start})")
        if self.fps and self.nframes:
            raise InputError("give fps or nframes, not both")
        if (self.resized_height is None) != (self.resized_width is None):
            raise InputError("give resized_height and resized_width together")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")


_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
FILE_SAMPLING = ("video_start", "video_end", "nframes", "min_frames", "max_frames")
ITEM_OPTIONS = {
    "audio": ("audio_start", "audio_end", "audio_track", "sample_rate", "format"),
    "image": _SIZES,
    "video": (*_SIZES, "total_pixels", "fps", "sample_fps", *FILE_SAMPLING, "use_audio_in_video", "audio_track"),
}
