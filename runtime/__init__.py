"""A low-latency runtime for Qwen3-Omni."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from runtime.errors import BusyError, EngineError, InputError
from runtime.features.live.events import (
    CallEvent,
    Failed,
    Interrupted,
    ReplyStarted,
    SpeechStarted,
    SpeechStopped,
    Trimmed,
    TurnCommitted,
    TurnTranscribed,
)
from runtime.features.transcribe.transcript import Segment, Transcript
from runtime.models.config import CheckpointError
from runtime.types import AudioChunk, Event, Logprob, ReasoningDelta, Reply, TextDelta, Timings, ToolCall, Usage

if TYPE_CHECKING:
    from runtime.engine.memory import WontFitError
    from runtime.features.events import Events
    from runtime.features.live.call import Call
    from runtime.omni import Omni

__all__ = [
    "AudioChunk",
    "BusyError",
    "Call",
    "CallEvent",
    "CheckpointError",
    "EngineError",
    "Event",
    "Events",
    "Failed",
    "InputError",
    "Interrupted",
    "Logprob",
    "Omni",
    "ReasoningDelta",
    "Reply",
    "ReplyStarted",
    "Segment",
    "SpeechStarted",
    "SpeechStopped",
    "TextDelta",
    "Timings",
    "ToolCall",
    "Transcript",
    "Trimmed",
    "TurnCommitted",
    "TurnTranscribed",
    "Usage",
    "WontFitError",
]

# torch takes seconds to import, and `omni --help` should not wait for it.
_DEFERRED = {
    "Call": "runtime.features.live.call",
    "Events": "runtime.features.events",
    "Omni": "runtime.omni",
    "WontFitError": "runtime.engine.memory",
}


def __getattr__(name: str) -> object:
    if name not in _DEFERRED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)
