"""The conversation as the client is told it."""

from __future__ import annotations

from collections.abc import Callable

from runtime.server.errors import ApiError
from runtime.server.json_sse import Json

Send = Callable[..., None]  # an event's type, then its fields


class Items:
    """The conversation's items in order. Each is replaced, never changed, as an unsent event may still hold it."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._order: list[str] = []
        self._items: dict[str, Json] = {}

    @property
    def last(self) -> str | None:
        return self._order[-1] if self._order else None

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def get(self, name: str, code: str) -> Json:
        if name not in self._items:
            raise ApiError(400, f"the conversation has no item {name!r}", code, "item_id")
        return self._items[name]

    def add(self, item: Json, after: str | None = None) -> None:
        place = len(self._order)
        if after == "root":
            place = 0
        elif after in self._items:
            place = self._order.index(after) + 1
        self._order.insert(place, item["id"])
        self._items[item["id"]] = item
        self._tell("conversation.item.added", item)

    def finish(self, item: Json) -> None:
        if item["id"] in self._items:  # a reply may be deleted while it runs
            self._items[item["id"]] = item
            self._tell("conversation.item.done", item)

    def set_transcript(self, name: str, transcript: str) -> None:
        if item := self._items.get(name):
            self._items[name] = item | {"content": [item["content"][0] | {"transcript": transcript}]}

    def delete(self, name: str) -> None:
        if self._items.pop(name, None):
            self._order.remove(name)
            self._send("conversation.item.deleted", item_id=name)

    def forget_all(self) -> None:
        """For a session that has no context to bound them."""
        self._order.clear()
        self._items.clear()

    def _tell(self, kind: str, item: Json) -> None:
        place = self._order.index(item["id"])
        self._send(kind, previous_item_id=self._order[place - 1] if place else None, item=item)
