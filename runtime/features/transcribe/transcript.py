"""A transcript, and the formats that it is saved in."""

from __future__ import annotations

import html
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from runtime.errors import InputError
from runtime.types import Usage

FORMATS = ("text", "json", "srt", "vtt")


@dataclass(frozen=True)
class Segment:
    start: float  # seconds into the recording
    end: float
    text: str
    looped: bool = False  # the model ran on twice, so its text was cut and may be wrong


@dataclass(frozen=True)
class Transcript:
    segments: tuple[Segment, ...]
    seconds: float  # of the whole recording
    usage: Usage  # of all requests together

    @property
    def text(self) -> str:
        """A line for each segment."""
        return "\n".join(segment.text for segment in self.segments)

    def render(self, form: str = "text") -> str:
        if form not in FORMATS:
            raise InputError(f"unknown format {form!r}; choose from {', '.join(FORMATS)}")
        if form == "text":
            return f"{self.text}\n"
        if form == "json":
            document = {"text": self.text, "seconds": self.seconds, "segments": list(map(asdict, self.segments))}
            return json.dumps(document, ensure_ascii=False, indent=2) + "\n"
        if form == "srt":
            cues = enumerate(self.segments, start=1)
            return "".join(f"{number}\n{_cue(cue, ',', cue.text.replace('-->', '->'))}" for number, cue in cues)
        return "WEBVTT\n\n" + "".join(_cue(cue, ".", html.escape(cue.text, quote=False)) for cue in self.segments)

    def save(self, path: str | os.PathLike[str], form: str | None = None) -> None:
        Path(path).write_text(self.render(form or format_of(path)), encoding="utf-8")


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix[1:].lower()
    return suffix if suffix in FORMATS else "text"


def _cue(segment: Segment, point: str, text: str) -> str:
    lines = "\n".join(line for line in text.splitlines() if line.strip())  # a blank line would end the cue
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{lines}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
