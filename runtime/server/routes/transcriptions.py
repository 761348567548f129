"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field
from starlette.datastructures import FormData, UploadFile

from runtime import Segment, Transcript, transcription_prompt
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json, event_stream, json_response, token_usage
from runtime.server.service import service_of

_MAX_FIELDS = 64
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}

router = APIRouter()


class TranscriptionRequest(Fields):
    """The form of a transcription or translation request, apart from its file."""

    model_config = ConfigDict(strict=False)  # a form has only strings

    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    language: str | None = None
    to_language: str | None = None  # vLLM's
    prompt: str = Field("", max_length=16_384)
    keywords: list[str] = Field([])
    temperature: float | None = None
    seed: int | None = None
    stream: bool = False
    timestamp_granularities: list[Literal["segment"]] = Field([])
    chunking_strategy: Literal["auto"] = "auto"
    model: str = ""

    def instruction(self, translate_to: str | None) -> str:
        """OpenAI's `prompt` is context, such as names or the text so far, where the Python API's is the instruction."""
        context = " ".join([self.prompt, ", ".join(self.keywords)]).strip()
        wanted = transcription_prompt(self.language, self.to_language or translate_to, None)
        return f"Context: {context}\n{wanted}" if context else wanted


@router.post("/v1/audio/transcriptions")
async def transcribe(request: Request) -> Response:
    return await _answer(request, None)


@router.post("/v1/audio/translations")
async def translate(request: Request) -> Response:
    return await _answer(request, "en")


async def _answer(request: Request, translate_to: str | None) -> Response:
    async with request.form(max_files=1, max_fields=_MAX_FIELDS) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise invalid("file", "send the recording as a file in a multipart form")
        asked, audio = TranscriptionRequest.model_validate(_fields(form)), await file.read()
    options = asked.given("temperature", "seed") | {"prompt": asked.instruction(translate_to)}
    made = service_of(request).transcribe(audio, **options)
    if asked.stream:
        if asked.response_format not in ("json", "text"):
            raise invalid("stream", f"{asked.response_format} cannot be streamed")
        return event_stream(_as_events(made))
    *_, transcript = [item async for item in made]
    assert isinstance(transcript, Transcript)
    if asked.response_format == "json":
        response = json_response({"text": transcript.text, "usage": _usage(transcript)})
    elif asked.response_format == "verbose_json":
        response = json_response(_verbose(transcript, asked.to_language or translate_to or asked.language))
    else:
        response = Response(transcript.render(asked.response_format), media_type=_MEDIA_TYPES[asked.response_format])
    response.headers["x-finish-reason"] = _finish_reason(transcript)
    return response


def _finish_reason(transcript: Transcript) -> str:
    return "length" if any(segment.looped for segment in transcript.segments) else "stop"


def _fields(form: FormData) -> Json:
    names = [name for name in form if name != "file" and form[name] != ""]
    for name in names:
        if not name.endswith("[]") and len(form.getlist(name)) > 1:
            raise invalid(name, "it may be given only once")
    return {name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name] for name in names}


def _usage(transcript: Transcript) -> Json:
    heard = transcript.usage.audio_tokens
    details = {"audio_tokens": heard, "text_tokens": transcript.usage.prompt_tokens - heard}
    return token_usage(transcript.usage) | {"type": "tokens", "input_token_details": details}


def _verbose(transcript: Transcript, language: str | None) -> Json:
    """Whisper's scores for each segment have no counterpart, and are left out."""
    return {
        "text": transcript.text,
        "language": language if language and language.lower() != "auto" else "unknown",
        "duration": transcript.seconds,
        "segments": [{"id": index} | vars(segment) for index, segment in enumerate(transcript.segments)],
        "usage": {"type": "duration", "seconds": transcript.seconds},
    }


async def _as_events(made: AsyncGenerator[Segment | Transcript, None]) -> AsyncGenerator[Json, None]:
    separator = ""
    async with aclosing(made):
        async for item in made:
            if isinstance(item, Transcript):
                ending = {"usage": _usage(item), "finish_reason": _finish_reason(item)}
                yield {"type": "transcript.text.done", "text": item.text} | ending
            else:
                yield {"type": "transcript.text.delta", "delta": separator + item.text}
                separator = "\n"
