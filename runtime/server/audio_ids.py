"""What recent spoken replies said, since a later turn may name one by its `audio.id` alone."""

from __future__ import annotations

import sys
from typing import Any

from runtime import LruCache
from runtime.server.context import CURRENT
from runtime.server.errors import invalid

KEPT_SECONDS = 3600
_KEPT_BYTES, _ENTRY_BYTES = 64 << 20, 512


class AudioIds:
    """The text of recent spoken replies, by audio id. The model reads earlier turns as text, so no audio is kept.

    An id is known only to requests with the same API key and `cache_salt`.
    """

    def __init__(self, most_bytes: int = _KEPT_BYTES) -> None:
        self._texts = LruCache[tuple[str, str], str](max_size=most_bytes, lifetime=KEPT_SECONDS)

    def keep(self, audio_id: str, text: str, cache_salt: str | None = None) -> None:
        self._texts.put((CURRENT.get().cache_salt(cache_salt), audio_id), text, sys.getsizeof(text) + _ENTRY_BYTES)

    def restore(self, messages: list[dict[str, Any]], cache_salt: str | None = None) -> list[dict[str, Any]]:
        owner = CURRENT.get().cache_salt(cache_salt)
        return [
            self._restored(message, owner, f"messages[{index}].audio") if "audio" in message else message
            for index, message in enumerate(messages)
        ]

    def _restored(self, message: dict[str, Any], owner: str, param: str) -> dict[str, Any]:
        if (audio := message.get("audio")) is None or message.get("content"):
            return message
        if not (isinstance(audio, dict) and isinstance(audio.get("id"), str)):
            raise invalid(param, 'must look like {"id": ...}')
        if (text := audio.get("transcript", self._texts.get((owner, audio["id"])))) is None:
            raise invalid(f"{param}.id", "it is unknown or has expired; send the reply's transcript as content")
        return message | {"content": text}
