"""Bounds the memory of all decoding in the process, however many threads there are."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.inputs.cancellation import check_cancelled

_POLL_SECONDS = 0.02  # between looks for a cancellation


class PixelRoom:
    """Room for pixels at their full size, which threads wait for. A thread holds one place at a time.

    A quarter is kept for small places, so that a photo or a camera's frame does not wait for large videos.
    """

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._small = pixels // 16
        self._kept = pixels // 4
        self._largest = pixels - self._kept
        self._freed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._largest)
        needed = pixels if pixels <= self._small else pixels + self._kept
        with self._freed:
            while needed > self._free:
                check_cancelled()
                self._freed.wait(_POLL_SECONDS)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify_all()


ROOM = PixelRoom(200_000_000)
