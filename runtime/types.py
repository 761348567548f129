"""The events and results that callers receive."""

from __future__ import annotations

import html
import json
import os
import wave
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from runtime.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

TextFinishReason = Literal["stop", "tool_calls", "length"]
AudioFinishReason = Literal["stop", "audio_length", "speech_cap"]
FinishReason = Literal[TextFinishReason, AudioFinishReason]
TRANSCRIPT_FORMATS = ("text", "json", "srt", "vtt")
_AUDIO_SUFFIXES = {"": "wav", "ogg": "opus"} | {name: name for name in ("wav", "flac", "mp3", "opus", "aac", "pcm")}
_TRANSCRIPT_SUFFIXES = {"": "text", "txt": "text"} | {name: name for name in TRANSCRIPT_FORMATS}


@dataclass(frozen=True)
class ItemUsage:
    """What was used of one medium."""

    kind: Literal["audio", "image", "video"]
    name: str  # where it stands in the messages
    visual_tokens: int = 0
    audio_tokens: int = 0
    frames: int = 0
    width: int = 0
    height: int = 0
    fps: float = 0.0  # of the frames chosen
    audio_seconds: float = 0.0
    interleave: tuple[int, ...] = ()  # of a video with audio: the lengths of its runs of video and audio tokens in turn


@dataclass(frozen=True)
class Usage:
    """The tokens that a request used, in all and for each medium."""

    prompt_tokens: int
    audio_tokens: int = 0
    image_tokens: int = 0
    video_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    items: tuple[ItemUsage, ...] = ()


@dataclass(frozen=True)
class Timings:
    """Seconds from the call to each moment; None for a moment that never came."""

    prepared: float  # media decoded and the prompt tokenised
    admitted: float | None  # given a slot and pages
    encoded: float | None  # the last encoder slice finished
    first_token: float | None
    first_frame: float | None  # the Talker and MTP gave the first codes
    first_audio: float | None  # the first samples reached the host
    last_token: float | None
    finished: float
    gaps: float  # the time for which a player that started on the first packet had nothing to play


@dataclass(frozen=True)
class Logprob:
    """A token and its log-probability, before penalties and temperature."""

    token_id: int
    utf8: bytes  # may be part of a character; empty for a special token
    logprob: float
    top: tuple[Logprob, ...] = ()  # the likeliest tokens at this place, best first

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True)
class TextDelta:
    """The next piece of the answer's text."""

    text: str
    logprobs: tuple[Logprob, ...] = ()  # if asked for: of the tokens drawn since the last delta of either kind
    usage: Usage | None = field(default=None, compare=False, repr=False)  # so far; `cached_tokens` is not yet known


@dataclass(frozen=True)
class ReasoningDelta:
    """The next piece of the reasoning that comes before the answer. It is never spoken."""

    text: str
    logprobs: tuple[Logprob, ...] = ()
    usage: Usage | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks the caller to run."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, value: object) -> dict[str, Any]:
        """The message that answers this call. Anything but a string is sent as JSON."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": content}

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, eq=False)
class AudioChunk:
    """The next packet of speech: mono samples from -1 to 1, at 24 kHz."""

    samples: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Reply:
    """A whole reply. It is the last event of a stream."""

    text: str  # the answer, without reasoning and well-formed tool calls
    token_ids: list[int]  # all that was drawn, those included
    audio: NDArray[np.float32] | None  # None when no voice was asked for
    sample_rate: int
    finish_reason: FinishReason  # one of the two below: tool calls, else cut speech, else the text's
    usage: Usage
    timings: Timings
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] | None = None  # if asked for: one for each of `token_ids`
    text_finish_reason: TextFinishReason = "stop"
    audio_finish_reason: AudioFinishReason | None = None  # None when no voice was asked for

    @property
    def message(self) -> dict[str, Any]:
        """This reply as a turn of the conversation, in OpenAI's form."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": [call.as_openai() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the speech in the format that the suffix names. WAV is 16-bit mono."""
        if self.audio is None:
            raise ValueError("this reply has no speech: ask for a voice")
        if (form := audio_format_of(path)) != "wav":
            from runtime.encoding import encode_audio  # it needs PyAV

            Path(path).write_bytes(encode_audio(self.audio, form))
            return
        with Path(path).open("wb") as file, wave.open(file, "wb") as out:
            out.setparams((1, 2, self.sample_rate, len(self.audio), "NONE", ""))
            out.writeframes((self.audio * 32767).round().astype("<i2").tobytes())


Event = TextDelta | ReasoningDelta | ToolCall | AudioChunk | Reply


@dataclass(frozen=True)
class SegmentDetails:
    """How a segment's text came about."""

    usage: Usage  # of the recording so far
    temperature: float
    logprobs: tuple[Logprob, ...] | None  # if asked for: one for each token drawn
    speech_probability: float  # the highest that the voice detector gave to any moment of it


