"""The events that are on their way to one client."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress

from pydantic_core import to_json
from starlette.websockets import WebSocket, WebSocketDisconnect

from runtime.server.json_sse import Json

AUDIO_DELTA = "response.output_audio.delta"
_BACKLOG = 1024  # unsent events at which the client's own are no longer read


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Outbox:
    """Queues events without waiting, and writes them in order. A cancelled response's audio is left out."""

    def __init__(self, websocket: WebSocket) -> None:
        self.cancelled = ""  # the last response that was
        self._websocket = websocket
        self._queue: asyncio.Queue[Json] = asyncio.Queue()

    def send(self, kind: str, /, **fields: object) -> None:
        self._queue.put_nowait({"type": kind, "event_id": new_id("event"), **fields})

    async def write(self) -> None:
        while True:
            event = await self._queue.get()
            if not (event["type"] == AUDIO_DELTA and event["response_id"] == self.cancelled):
                with suppress(WebSocketDisconnect, RuntimeError):  # the reader learns of it too
                    await self._websocket.send_text(to_json(event).decode())
            self._queue.task_done()

    async def wait_for_room(self) -> None:
        if self._queue.qsize() > _BACKLOG:
            await self._queue.join()

    async def close(self, code: int, reason: str) -> None:
        """After all that is queued."""
        await self._queue.join()
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._websocket.close(code, reason)
