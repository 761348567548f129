"""Bodies in, and streams out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime import Usage
from runtime.server.errors import ApiError, as_api_error, invalid

Json = dict[str, Any]

# A value takes some 30 times more memory than the three bytes that it can be written in.
_MAX_SEPARATORS = 1_000_000


class Fields(BaseModel):
    """A JSON object in a request. Unlisted fields are refused by name, and a null is the same as no field."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    async def read(cls, request: Request) -> Self:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "send the body with Content-Type: application/json", "unsupported_media_type")
        body = b"".join([piece async for piece in request.stream()])  # `request.body` would keep it to the end
        return cls.model_validate(await parse_json(body))

    def given(self, *names: str) -> Json:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


async def parse_json(body: bytes, param: str = "body") -> object:
    if len(body) > _MAX_SEPARATORS and await asyncio.to_thread(_separators, body) > _MAX_SEPARATORS:
        raise ApiError(413, f"the {param} has over {_MAX_SEPARATORS:,} commas and brackets", "body_too_large")
    try:
        return from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {error}") from None


def _separators(body: bytes) -> int:
    return sum(int(np.count_nonzero(np.frombuffer(body, np.uint8) == mark)) for mark in b",[{")


def token_usage(usage: Usage) -> Json:
    """As responses and the audio endpoints have it."""
    heard, made = usage.prompt_tokens, usage.completion_tokens
    return {"input_tokens": heard, "output_tokens": made, "total_tokens": heard + made}


def chat_usage(usage: Usage) -> Json:
    read, made = usage.prompt_tokens, usage.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def json_response(document: Json) -> Response:
    return Response(to_json(document), media_type="application/json")


class Streamed(Response):
    """A streamed response. Its status waits for the first piece, so a request that cannot start gets an error's."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        self._pieces, self.media_type, self.status_code, self.background = pieces, media_type, 200, None
        self.init_headers({"cache-control": "no-store", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            piece = await anext(pieces, None)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(pieces, None)
        await send({"type": "http.response.body", "body": b""})


def event_stream(events: AsyncGenerator[Json, None], *, named: bool = False) -> Streamed:
    """`named` gives each event's type a line of its own."""

    async def lines() -> AsyncGenerator[bytes, None]:
        begun = False
        try:
            async with aclosing(events):
                async for event in events:
                    begun = True
                    name = b"event: %b\n" % event["type"].encode() if named else b""
                    yield b"%bdata: %b\n\n" % (name, to_json(event))
        except Exception as error:
            if not begun:
                raise
            yield b"data: %b\n\n" % to_json(as_api_error(error).body())
        yield b"data: [DONE]\n\n"

    return Streamed(lines(), "text/event-stream")
