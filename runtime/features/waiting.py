"""Waits for the engine that a cancellation ends: for a place in its queue, and for a request's events."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle
from runtime.engine.request import Task
from runtime.errors import BusyError
from runtime.features.events import Events
from runtime.inputs.cancellation import Cancellation, check_cancelled, watching

_RETRY_SECONDS = 0.02


def until_accepted(submit: Callable[[], RequestHandle], cancellation: Cancellation) -> RequestHandle:
    """Call `submit` until the queue has a place."""
    while True:
        cancellation.check()
        try:
            return submit()
        except BusyError:
            time.sleep(_RETRY_SECONDS)


def submit_in_turn(engine: Engine, cancellation: Cancellation, task: Task) -> RequestHandle:
    return until_accepted(lambda: engine.submit(task), cancellation)


@contextmanager
def closed_by(cancellation: Cancellation, events: Events) -> Iterator[Events]:
    """Read the events inside the block, which a cancellation ends with RequestCancelledError."""
    with events, watching(cancellation), cancellation.calling(events.close):
        try:
            yield events
        finally:
            check_cancelled()  # in place of the error for a request that was closed
