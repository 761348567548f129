"""Keeps threads out of native code while Python exits: it kills daemon threads, which inside torch aborts."""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.errors import RequestCancelledError
from runtime.inputs.cancellation import Cancellation

_EXIT_WAIT_SECONDS = 5  # a thread may be fetching a URL
_UNWIND_SECONDS = 1


class _ExitGuard:
    """Counts the threads that are inside, and at exit waits for them to leave."""

    def __init__(self) -> None:
        self.exiting = Cancellation()
        self._changed = threading.Condition()
        self._inside = 0
        self._ending: list[threading.Thread] = []
        atexit.register(self._exit)

    def enter(self) -> None:
        with self._changed:
            self.end_thread_if_exiting()
            self._inside += 1

    def leave(self) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify()

    def end_thread_if_exiting(self) -> None:
        if self.exiting.cancelled and threading.current_thread() is not threading.main_thread():
            self._ending.append(threading.current_thread())
            raise SystemExit  # in silence

    def _exit(self) -> None:
        self.exiting.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not self._inside, _EXIT_WAIT_SECONDS)
        for thread in self._ending:  # it frees its tensors as it unwinds
            thread.join(_UNWIND_SECONDS)


# Made on first use, and so after the model, so that at exit it runs before the model is closed.
_exit_guard = functools.cache(_ExitGuard)


@contextmanager
def delaying_exit() -> Iterator[None]:
    """For short work, which the exit waits for."""
    guard = _exit_guard()
    guard.enter()
    try:
        yield
    finally:
        guard.leave()


@contextmanager
def cancelled_at_exit(cancellation: Cancellation) -> Iterator[None]:
    """For long work, which the exit stops and then waits for."""
    guard = _exit_guard()
    with delaying_exit(), guard.exiting.calling(cancellation.cancel):
        try:
            yield
        except RequestCancelledError:
            guard.end_thread_if_exiting()
            raise
