"""uvicorn's WebSocket protocol, changed where one call would hold up others or be cut off."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from uvicorn.protocols.websockets.wsproto_impl import WSProtocol
from wsproto import events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason

from runtime.server.json_sse import joined

MAX_MESSAGE_BYTES = 32 << 20
_READ_BYTES = 16 << 10  # from one call, in a round of the event loop
_LEAST_PIECE_BYTES = 64  # that an empty one takes


class WebSocketProtocol(WSProtocol):
    """Gives every message as bytes, text too, and never copies a long one on the event loop.

    wsproto unmasks a frame as it arrives, where the websockets library waits for all of it.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        self._pieces: list[bytes] = []  # uvicorn's buffer would be copied as it grew
        self._size = 0

    def data_received(self, data: bytes) -> None:
        try:
            super().data_received(data)
        except UnicodeError:  # wsproto lets it out of a bad header
            self.transport.write(self.conn.send(events.RejectConnection()))
            self.transport.close()

    def handle_connect(self, event: events.Request) -> None:
        """The host is spelt as it was sent, which is how an origin has it."""
        super().handle_connect(replace(event, host=event.host.encode("idna").decode()))

    def handle_message(self, event: events.TextMessage | events.BytesMessage) -> None:
        self._pieces.append(event.data.encode() if isinstance(event.data, str) else bytes(event.data))
        self._size += max(len(self._pieces[-1]), _LEAST_PIECE_BYTES)
        if self._size > (limit := self.config.ws_max_size):
            self._refuse(CloseReason.MESSAGE_TOO_BIG, f"a message may have {limit:,} bytes")
        elif event.message_finished:
            message: Any = {"type": "websocket.receive", "pieces": self._pieces}
            self.queue.put_nowait(message)
            self._pieces, self._size, self.read_paused = [], 0, True
            self.transport.pause_reading()

    def handle_close(self, event: events.CloseConnection) -> None:
        if self.conn.state is ConnectionState.OPEN:  # that is how wsproto tells of a bad frame
            self._refuse(event.code, event.reason)
        super().handle_close(event)

    def _refuse(self, code: int, reason: str | None) -> None:
        """What still arrives is dropped. A socket closed with bytes unread would be reset, and the reason lost."""
        self._pieces, self.close_sent = [], True
        self.queue.put_nowait({"type": "websocket.disconnect", "code": code, "reason": reason})
        self.transport.write(self.conn.send(events.CloseConnection(code, reason)))
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.close)

    async def receive(self) -> Any:
        message: Any = await super().receive()
        if "pieces" in message:
            message["bytes"] = await joined(message.pop("pieces"))
        return message

    def shutdown(self) -> None:
        """uvicorn's would be closed as the drain begins. A call closes its own, once its reply is over."""
        if self.close_sent:
            super().shutdown()