@dataclass(frozen=True)
class Segment:
    """The text of one stretch of a recording, with its times."""

    start: float  # seconds into the recording
    end: float
    text: str
    looped: bool = False  # the model ran on twice, or past max_tokens, so its text was cut and may be wrong
    retried: bool = False  # it ran on at first, and this text was sampled with a repetition penalty
    details: SegmentDetails | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Transcript:
    """A recording's text, in timed segments."""

    segments: tuple[Segment, ...]
    seconds: float  # of the whole recording
    usage: Usage  # of all requests together

    @property
    def text(self) -> str:
        """A line for each segment."""
        return "\n".join(segment.text for segment in self.segments)

    def render(self, form: str = "text") -> str:
        if form not in TRANSCRIPT_FORMATS:
            raise InputError(f"unknown format {form!r}; choose from {', '.join(TRANSCRIPT_FORMATS)}")
        if form == "text":
            return f"{self.text}\n"
        if form == "json":
            segments = [{k: v for k, v in vars(segment).items() if k != "details"} for segment in self.segments]
            document = {"text": self.text, "seconds": self.seconds, "segments": segments}
            return json.dumps(document, ensure_ascii=False, indent=2) + "\n"
        if form == "srt":
            cues = enumerate(self.segments, start=1)
            return "".join(f"{number}\n{_cue(cue, ',', cue.text.replace('-->', '->'))}" for number, cue in cues)
        return "WEBVTT\n\n" + "".join(_cue(cue, ".", html.escape(cue.text, quote=False)) for cue in self.segments)

    def save(self, path: str | os.PathLike[str], form: str | None = None) -> None:
        Path(path).write_text(self.render(form or transcript_format_of(path)), encoding="utf-8")


def audio_format_of(path: str | os.PathLike[str]) -> str:
    return _format_of(path, _AUDIO_SUFFIXES)


def transcript_format_of(path: str | os.PathLike[str]) -> str:
    return _format_of(path, _TRANSCRIPT_SUFFIXES)


def _format_of(path: str | os.PathLike[str], formats: dict[str, str]) -> str:
    if (suffix := Path(path).suffix[1:].lower()) not in formats:
        known = ", ".join(f".{name}" for name in sorted(formats) if name)
        raise InputError(f"cannot write {Path(path).name}: the suffix must be one of {known}")
    return formats[suffix]


def _cue(segment: Segment, point: str, text: str) -> str:
    lines = "\n".join(line for line in text.splitlines() if line.strip())  # a blank line would end the cue
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{lines}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


@dataclass(frozen=True)
class SpeechStarted:
    """The user has begun a turn of a call."""

    id: str  # that the turn will have in the history
    seconds: float  # where its audio begins, in all that was pushed


@dataclass(frozen=True)
class SpeechStopped:
    """The user's turn has ended."""

    id: str
    seconds: float  # where its audio is cut
    last_word: float  # where the detector last heard speech


@dataclass(frozen=True)
class IdleTimeout:
    """Nothing has been said for `idle_seconds`. A silent turn and a reply follow."""

    id: str
    start: float  # of the silence, in all the audio that was pushed
    end: float


@dataclass(frozen=True, eq=False)
class TurnCommitted:
    """The user's turn is now in the call's history."""

    id: str
    pieces: list[NDArray[np.float32]] = field(repr=False)

    @property
    def samples(self) -> NDArray[np.float32]:
        """Exactly what the model hears, at 16 kHz."""
        import numpy as np

        return np.concatenate(self.pieces)


@dataclass(frozen=True)
class TurnTranscribed:
    """The text of a committed turn, in a call with `transcribe` on."""

    id: str
    transcript: Transcript


@dataclass(frozen=True)
class ReplyStarted:
    """The reply's own events follow, up to a Reply, an Interrupted or a Failed."""

    id: str
    head_start: float  # seconds for which it had been worked on; the Reply's timings count from then


@dataclass(frozen=True)
class Interrupted:
    """Stop playing this reply. Its Reply may have come already."""

    id: str
    seconds: float  # taken to have been heard
    text: str  # what the history keeps
    by_speech: bool


@dataclass(frozen=True)
class Failed:
    """A reply or a turn's transcript came to nothing. The call goes on."""

    id: str
    error: Exception


@dataclass(frozen=True)
class Trimmed:
    """The oldest messages were dropped, so that the call fits its context."""

    ids: tuple[str, ...]  # dropped from the history


CallEvent = (
    Event
    | SpeechStarted
    | SpeechStopped
    | IdleTimeout
    | TurnCommitted
    | TurnTranscribed
    | ReplyStarted
    | Interrupted
    | Failed
    | Trimmed
)
