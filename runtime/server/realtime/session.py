"""The protocol's session object, and the settings of a call that it stands for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from runtime.server.context import CURRENT
from runtime.server.json_sse import Fields, Json
from runtime.server.realtime.audio_codec import Format
from runtime.server.realtime.outbox import new_id
from runtime.server.routes.reply_request import Sampling, SpeechSampling
from runtime.server.service import Service
from runtime.server.voices import VoiceName, choose_voice

_EXTRAS = {*Sampling.model_fields, *SpeechSampling.model_fields}  # as in chat completions
_NESTED = ("audio", "input", "output")  # an update keeps what it leaves out of these, and replaces anything else whole


class _Detection(Fields):
    """How the server finds the end of a turn, and what it then does."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=5000)
    silence_duration_ms: int = Field(default=500, ge=0, le=10_000)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = Field(default=None, ge=100, le=3_600_000)

    def ending(self) -> Json:
        if self.type == "server_vad":
            return {"silence_seconds": self.silence_duration_ms / 1000, "eagerness": None}
        return {"silence_seconds": None, "eagerness": "medium" if self.eagerness in (None, "auto") else self.eagerness}


class _Transcription(Fields):
    """Asks for a transcript of each of the user's turns."""

    language: str | None = None
    languages: list[str] | None = None
    # Hints, which are not used.
    model: str | None = None
    prompt: str | None = None
    delay: str | None = None
    keywords: list[str] | None = None

    @property
    def sole_language(self) -> str | None:
        if self.languages and len(self.languages) == 1:
            return self.language or self.languages[0]
        return self.language or None


class _Input(Fields):
    """The client's audio."""

    format: Format = Format(rate=24000)
    turn_detection: _Detection | None = None
    transcription: _Transcription | None = None
    noise_reduction: Json | None = None  # not used


class _Output(Fields):
    """The model's speech."""

    format: Format = Format(rate=24000)
    voice: VoiceName | None = None
    speed: float = Field(default=1.0, ge=1, le=1)


class _Audio(Fields):
    """Audio settings in each direction."""

    input: _Input = _Input()
    output: _Output = _Output()


class _Tool(Fields):
    """A function that the model may call."""

    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.given("name", "description", "parameters", "strict")}


class _ForcedTool(Fields):
    """A function that the model must call."""

    type: Literal["function"]
    name: str


class _Retention(Fields):
    """The share of the context that is kept when the history is trimmed."""

    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)


class Session(Sampling, SpeechSampling):
    """A realtime session's settings. `changed` applies an update, and `settings` gives `Omni.live`'s keywords."""

    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(["audio"], min_length=1)
    audio: _Audio = _Audio()
    tools: list[_Tool] = Field([])
    tool_choice: _ForcedTool | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    truncation: _Retention | Literal["auto"] = "auto"

    # Only the value that asks for nothing can be honoured.
    include: list[str] | None = Field(None, max_length=0)

    # These never change a reply.
    id: str = ""
    object: Literal["realtime.session", "realtime.transcription_session"] = "realtime.session"
    model: str = ""
    tracing: Json | Literal["auto"] | None = None
    reasoning: Json | None = None

    @classmethod
    def opening(cls, service: Service) -> Session:
        return cls.model_validate(
            {
                "id": new_id("sess"),
                "model": service.settings.model_name,
                "output_modalities": ["audio" if service.omni.voices else "text"],
                "audio": {"input": {"turn_detection": {}}},
            }
        )

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def as_json(self) -> Json:
        shown = self.model_dump(exclude_none=True)
        shown["audio"]["input"] = dict.fromkeys(_Input.model_fields) | shown["audio"]["input"]
        if self.type == "realtime":
            return shown
        audio = {"input": shown["audio"]["input"]}
        return {"id": self.id, "type": self.type, "object": "realtime.transcription_session", "audio": audio}

    def changed(self, update: Json) -> Session:
        return Session.model_validate(_merged(self.model_dump(exclude_none=True), update))

    def settings(self, service: Service) -> dict[str, Any]:
        heard, most = self.audio.input, service.settings.max_audio_seconds
        detection = heard.turn_detection or _Detection()
        choice = self.tool_choice
        voice = (
            choose_voice(self.audio.output.voice, service.omni.voices, "audio.output.voice") if self.speaks else None
        )
        return {name: getattr(self, name) for name in _EXTRAS} | {
            "cache_salt": CURRENT.get().cache_salt(self.cache_salt),
            "instructions": self.instructions,
            "voice": voice,
            "tools": [tool.for_chat() for tool in self.tools] or None,
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": choice.given("name")},
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_tokens if self.max_output_tokens == "inf" else self.max_output_tokens,
            "max_audio_seconds": min(most, self.max_audio_seconds or most),
            "sample_rate": heard.format.sample_rate,
            "detect_turns": heard.turn_detection is not None,
            "speech_threshold": detection.threshold,
            "prefix_seconds": detection.prefix_padding_ms / 1000,
            **detection.ending(),
            "idle_seconds": detection.idle_timeout_ms and detection.idle_timeout_ms / 1000,
            "auto_reply": detection.create_response,
            "interruptible": detection.interrupt_response,
            "follow_playback": False,  # the client knows better, and truncates
            "transcribe": heard.transcription is not None,
            "transcribe_only": self.type == "transcription",
            "language": heard.transcription and heard.transcription.sole_language,
            "keep": 0.5 if self.truncation == "auto" else self.truncation.retention_ratio,
        }


def _merged(old: Json, update: Json) -> Json:
    nested = (name for name in _NESTED if name in old and isinstance(update.get(name), dict))
    return old | update | {name: _merged(old[name], update[name]) for name in nested}
