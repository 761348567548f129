"""How much clients may take: requests at once, bytes, and time. A request ends when its client leaves."""

from __future__ import annotations

import asyncio
from contextlib import nullcontext

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime import BusyError
from runtime.server.context import CURRENT
from runtime.server.errors import ApiError
from runtime.server.metrics import Metrics
from runtime.server.middleware.auth import route_path
from runtime.server.middleware.read_ahead import reading_ahead
from runtime.server.settings import Settings

_PROBES = ("/health", "/metrics")  # they must answer when the server is full
_PIECE_BYTES = 1 << 20  # of a reply; each layer below copies it


class ClientGoneError(Exception):
    """The client left, or stopped reading, before its reply was whole."""


class LimitsMiddleware:
    """Counts the requests in progress and their bodies' bytes, and refuses those over the limits."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app, self.settings = app, settings
        self.requests = self.held_bytes = 0
        self.uploading = asyncio.Lock()
        metrics.requests_in_progress.set_function(lambda: self.requests)
        metrics.held_bytes.set_function(lambda: self.held_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in _PROBES:
            return await self.app(scope, receive, send)
        if self.requests >= self.settings.max_requests:
            raise BusyError(f"the server has its limit of {self.requests:,} requests in progress; try again later")
        request = _LimitedRequest(self, receive, send)
        self.requests += 1
        try:
            return await request.run(scope)
        finally:
            self.requests -= 1
            self.held_bytes -= request.body_bytes


class _LimitedRequest:
    """Holds one request or WebSocket to its size and time limits, and cancels a request whose client has left."""

    def __init__(self, limits: LimitsMiddleware, receive: Receive, send: Send) -> None:
        self._limits, self._settings = limits, limits.settings
        self._next_message, self._deliver = receive, send
        self._loop = asyncio.get_running_loop()
        self._body_due = self._loop.time() + self._settings.client_timeout
        self._life = asyncio.timeout(None)
        self._watcher: asyncio.Task[Message] | None = None
        self._answered = False
        self.body_bytes = 0

    async def run(self, scope: Scope) -> None:
        if (declared := Headers(scope=scope).get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        is_http = scope["type"] == "http"
        reading = (
            nullcontext(self._receive) if is_http else reading_ahead(self._next_message, CURRENT.get().cancellation)
        )
        try:
            async with self._life, reading as receive:
                await self._limits.app(scope, receive, self._send)
        except TimeoutError:
            if self._life.expired():
                raise ClientGoneError from None
            raise
        finally:
            self._answered = True
            if self._watcher:
                self._watcher.cancel()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {limit:,} bytes", "body_too_large")

    async def _receive(self) -> Message:
        if self._watcher:
            return await asyncio.shield(self._watcher)
        try:
            async with asyncio.timeout_at(self._body_due):
                message = await self._next_message()
        except TimeoutError:
            raise ApiError(408, f"the body took over {self._settings.client_timeout:g} s", "body_too_slow") from None
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        size = len(message.get("body", b""))
        self.body_bytes += size
        self._limits.held_bytes += size
        self._check_size(self.body_bytes)
        if self._limits.held_bytes > self._settings.max_held_bytes:
            raise BusyError("the server holds too many large requests; try again later")
        if not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        else:
            async with self._limits.uploading:  # one piece of all uploads for each round of the event loop
                await asyncio.sleep(0)
        return message

    async def _watch(self) -> Message:
        message = await self._next_message()  # after the body, it can only be the disconnection
        self._abandon()
        return message

    async def _send(self, message: Message) -> None:
        body = message.get("body", b"")
        starts = range(0, len(body), _PIECE_BYTES)
        for start in starts[:-1]:
            await self._send_piece({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
            await asyncio.sleep(0)
        await self._send_piece({**message, "body": body[starts[-1] :]} if len(starts) > 1 else message)

    async def _send_piece(self, message: Message) -> None:
        stalled = self._loop.call_later(self._settings.client_timeout, self._abandon)
        try:
            await self._deliver(message)
        finally:
            stalled.cancel()
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")

    def _abandon(self) -> None:
        if not (self._answered or self._life.expired()):
            self._life.reschedule(0)
