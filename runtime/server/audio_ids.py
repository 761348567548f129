"""What recent spoken replies said, since a later turn may name one by its `audio.id` alone."""

from __future__ import annotations

import sys
from typing import Any

from cachetools import TTLCache

from runtime.server.errors import invalid

KEPT_SECONDS = 3600
_KEPT_BYTES, _ENTRY_BYTES = 64 << 20, 512


class SpokenTurns:
    """The model reads its earlier turns as text, so no sound is kept."""

    def __init__(self, most_bytes: int = _KEPT_BYTES) -> None:
        self._texts: TTLCache[str, str] = TTLCache(
            most_bytes, KEPT_SECONDS, getsizeof=lambda text: sys.getsizeof(text) + _ENTRY_BYTES
        )

    def keep(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text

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
