"""The request that the running task serves. Middleware fills it in, so that no route has to pass it on."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from runtime import Cancellation
from runtime.server.pacing import PacedCancellation

T = TypeVar("T")

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)  # it goes into the log and a header


@dataclass
class RequestContext:
    """One request or call: its id, whose it is, and what stops its work on other threads."""

    id: str
    api_key: str = field(default="", repr=False)  # a client secret stands for the key that made it
    cancellation: Cancellation = field(default_factory=PacedCancellation)
    has_long_text: bool = False

    def cache_salt(self, asked: str | None = None) -> str:
        """Names what this request may share. No salt that a client asks for gives the name of another key's."""
        return hashlib.sha256(json.dumps([self.api_key, asked]).encode()).hexdigest()


# It has no default, so that work which has lost its request fails, and does not use caches that all share.
CURRENT = ContextVar[RequestContext]("request")


@contextmanager
def serving_request(offered_id: str = "") -> Iterator[RequestContext]:
    """However the block ends, the request's decoding, fetching and transcription are cancelled."""
    context = RequestContext(offered_id if _USABLE_ID.fullmatch(offered_id) else f"req_{secrets.token_hex(12)}")
    token = CURRENT.set(context)
    try:
        yield context
    finally:
        context.cancellation.cancel()
        CURRENT.reset(token)


def paced(values: Iterable[T]) -> Iterator[T]:
    """For a loop whose length the client decides. It waits its turn, and ends when the client leaves."""
    cancellation = CURRENT.get().cancellation
    for value in values:
        cancellation.check()
        yield value
