"""How a call's life is tied to its model's, and to the interpreter's."""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.engine.engine import Engine
from runtime.errors import EngineError
from runtime.features.events import EventQueue
from runtime.types import CallEvent

_EXIT_WAIT_SECONDS = 5  # a thread may be fetching a URL


class CallEvents(EventQueue[CallEvent]):
    """A call's events. They keep `owner`, the model, alive, and end with an EngineError if its engine stops."""

    def __init__(self, engine: Engine, owner: object) -> None:
        super().__init__()
        self._owner = owner
        engine.watch(self._engine_stopped)

    def post(self, *events: CallEvent | BaseException) -> None:
        super().post(*events)
        if self.closed:  # nobody will read them, and an error's traceback leads back to this queue
            self.withdraw(lambda _: True)

    def _engine_stopped(self, cause: BaseException) -> None:
        self.post(EngineError(f"the engine has stopped: {cause}"))

    def _pop(self) -> CallEvent | None:
        try:
            return super()._pop()
        except EngineError:
            self.close()
            raise


class _ExitGuard:
    """Keeps threads out of native code while Python exits: it kills daemon threads, which inside torch aborts."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._exiting = False
        atexit.register(self._exit)

    def enter(self) -> None:
        with self._changed:
            if self._exiting and threading.current_thread() is not threading.main_thread():
                raise SystemExit  # ends this thread in silence
            self._inside += 1

    def leave(self) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify()

    def _exit(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._inside, _EXIT_WAIT_SECONDS)


# Made on first use, and so after the model, so that at exit it runs before the model is closed.
_exit_guard = functools.cache(_ExitGuard)


@contextmanager
def delaying_exit() -> Iterator[None]:
    guard = _exit_guard()
    guard.enter()
    try:
        yield
    finally:
        guard.leave()
