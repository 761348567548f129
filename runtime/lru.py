"""The one least-recently-used cache."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Drops the least recently used values to stay within both limits. Any thread may call it.

    A value is no longer found `lifetime` seconds after it was put. One larger than `max_size` is never kept.
    """

    def __init__(self, *, max_entries: float = math.inf, max_size: float = math.inf, lifetime: float = math.inf):
        self._max_entries, self._max_size, self._lifetime = max_entries, max_size, lifetime
        self._entries: OrderedDict[K, tuple[V, int, float]] = OrderedDict()  # the value, its size and its expiry
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries or self._expired(key):
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, size: int = 0) -> None:
        with self._lock:
            if key in self._entries:
                self._drop(key)
            if size <= self._max_size:
                self._entries[key] = value, size, time.monotonic() + self._lifetime
                self._size += size
            while self._entries:
                oldest = next(iter(self._entries))
                full = len(self._entries) > self._max_entries or self._size > self._max_size
                if not (full or self._expired(oldest)):
                    break
                self._drop(oldest)

    def _expired(self, key: K) -> bool:
        return self._entries[key][2] <= time.monotonic()

    def _drop(self, key: K) -> None:
        self._size -= self._entries.pop(key)[1]
