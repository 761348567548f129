"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from __future__ import annotations

import asyncio
import secrets
import time
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field
from starlette.datastructures import FormData, UploadFile

from runtime import Omni, Segment, TextOptions, TranscribeOptions, Transcript, Usage, transcription_prompt
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json, chat_usage, event_stream, json_response, token_usage
from runtime.server.routes.replies import LEAST_LOGPROB
from runtime.server.routes.reply_request import agreed, fields_of, refused
from runtime.server.service import service_of

_MAX_FIELDS = 64
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_SEEK_RATE = 100  # Whisper counts in frames of 10 ms

router = APIRouter()


class _Sampling(fields_of(TextOptions, within=TranscribeOptions), Fields):  # type: ignore[misc]
    """The fields that shape each segment's text."""


class TranscriptionRequest(_Sampling):
    """The form of a transcription or translation request, apart from its file."""

    model_config = ConfigDict(strict=False)  # a form has only strings

    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    language: str | None = None
    to_language: str | None = None  # vLLM's
    prompt: str = Field("", max_length=16_384)
    keywords: list[str] = Field([])
    stream: bool = False
    timestamp_granularities: list[Literal["segment"]] = Field([])
    chunking_strategy: Literal["auto"] = "auto"
    model: str = ""

    # vLLM's.
    max_completion_tokens: int | None = None
    stream_include_usage: bool | None = None
    stream_continuous_usage_stats: bool | None = None
    ignore_eos: Annotated[bool, refused("a transcript ends with its speech; leave it out", False)] = False

    def options(self, translate_to: str | None) -> Json:
        longest = agreed({"max_tokens": self.max_tokens, "max_completion_tokens": self.max_completion_tokens})
        options = self.given(*_Sampling.model_fields) | {"max_tokens": longest}
        scored = {"logprobs": 0} if self.response_format == "verbose_json" else {}
        return options | scored | {"prompt": self.instruction(translate_to)}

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
    service = service_of(request)
    made = service.transcribe(audio, **asked.options(translate_to))
    if asked.stream:
        if asked.response_format not in ("json", "text"):
            raise invalid("stream", f"{asked.response_format} cannot be streamed")
        if asked.given("stream_include_usage", "stream_continuous_usage_stats"):  # only vLLM's clients send these
            return event_stream(_as_chunks(made, asked, service.settings.model_name))
        return event_stream(_as_events(made))
    *_, transcript = [item async for item in made]
    assert isinstance(transcript, Transcript)
    if asked.response_format == "json":
        response = json_response({"text": transcript.text, "usage": _usage(transcript)})
    elif asked.response_format == "verbose_json":
        language = asked.to_language or translate_to or asked.language
        response = json_response(await asyncio.to_thread(_verbose, service.omni, transcript, language))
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


def _verbose(omni: Omni, transcript: Transcript, language: str | None) -> Json:
    return {
        "text": transcript.text,
        "language": language if language and language.lower() != "auto" else "unknown",
        "duration": transcript.seconds,
        "segments": [{"id": index} | _segment(omni, segment) for index, segment in enumerate(transcript.segments)],
        "usage": {"type": "duration", "seconds": transcript.seconds},
    }


def _segment(omni: Omni, segment: Segment) -> Json:
    """Whisper's fields. The chance of no speech is the voice detector's, as this model has no token for it."""
    details, utf8 = segment.details, segment.text.encode()
    assert details is not None
    assert details.logprobs
    return {name: value for name, value in vars(segment).items() if name != "details"} | {
        "seek": round(segment.start * _SEEK_RATE),
        "tokens": omni.tokenizer.encode(segment.text),
        "temperature": details.temperature,
        "avg_logprob": fmean(max(token.logprob, LEAST_LOGPROB) for token in details.logprobs),
        "compression_ratio": len(utf8) / len(zlib.compress(utf8)),
        "no_speech_prob": 1 - details.speech_probability,
    }


async def _as_chunks(
    made: AsyncGenerator[Segment | Transcript, None], asked: TranscriptionRequest, model: str
) -> AsyncGenerator[Json, None]:
    """vLLM streams a transcript as it does a chat reply."""
    name = f"transcribe-{secrets.token_hex(16)}"
    header = {"id": name, "object": "transcription.chunk", "created": int(time.time()), "model": model}

    def chunk(usage: Usage, text: str, reason: str | None = None) -> Json:
        so_far = {"usage": chat_usage(usage)} if asked.stream_continuous_usage_stats else {}
        return header | {"choices": [{"delta": {"content": text}, "finish_reason": reason}]} | so_far

    separator = ""
    async with aclosing(made):
        async for item in made:
            if isinstance(item, Transcript):
                yield chunk(item.usage, "", _finish_reason(item))
                if asked.stream_include_usage:
                    yield header | {"choices": [], "usage": chat_usage(item.usage)}
            else:
                assert item.details is not None
                yield chunk(item.details.usage, separator + item.text)
                separator = "\n"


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
