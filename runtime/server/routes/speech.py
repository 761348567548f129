"""`/v1/audio/speech`."""

from __future__ import annotations

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from runtime import AUDIO_FORMATS, AudioChunk, AudioFormat, Reply, StreamEncoder
from runtime.server.errors import ApiError
from runtime.server.json_sse import Json, Streamed, event_stream, joined, read_body, token_usage
from runtime.server.routes.reply_request import SpeechSampling
from runtime.server.service import Service, service_of
from runtime.server.voices import VoiceName, choose_voice

MAX_CHARACTERS = 16_384  # four times OpenAI's limit, and about 20 minutes of English

router = APIRouter()


class SpeechRequest(SpeechSampling):
    """The body of a request to speak given text."""

    input: str = Field(max_length=MAX_CHARACTERS, pattern=r"\S")
    voice: VoiceName | None = None
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    instructions: str = Field("", max_length=MAX_CHARACTERS)
    speed: float = Field(1.0, ge=1.0, le=1.0)
    model: str = ""
    stream: bool = True  # vLLM-Omni's
    ignore_eos: bool = False  # its benchmark sends this. It is about text, and none is drawn here


@router.post("/v1/audio/speech")
async def speak(request: Request) -> Response:
    asked = await read_body(request, SpeechRequest.model_validate)
    service = service_of(request)
    pieces = _pieces(service, asked)
    if asked.stream_format == "sse":
        return event_stream(_as_events(pieces))
    media_type = AUDIO_FORMATS[asked.response_format].media_type
    if not asked.stream:
        return await _whole(pieces, media_type)
    own_limit = asked.max_audio_seconds is not None and asked.max_audio_seconds <= service.settings.max_audio_seconds
    return Streamed(_as_bytes(pieces, own_limit), media_type)


async def _pieces(service: Service, asked: SpeechRequest) -> AsyncGenerator[bytes | Reply, None]:
    options = asked.given(*SpeechSampling.model_fields)
    options["voice"] = choose_voice(asked.voice, service.omni.voices)
    if asked.instructions:
        options["instruction"] = asked.instructions
    encoder = StreamEncoder(asked.response_format)
    async with aclosing(service.speak(asked.input, **options)) as events:
        async for event in events:
            if isinstance(event, AudioChunk):
                yield await encoder.push(event.samples)
            elif isinstance(event, Reply):
                yield await encoder.finish()
                yield event


async def _whole(pieces: AsyncGenerator[bytes | Reply, None], media_type: str) -> Response:
    *parts, reply = [piece async for piece in pieces]
    assert isinstance(reply, Reply)
    body = await joined([part for part in parts if isinstance(part, bytes)])
    return Response(body, headers={"x-finish-reason": reply.finish_reason}, media_type=media_type)


async def _as_bytes(pieces: AsyncGenerator[bytes | Reply, None], own_limit: bool) -> AsyncGenerator[bytes, None]:
    """The status has gone by the end, so cut speech is told by leaving the body unfinished."""
    whole = ("stop", "audio_length") if own_limit else ("stop",)
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Reply):
                if piece.finish_reason not in whole:
                    raise ApiError(500, "the speech was cut short", piece.finish_reason)
            elif piece:
                yield piece


async def _as_events(pieces: AsyncGenerator[bytes | Reply, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Reply):
                usage = token_usage(piece.usage)
                yield {"type": "speech.audio.done", "usage": usage, "finish_reason": piece.finish_reason}
            elif piece:
                yield {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()}
