"""Events from threads that work for a request whether or not anyone is reading."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from runtime.engine.handle import RequestHandle
from runtime.features.events import EventQueue
from runtime.types import Event


class Relay(EventQueue[Event]):
    """The event queue of a request that has threads of its own. Cancelling it cancels their work in the engine."""

    def __init__(self) -> None:
        super().__init__()
        self.cancelled = False
        self._handles: deque[RequestHandle] = deque(maxlen=2)  # a request never has more in the engine

    def own(self, handle: RequestHandle) -> RequestHandle:
        """Cancel this along with the request."""
        self._handles.append(handle)
        if self.cancelled:
            handle.cancel()
        return handle

    def start(self, name: str, job: Callable[[], None]) -> None:
        """Run a job on a thread of its own. If it raises, the request ends and the reader gets the error."""

        def guarded() -> None:
            try:
                job()
            except BaseException as error:  # noqa: BLE001 (the reader gets it)
                self.fail(error)

        threading.Thread(target=guarded, name=f"omni-{name}", daemon=True).start()

    def fail(self, error: BaseException) -> None:
        self.post(error)
        self.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        for handle in self._handles.copy():
            handle.cancel()
        self.post()
