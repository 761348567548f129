"""What recent spoken replies said, since a later turn may name one by its `audio.id` alone."""

from __future__ import annotations

import sys
from typing import Any

from runtime import LruCache
from runtime.server.errors import invalid

KEPT_SECONDS = 3600
_KEPT_BYTES, _ENTRY_BYTES = 64 << 20, 512


class AudioIds:
    """The text of recent spoken replies, by audio id. The model reads earlier turns as text, so no audio is kept."""

    def __init__(self, most_bytes: int = _KEPT_BYTES) -> None:
        self._texts = LruCache[str, str](max_size=most_bytes, lifetime=KEPT_SECONDS)

    def keep(self, audio_id: str, text: str) -> None:
        self._texts.put(audio_id, text, sys.getsizeof(text) + _ENTRY_BYTES)

    def restore(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._restored(message, f"messages[{index}].audio") for index, message in enumerate(messages)]

    def _restored(self, message: dict[str, Any], param: str) -> dict[str, Any]:
        if (audio := message.get("audio")) is None or message.get("content"):
            return message
        if not (isinstance(audio, dict) and isinstance(audio.get("id"), str)):
            raise invalid(param, 'must look like {"id": ...}')
        if (text := audio.get("transcript", self._texts.get(audio["id"]))) is None:
            raise invalid(f"{param}.id", "it is unknown or has expired; send the reply's transcript as content")
        return message | {"content": text}
