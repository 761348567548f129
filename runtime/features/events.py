"""The event queue, and a request's events, for a thread or for an event loop."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from runtime.engine.handle import check_process, until_readable
from runtime.errors import EngineError
from runtime.types import Event, Reply

# What a source gives. A Reply or an error is the last.
EventBatch = list[Event | BaseException]
T = TypeVar("T")


class EventSource(Protocol):
    """Where `Events` gets a request's events. `take` never waits, and a Reply or an error is the last that it gives."""

    def fileno(self) -> int:
        """Readable when `take` may have something, and soon after `cancel`."""

    def take(self) -> EventBatch: ...

    def cancel(self) -> None: ...


class EventReader(abc.ABC, Generic[T]):
    """Plain and asynchronous iteration over events, for one reader. It waits on a descriptor, and ends once closed."""

    def __init__(self) -> None:
        self.closed = False
        self.pause = 0.0  # seconds for which a plain iterator lets events gather, once there is one
        self._ready: deque[T | BaseException] = deque()
        self._lock = threading.Lock()
        self._process = os.getpid()

    @abc.abstractmethod
    def fileno(self) -> int:
        """Readable when there may be new events, and after `close`."""

    @abc.abstractmethod
    def _collect(self) -> None:
        """Make the new events ready, and the descriptor unreadable."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while (event := self._pop()) is None:
            if self.closed:
                raise StopIteration
            until_readable(self.fileno())
            if self.pause:
                time.sleep(self.pause)
            self._collect()
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while (event := self._pop()) is None:
            if self.closed:
                raise StopAsyncIteration
            await _readable(self.fileno())
            self._collect()
        return event

    def _pop(self) -> T | None:
        check_process(self._process)
        with self._lock:
            event = self._ready.popleft() if self._ready and not self.closed else None
        if isinstance(event, BaseException):
            try:
                raise event
            finally:
                del event  # or this frame and the error would hold each other, and the request with them
        return event


class EventQueue(EventReader[T]):
    """Events that any thread may post. The reader iterates, or waits on `fileno` and calls `poll` or `take`."""

    def __init__(self) -> None:
        super().__init__()
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # threads may post until the very end

    def post(self, *events: T | BaseException) -> None:
        """With no events, it only wakes the reader."""
        with self._lock:
            self._ready += events
        os.eventfd_write(self._descriptor, 1)

    def withdraw(self, unwanted: Callable[[object], bool]) -> None:
        with self._lock:
            self._ready = deque(event for event in self._ready if not unwanted(event))

    def close(self) -> None:
        self.closed = True
        self.post()

    def fileno(self) -> int:
        return self._descriptor

    def poll(self) -> T | None:
        """The next event, without waiting. Call it until there is none before waiting on the descriptor."""
        self._collect()
        return self._pop()

    def take(self) -> list[T | BaseException]:
        """All that has been posted, without waiting."""
        self._collect()
        with self._lock:
            return [self._ready.popleft() for _ in range(len(self._ready))]

    def _collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._descriptor)


class Events(EventReader[Event]):
    """An iterator, plain or asynchronous, that ends with the Reply. Closing or dropping it cancels the request."""

    def __init__(self, source: EventSource) -> None:
        super().__init__()
        self._source = source
        self._owner: object = None
        self._cancel = weakref.finalize(self, source.cancel)  # unlike __del__, this keeps the source whole until then
        self._cancel.atexit = False  # closing the model ends it, and in a forked child it is not ours to end

    def fileno(self) -> int:
        return self._source.fileno()

    def keeping(self, owner: object) -> Self:
        """Keep `owner`, the model, alive until this ends or is closed."""
        self._owner = owner
        return self

    def reply(self) -> Reply:
        """Wait for the end, passing over the events before it."""
        with self:
            for event in self:
                if isinstance(event, Reply):
                    return event
        raise EngineError("there is no reply to wait for: the request was closed, or has been read to its end")

    def close(self) -> None:
        """Any thread may call this; a reader that is waiting then stops."""
        self.closed = True
        if os.getpid() == self._process:
            self._cancel()
        self._owner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(self) -> None:
        self._ready += self._source.take()

    def _pop(self) -> Event | None:
        try:
            event = super()._pop()
        except BaseException:
            self.close()
            raise
        if isinstance(event, Reply):
            self.close()
        return event


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
