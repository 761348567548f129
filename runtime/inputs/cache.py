"""Content keys, and the decoded media that a follow-up question can reuse."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from runtime.lru import LruCache


class Sized(Protocol):
    """A value that knows how much memory it takes."""

    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


def content_key(*settings: object, content: bytes | NDArray[Any] = b"") -> bytes:
    """16 bytes of SHA-256: callers share caches, so a collision must be hard to make, not only rare."""
    layout = None if isinstance(content, bytes) else (content.dtype.str, content.shape)
    digest = hashlib.sha256(repr((settings, layout)).encode())
    digest.update(content if isinstance(content, bytes) else np.ascontiguousarray(content).data)
    return digest.digest()[:16]


class MediaCache:
    """Decoded media by content key, in an LRU cache. Requests share the values, so nothing may write to them."""

    def __init__(self, max_entries: int = 256, max_bytes: int = 1 << 30) -> None:
        self._entries = LruCache[tuple[str | None, bytes], Any](max_entries=max_entries, max_size=max_bytes)
        self._salt: str | None = None

    def salted(self, salt: str | None) -> MediaCache:
        """The same room, in which only what was put with this salt is found."""
        view = copy.copy(self)
        view._salt = salt
        return view

    def get(self, key: bytes, make: Callable[[], T]) -> T:
        value: T | None = self._entries.get((self._salt, key))
        if value is None:
            value = make()  # with no lock held: a long decode must not hold up other requests
            self._entries.put((self._salt, key), value, value.nbytes)
        return value
