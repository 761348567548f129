"""A call's events on their way to its reader."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Collection
from typing import Self

from runtime.features.events import Mailbox, readable, until_readable
from runtime.features.live.events import CallEvent
from runtime.types import AudioChunk


class Outbox:
    """An iterator, plain or asynchronous, that ends when the call is closed. It needs no lock of the call's."""

    def __init__(self) -> None:
        self.closed = False
        self._ready: deque[CallEvent] = deque()
        self._bell: Mailbox[None] = Mailbox()
        self._lock = threading.Lock()

    def post(self, event: CallEvent) -> None:
        with self._lock:
            self._ready.append(event)
        self._bell.post(())

    def withdraw(self, chunks: Collection[AudioChunk]) -> None:
        with self._lock:
            self._ready = deque(e for e in self._ready if not (isinstance(e, AudioChunk) and e in chunks))

    def close(self) -> None:
        self.closed = True
        self._bell.post(())

    def fileno(self) -> int:
        """Readable when `poll` may have something."""
        return self._bell.fileno()

    def poll(self) -> CallEvent | None:
        """The next event, without waiting. Call it until there is none before waiting on the descriptor."""
        self._bell.take()
        with self._lock:
            return self._ready.popleft() if self._ready and not self.closed else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> CallEvent:
        while (event := self.poll()) is None:
            if self.closed:
                raise StopIteration
            until_readable(self.fileno())
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> CallEvent:
        while (event := self.poll()) is None:
            if self.closed:
                raise StopAsyncIteration
            await readable(self.fileno())
        return event
