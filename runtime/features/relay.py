"""Events from threads that work for a request whether or not anyone is reading."""

from __future__ import annotations

import threading
from collections.abc import Callable

from runtime.features.events import EventQueue
from runtime.types import Event


class Relay(EventQueue[Event]):
    """The event queue of a request that has threads of its own. Cancelling it cancels their work in the engine."""

    def __init__(self) -> None:
        super().__init__()
        self.cancelled = False
        self._cancels: list[Callable[[], None]] = []

    def own(self, cancel: Callable[[], None]) -> None:
        """Call this when the request is cancelled."""
        self._cancels.append(cancel)
        if self.cancelled:
            cancel()

    def start(self, name: str, job: Callable[[], None]) -> threading.Thread:
        """Run a job on a thread of its own. If it raises, the request ends and the reader gets the error."""

        def guarded() -> None:
            try:
                job()
            except BaseException as error:  # noqa: BLE001 (the reader gets it)
                self.fail(error)

        thread = threading.Thread(target=guarded, name=f"omni-{name}", daemon=True)
        thread.start()
        return thread

    def fail(self, error: BaseException) -> None:
        self.post(error)
        self.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        cancels, self._cancels = self._cancels, []  # the work refers back to this, and must be freed with it
        for cancel in cancels:
            cancel()
        self.post()
