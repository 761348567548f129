"""Settings for a request and for one item in it. The only place where ms-swift's variables are read."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from runtime.errors import InputError
from runtime.inputs.sources import Fetch, fetch_any
from runtime.validation import Rule, check_fields, is_number

T = TypeVar("T")

_HUGE = 1e15  # above any real setting, and small enough that the arithmetic stays finite
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def _variable(name: str, default: T, parse: Callable[[str], T]) -> T:
    text = os.environ.get(name, "").strip()
    try:
        return parse(text.lower()) if text else default
    except (KeyError, ValueError, OverflowError):
        raise InputError(f"the environment variable {name} cannot be {text!r}") from None


def _whole(text: str) -> int:
    return int(float(text))  # "1e8" is a common way to write a pixel budget


def audio_output_enabled() -> bool:
    """Whether to load the Talker and Code2Wav when the caller does not say."""
    return _variable("ENABLE_AUDIO_OUTPUT", True, _SWITCHES.__getitem__)


def _is_positive(value: Any) -> bool:
    return value is None or (is_number(value) and 0 < value < _HUGE)


_ABOVE_ZERO = Rule(f"a number above 0 and below {_HUGE:g}", _is_positive)
_FROM_ZERO = Rule(f"a number from 0 and below {_HUGE:g}", lambda n: _is_positive(n) or (is_number(n) and n == 0))
_FRAME_SAMPLING = Rule("'qwen' or 'vllm'", lambda value: value in ("qwen", "vllm"))
_Switch = Annotated[bool | None, Rule("true or false", lambda value: value in (True, False))]
_Amount = Annotated[float | None, _ABOVE_ZERO]
_Budget = Annotated[int | None, _ABOVE_ZERO]


@dataclass(frozen=True)
class Limits:
    """What a request may bring. The context bounds what is kept; these bound the work of getting there."""

    items: int = 1024
    bytes: int = 4 << 30  # of all files together
    text_characters: int = 4_000_000
    pixels: int = 150_000_000  # of one image or frame, before resizing
    seconds: float = 6 * 3600  # used of one clip or video
    frames: int = 16_384  # taken from one video


@dataclass(frozen=True)
class InputOptions:
    """How a request's media are read and sized. Defaults come from ms-swift's variables, read when it is made."""

    use_audio_in_video: _Switch = None  # None: USE_AUDIO_IN_VIDEO, or else yes
    frame_sampling: Annotated[Literal["qwen", "vllm"], _FRAME_SAMPLING] = "qwen"
    fps: Annotated[float, _ABOVE_ZERO] = field(default_factory=lambda: _variable("FPS", 2.0, float))
    min_frames: Annotated[int, _ABOVE_ZERO] = field(default_factory=lambda: _variable("FPS_MIN_FRAMES", 4, _whole))
    max_frames: Annotated[int, _ABOVE_ZERO] = field(default_factory=lambda: _variable("FPS_MAX_FRAMES", 768, _whole))
    image_max_tokens: _Budget = field(default_factory=lambda: _variable("IMAGE_MAX_TOKEN_NUM", None, _whole))
    video_max_tokens: _Budget = field(default_factory=lambda: _variable("VIDEO_MAX_TOKEN_NUM", None, _whole))
    video_total_pixels: _Budget = field(default_factory=lambda: _variable("VIDEO_TOTAL_PIXELS", None, _whole))
    # Left free when videos are scaled to fit, up to a quarter of the context.
    reply_tokens: Annotated[int, _FROM_ZERO] = 4096
    enable_thinking: _Switch = None  # for the chat template; None leaves it unset
    trust_tags: _Switch = None  # whether users and tools may spell the tool and think tags too
    limits: Limits = Limits()
    fetch: Fetch = fetch_any

    def __post_init__(self) -> None:
        check_fields(self)
        if self.use_audio_in_video is None:
            default = _variable("USE_AUDIO_IN_VIDEO", True, _SWITCHES.__getitem__)
            object.__setattr__(self, "use_audio_in_video", default)


@dataclass(frozen=True)
class ItemOptions:
    """What may stand beside a medium in its part, under the names that qwen-omni-utils uses."""

    audio_start: Annotated[float, _FROM_ZERO] = 0.0
    audio_end: _Amount = None
    sample_rate: _Amount = None  # of an array or of headerless bytes
    format: str | None = None  # matters for headerless bytes only
    min_pixels: _Amount = None
    max_pixels: _Amount = None
    resized_height: _Amount = None
    resized_width: _Amount = None
    total_pixels: _Amount = None
    video_start: Annotated[float, _FROM_ZERO] = 0.0
    video_end: _Amount = None
    fps: _Amount = None
    sample_fps: _Amount = None  # of a list of frames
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
    "audio": ("audio_start", "audio_end", "sample_rate", "format"),
    "image": _SIZES,
    "video": (*_SIZES, "total_pixels", "fps", "sample_fps", *FILE_SAMPLING, "use_audio_in_video"),
}
