"""Bodies in, and streams out."""

from __future__ import annotations

import asyncio
import itertools
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import pybase64
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime import Usage
from runtime.server import large_json
from runtime.server.context import CURRENT
from runtime.server.errors import ApiError, as_api_error, invalid

Json = dict[str, Any]
T = TypeVar("T")

_FEW_VALUES = 500  # a millisecond or two on the event loop
_LONG_TEXT = 500_000  # characters; more than nearly any prompt that fits

logger = logging.getLogger(__name__)


class Fields(BaseModel):
    """A JSON object in a request. Unlisted fields are refused by name, and a null is the same as no field."""

    # Frozen, or each default that is one of these would be copied for each request.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def given(self, *names: str) -> Json:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Salted(Fields):
    """The base of every request that reaches the model. `Service` joins the salt to the API key."""

    cache_salt: str | None = Field(None, min_length=1, max_length=1024)


async def joined(pieces: list[bytes]) -> bytes:
    """A long join lets go of the GIL, and so is worth a thread."""
    if sum(map(len, pieces)) <= 4 * large_json.WHOLE_BYTES:
        return b"".join(pieces)
    return await asyncio.to_thread(b"".join, pieces)


async def read_body(request: Request, interpret: Callable[[object], T]) -> T:
    """What `interpret` makes of a JSON body."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body with Content-Type: application/json", "unsupported_media_type")
    body = await joined([piece async for piece in request.stream()])  # `request.body` would keep it to the end
    return await read_json(body, interpret, "body")


async def read_json(document: bytes | str, interpret: Callable[[object], T], param: str) -> T:
    """Unless the document is small, it is parsed and interpreted on a thread."""
    is_large = len(document) > large_json.WHOLE_BYTES
    if not is_large:
        values = large_json.most_values(document := large_json.as_bytes(document))
        if values <= _FEW_VALUES:
            return interpret(_parsed(document, param, is_large=False))
        is_large = values > large_json.WHOLE_VALUES
    return await asyncio.to_thread(lambda: interpret(_parsed(large_json.as_bytes(document), param, is_large=is_large)))


def _parsed(document: bytes, param: str, *, is_large: bool) -> object:
    try:
        if not is_large:
            return from_json(document, allow_inf_nan=False, cache_strings="keys")
        reader = large_json.Reader(document, CURRENT.get().cancellation)
        parsed = reader.read()
        CURRENT.get().has_long_text = reader.text_characters > _LONG_TEXT
        return parsed
    except ValueError as error:
        # In a large one, the line and column are those of a piece.
        problem = str(error).partition(" at line ")[0] if is_large else error
        raise invalid(param, f"is not valid JSON: {problem}") from None


def token_usage(usage: Usage) -> Json:
    """As responses and the audio endpoints have it."""
    heard, made = usage.prompt_tokens, usage.completion_tokens
    return {"input_tokens": heard, "output_tokens": made, "total_tokens": heard + made}


def chat_usage(usage: Usage) -> Json:
    read, made = usage.prompt_tokens, usage.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def json_response(document: Json) -> Response:
    return Response(to_json(document), media_type="application/json")


class InBase64:
    """A file in a document for `json_response_with_files`."""

    def __init__(self, data: bytes) -> None:
        self.data = data


async def json_response_with_files(document: Json) -> Response:
    """The files are encoded on a thread, without the GIL: half an hour of speech would stop every stream."""
    files: list[InBase64] = []
    mark = secrets.token_hex(16)  # no text can spell it

    def set_aside(file: InBase64) -> str:
        files.append(file)
        return mark

    first, *rest = to_json(document, fallback=set_aside).split(mark.encode())

    def write() -> bytes:
        pairs = ((pybase64.b64encode(file.data), after) for file, after in zip(files, rest, strict=True))
        return b"".join([first, *itertools.chain.from_iterable(pairs)])

    return Response(await asyncio.to_thread(write) if files else first, media_type="application/json")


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
            told = as_api_error(error)
            logger.warning("the stream ended with %d %s", told.status, told.code)
            yield b"data: %b\n\n" % to_json(told.body())
        yield b"data: [DONE]\n\n"

    return Streamed(lines(), "text/event-stream")
