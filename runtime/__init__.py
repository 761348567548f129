"""A low-latency runtime for Qwen3-Omni."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from runtime.errors import BusyError, EngineError, InputError, RequestCancelledError
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.options import Limits
from runtime.inputs.sources import fetch_any, fetch_within
from runtime.lru import LruCache
from runtime.models.config import CheckpointError
from runtime.types import (
    AudioChunk,
    CallEvent,
    Event,
    Failed,
    IdleTimeout,
    Interrupted,
    Logprob,
    ReasoningDelta,
    Reply,
    ReplyStarted,
    Segment,
    SpeechStarted,
    SpeechStopped,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    Trimmed,
    TurnCommitted,
    TurnTranscribed,
    Usage,
)
from runtime.validation import Rule, check_fields

if TYPE_CHECKING:
    from runtime.encoding import AUDIO_FORMATS, AudioFormat, StreamEncoder, encode_audio
    from runtime.engine.memory import WontFitError
    from runtime.features.events import Events
    from runtime.features.live.call import Call
    from runtime.features.transcribe.transcriber import transcription_prompt
    from runtime.inputs.audio import Resampler
    from runtime.keywords import CallOptions, ChatOptions, SpeakOptions, SpeechOptions, TextOptions, TranscribeOptions
    from runtime.omni import Omni

__all__ = [
    "AUDIO_FORMATS",
    "AudioChunk",
    "AudioFormat",
    "BusyError",
    "Call",
    "CallEvent",
    "CallOptions",
    "Cancellation",
    "ChatOptions",
    "CheckpointError",
    "EngineError",
    "Event",
    "Events",
    "Failed",
    "IdleTimeout",
    "InputError",
    "Interrupted",
    "Limits",
    "Logprob",
    "LruCache",
    "Omni",
    "ReasoningDelta",
    "Reply",
    "ReplyStarted",
    "RequestCancelledError",
    "Resampler",
    "Rule",
    "Segment",
    "SpeakOptions",
    "SpeechOptions",
    "SpeechStarted",
    "SpeechStopped",
    "StreamEncoder",
    "TextDelta",
    "TextOptions",
    "Timings",
    "ToolCall",
    "TranscribeOptions",
    "Transcript",
    "Trimmed",
    "TurnCommitted",
    "TurnTranscribed",
    "Usage",
    "WontFitError",
    "check_fields",
    "encode_audio",
    "fetch_any",
    "fetch_within",
    "transcription_prompt",
]

# torch takes seconds to import, and `omni --help` should not wait for it. The core may not be built yet.
_DEFERRED = {
    "AUDIO_FORMATS": "runtime.encoding",
    "AudioFormat": "runtime.encoding",
    "Call": "runtime.features.live.call",
    "Events": "runtime.features.events",
    "Omni": "runtime.omni",
    "Resampler": "runtime.inputs.audio",
    "StreamEncoder": "runtime.encoding",
    "WontFitError": "runtime.engine.memory",
    "encode_audio": "runtime.encoding",
    "transcription_prompt": "runtime.features.transcribe.transcriber",
} | dict.fromkeys(
    ["CallOptions", "ChatOptions", "SpeakOptions", "SpeechOptions", "TextOptions", "TranscribeOptions"],
    "runtime.keywords",
)


def __getattr__(name: str) -> object:
    if name not in _DEFERRED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)
