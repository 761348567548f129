"""Reads a WebSocket ahead of its route, which would not see the client leave until its own work was done."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Message, Receive

from runtime import Cancellation

_AHEAD_BYTES = 4 << 20  # about a minute of a call's audio
_MESSAGE_BYTES = 256  # that an empty one takes


@asynccontextmanager
async def reading_ahead(receive: Receive, cancellation: Cancellation) -> AsyncIterator[Receive]:
    """Gives the same messages as `receive`, and cancels `cancellation` as soon as the client is seen to leave."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    taken = asyncio.Event()
    held = 0

    async def fill() -> None:
        nonlocal held
        message: Message = {"type": "websocket.disconnect", "code": 1006}
        try:
            while (arrived := await receive())["type"] != "websocket.disconnect":
                messages.put_nowait(arrived)
                held += _size(arrived)
                del arrived  # it may be large, and the next may be long in coming
                while held > _AHEAD_BYTES:
                    taken.clear()
                    await taken.wait()
            message = arrived
        finally:
            cancellation.cancel()
            messages.put_nowait(message)

    async def take() -> Message:
        nonlocal held
        message = await messages.get()
        held -= _size(message)
        taken.set()
        return message

    filling = asyncio.create_task(fill())
    try:
        yield take
    finally:
        filling.cancel()


def _size(message: Message) -> int:
    return _MESSAGE_BYTES + len(message.get("bytes") or message.get("text") or "")
