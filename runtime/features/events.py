"""A request's events, for a thread or for an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Generic, Protocol, Self, TypeVar

from runtime.errors import EngineError
from runtime.types import Event, Reply

# What a source gives. A Reply or an error is the last.
EventBatch = list[Event | BaseException]
T = TypeVar("T")


class EventSource(Protocol):
    def fileno(self) -> int:
        """Readable when `take` may have something, and soon after `cancel`."""

    def take(self) -> EventBatch: ...

    def cancel(self) -> None: ...


class Mailbox(Generic[T]):
    """Any thread may post. The descriptor is readable when `take` may have something."""

    def __init__(self) -> None:
        self._posted: deque[T] = deque()
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # threads may post until the very end

    def post(self, batch: Iterable[T]) -> None:
        self._posted += batch
        os.eventfd_write(self._descriptor, 1)

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> list[T]:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._descriptor)
        return [self._posted.popleft() for _ in range(len(self._posted))]


def until_readable(descriptor: int) -> None:
    watcher = select.poll()
    watcher.register(descriptor, select.POLLIN)
    watcher.poll()


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def wait(source: EventSource) -> EventBatch:
    until_readable(source.fileno())
    return source.take()


class Events:
    """An iterator, plain or asynchronous, that ends with the Reply. Closing or dropping it cancels the request."""

    def __init__(self, source: EventSource) -> None:
        self._source = source
        self._ready: deque[Event | BaseException] = deque()
        self._over = False
        self._cancel = weakref.finalize(self, source.cancel)  # unlike __del__, this keeps the source whole until then

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not (self._ready or self._over):
            self._ready += wait(self._source)
        return self._pop(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not (self._ready or self._over):
            await readable(self._source.fileno())
            self._ready += self._source.take()
        return self._pop(StopAsyncIteration)

    def reply(self) -> Reply:
        """Wait for the end, passing over the events before it."""
        with self:
            for event in self:
                if isinstance(event, Reply):
                    return event
        raise EngineError("there is no reply to wait for: the request was closed, or has been read to its end")

    def close(self) -> None:
        """Any thread may call this; a reader that is waiting then stops."""
        self._over = True
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pop(self, end: type[Exception]) -> Event:
        if self._over:
            raise end
        event = self._ready.popleft()
        if isinstance(event, Reply | BaseException):
            self.close()
        if isinstance(event, BaseException):
            raise event
        return event
