"""The keyword options of `Omni`'s methods: each one's name, type, rule and help, written once.

Editors and mypy read these classes, and so do the checks, `generate`, the command line and the server. To add an
option, add a line to the class whose users should take it. `omni --help` imports this, so it must not import torch.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from runtime._core import TOP_SCORES
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.messages import Tools
from runtime.inputs.options import Limits
from runtime.inputs.sources import Fetch
from runtime.validation import SWITCH, Rule, between, is_number

UNLIMITED = 1 << 30  # the context is the limit
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024

SpeechFilter = Callable[[Iterator[str]], Iterable[str]]


def _are_stops(value: object) -> bool:
    stops = value if isinstance(value, list | tuple) else [value]
    return len(stops) <= MAX_STOPS and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in stops)


_STOPS = Rule(f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS:,} characters", _are_stops, shows_value=False)
_STOP_IDS = Rule(
    f"a list of up to {MAX_STOPS} token ids",
    lambda ids: isinstance(ids, list | tuple) and len(ids) <= MAX_STOPS and all(is_number(n, int) for n in ids),
    shows_value=False,
)
_FILTER = Rule(
    "a plain function from an iterator of text to an iterable of text",
    lambda hook: callable(hook) and not inspect.isasyncgenfunction(hook),
    shows_value=False,
)
_SALT = Rule(
    "a string of 1 to 1,024 characters", lambda salt: isinstance(salt, str) and 0 < len(salt) <= 1024, shows_value=False
)
AUDIO_SECONDS = between(0.0, 1e6)
Temperature = Annotated[float | None, between(0.0, 100.0), "0 always takes the likeliest token"]
TopK = Annotated[int | None, between(-1, UNLIMITED), "draw from this many of the likeliest tokens; 0 keeps all"]
TopP = Annotated[float | None, between(0.0, 1.0), "draw from the likeliest tokens that add up to this probability"]
RepetitionPenalty = Annotated[float | None, between(0.01, 100.0), "above 1 discourages repeats"]


class _Seed(TypedDict, total=False):
    """Text and speech share one seed."""

    seed: Annotated[int | None, between(-(1 << 63), (1 << 64) - 1), "makes a run repeat"]


class _Timeout(TypedDict, total=False):
    """For Python and the command line; the server's clients cannot set it."""

    timeout: Annotated[float | None, between(0.0, math.inf), "seconds that the request may take"]


class _CacheSalt(TypedDict, total=False):
    """For callers who must not learn, from cache hits, what others have sent."""

    cache_salt: Annotated[str | None, _SALT, "shares cached work only with requests of the same salt"]


class TransformersSampling(TypedDict, total=False):
    """Sampling options that transformers also has, so `generate` and a checkpoint's defaults may set them too."""

    temperature: Temperature
    top_k: TopK
    top_p: TopP
    min_p: Annotated[float | None, between(0.0, 1.0), "drop tokens below this share of the likeliest's probability"]
    repetition_penalty: RepetitionPenalty


class SamplingOptions(TransformersSampling, _Seed, total=False):
    """How the Thinker draws its tokens, wherever it runs. None takes the checkpoint's default."""

    presence_penalty: Annotated[float | None, between(-100.0, 100.0), "taken from the score of a token already drawn"]
    frequency_penalty: Annotated[float | None, between(-100.0, 100.0), "likewise, for each time that it was drawn"]
    max_tokens: Annotated[int | None, between(1, UNLIMITED), "the longest that the text may be"]


class TextOptions(SamplingOptions, total=False):
    """A reply's text. Each is also a flag of `omni chat`, and a field of chat and realtime requests."""

    min_tokens: Annotated[int | None, between(0, UNLIMITED), "the shortest that the text may be"]
    stop: Annotated[str | Sequence[str] | None, _STOPS, "end the reply before this; may repeat"]
    stop_token_ids: Annotated[Sequence[int] | None, _STOP_IDS, "end the reply at this token too; may repeat"]
    ignore_eos: Annotated[bool | None, SWITCH, "write on past the model's own end token"]
    skip_special_tokens: Annotated[bool | None, SWITCH, "leave special tokens out of the text (yes)"]


class SpeechOptions(_Seed, total=False):
    """A reply's speech. Each is also a flag of `omni chat` and `omni speak`, and a field of requests that speak."""

    max_audio_seconds: Annotated[float | None, AUDIO_SECONDS, "the longest that the speech may be"]
    min_audio_seconds: Annotated[float | None, AUDIO_SECONDS, "the shortest that the speech may be"]
    talker_temperature: Temperature
    talker_top_k: TopK
    talker_top_p: TopP
    talker_repetition_penalty: RepetitionPenalty


class SpeakOptions(SpeechOptions, _Timeout, _CacheSalt, total=False):
    """What `Omni.speak` takes."""

    voice: str | None  # "auto", the default, speaks if the model can; None is text only


class ReplyOptions(TextOptions, SpeakOptions, total=False):
    """All that shapes a reply. The server and the command line map the ones added here by hand."""

    logprobs: Annotated[int | None, between(0, TOP_SCORES), "how many alternatives to give with each token's own"]
    tools: Tools | None
    tool_choice: str | Mapping[str, Any] | None  # this and the next two are as in OpenAI's chat completions
    parallel_tool_calls: Annotated[bool | None, SWITCH, "whether a reply may hold several calls"]
    response_format: Mapping[str, Any] | None
    speech_filter: Annotated[SpeechFilter | None, _FILTER, "turns the answer's text into the text to speak"]


class _SourceOptions(TypedDict, total=False):
    """The fields of `InputOptions` that say where media may come from, how much, and when to stop reading them."""

    limits: Limits
    fetch: Fetch
    cancellation: Cancellation | None


class MediaOptions(_SourceOptions, _CacheSalt, total=False):
    """The fields of `InputOptions`, which has their defaults and rules."""

    use_audio_in_video: bool | None
    frame_sampling: Literal["qwen", "vllm"]
    fps: float
    min_frames: int
    max_frames: int
    image_max_tokens: int | None
    video_max_tokens: int | None
    video_total_pixels: int | None
    reply_tokens: int
    enable_thinking: bool | None
    trust_tags: bool | None
    continue_final_message: bool | None


class ChatOptions(ReplyOptions, MediaOptions):
    """What `Omni.chat`, `stream`, `astream` and `count_tokens` take."""


class TranscribeOptions(SamplingOptions, _Timeout, _CacheSalt, _SourceOptions, total=False):
    """What `Omni.transcribe` takes, for each segment."""

    logprobs: int | None  # as in `ReplyOptions`; they go in each segment's `details`


class CallOptions(ChatOptions, total=False):
    """What `Omni.live` takes: those of `chat`, and the fields of `CallSettings`, which has their defaults and rules."""

    instructions: str
    sample_rate: int
    detect_turns: bool
    speech_threshold: float
    prefix_seconds: float
    silence_seconds: float | None
    eagerness: Literal["low", "medium", "high"] | None
    idle_seconds: float | None
    auto_reply: bool
    interruptible: bool
    follow_playback: bool
    transcribe: bool
    transcribe_only: bool
    language: str | None
    context: int
    keep: float
