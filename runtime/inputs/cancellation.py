"""Stops the decoding or transcription of a request whose caller has gone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from runtime.errors import RequestCancelledError


class Cancellation:
    """A request's `cancellation=`. Once any thread calls `cancel`, its decoding raises RequestCancelledError."""

    def __init__(self) -> None:
        self.cancelled = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks = list(self._callbacks)
        for callback in callbacks:
            callback()

    def check(self) -> None:
        """Raise RequestCancelledError if this is cancelled. Decoding calls it between small steps."""
        if self.cancelled:
            raise RequestCancelledError("the request was cancelled")

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if this is cancelled before or inside the block. That is how a wait is ended."""
        with self._lock:
            self._callbacks.append(callback)
        try:
            if self.cancelled:
                callback()
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)


_watched = ContextVar[Cancellation | None]("cancellation", default=None)


@contextmanager
def watching(cancellation: Cancellation | None) -> Iterator[None]:
    """Inside the block, `check_cancelled` on this thread answers to `cancellation`."""
    token = _watched.set(cancellation)
    try:
        check_cancelled()
        yield
    finally:
        _watched.reset(token)


def check_cancelled() -> None:
    """Every loop whose length the input decides calls this."""
    if cancellation := _watched.get():
        cancellation.check()
