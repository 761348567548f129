"""A call's history. Each medium is read once, and the template runs only when the history has changed."""

from __future__ import annotations

import bisect
import copy
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime.errors import InputError
from runtime.features.live.settings import CallSettings
from runtime.inputs.cache import MediaCache
from runtime.inputs.layout import TEMPLATE_ROWS, Ids, Item, Layout
from runtime.inputs.messages import split_messages
from runtime.inputs.options import InputOptions
from runtime.inputs.prepare import Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Config, Json
from runtime.prompt import Prompt
from runtime.types import Trimmed, Usage


def new_id() -> str:
    return f"item_{secrets.token_hex(12)}"


class Said(NamedTuple):
    """A spoken reply before any cut."""

    text: str
    seconds: float | None  # None if its speech was never finished


@dataclass(frozen=True, eq=False)
class Entry:
    """One message of the history, with its media ready for the encoders."""

    id: str
    turn: Json  # as the template sees it
    items: Sequence[Item] = ()
    said: Said | None = None


def spoken_turn(name: str, item: Item) -> Entry:
    return Entry(name, {"role": "user", "content": [{"type": item.shape.kind}]}, [item])


def with_picture(typed: Entry, picture: Entry) -> Entry:
    content = typed.turn["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return Entry(typed.id, typed.turn | {"content": [*picture.turn["content"], *parts]}, picture.items)


class Conversation:
    """A call's history, and the prompts made from it. It drops the oldest turns when they outgrow the context."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: int, report: Callable[[Trimmed], None]) -> None:
        self.version = 0  # goes up with every change
        self._entries: list[Entry] = []
        self._context, self._report = context, report
        self._preparer = Preparer(config, tokenizer.remembering(), context, MediaCache(max_entries=0))
        self._layout = Layout(config)
        self._outlined: tuple[object, tuple[Ids, list[int]]] | None = None

    def context(self, settings: CallSettings) -> int:
        return min(settings.context, self._context)

    def read(self, name: str, message: Mapping[str, Any], options: InputOptions) -> Entry:
        """Decodes a message's media. It changes nothing, so it needs no lock."""
        [turn], parts = split_messages([message])
        return Entry(name, turn, self._preparer.items(parts, options))

    def aside(self, entries: Sequence[Entry | str]) -> Conversation:
        """Another history, of new entries and the ids of this one's. It is refused, not trimmed, if it is too long."""
        other = copy.copy(self)
        other._report = _refuse
        other._set([self._entries[self._place(entry)] if isinstance(entry, str) else entry for entry in entries])
        return other

    def clear(self) -> None:
        self._set([])

    def find(self, name: str) -> Entry | None:
        return next((entry for entry in reversed(self._entries) if entry.id == name), None)

    def append(self, entry: Entry) -> None:
        self._set([*self._entries, entry])

    def insert(self, entry: Entry, after: str | None, settings: CallSettings) -> None:
        """`after` is an id, "root" for the start or None for the end. What can never fit is refused."""
        if self.find(entry.id):
            raise InputError(f"the history has {entry.id!r} already")
        if len(self._entries) >= self.context(settings) // 2:  # empty replies take no tokens, so trimming misses them
            raise InputError(f"the history has its limit of {len(self._entries):,} messages")
        place = len(self._entries)
        if after is not None:
            place = 0 if after == "root" else self._place(after) + 1
        self._set(self._fitting([*self._entries[:place], entry, *self._entries[place:]], [], settings))

    def replace(self, entry: Entry) -> None:
        self._set([entry if old.id == entry.id else old for old in self._entries])

    def remove(self, name: str) -> None:
        place = self._place(name)
        self._set(self._entries[:place] + self._entries[place + 1 :])

    def check(self, settings: CallSettings) -> None:
        """Raises if no prompt could be made with these settings."""
        self._keep(self._fitting(self._entries, [], settings))

    def prompt(self, settings: CallSettings, pending: Item | None, margin: int = 0) -> tuple[Prompt, Usage]:
        """With a turn that is not in the history yet, and that may grow by `margin` tokens."""
        last = [spoken_turn("", pending)] if pending else []
        (ids, starts), items = self._current_outline(last, settings), _items(self._entries + last)
        if _tokens(ids, items) + margin > self._limit(settings):
            self._keep(self._fitting(self._entries, last, settings, margin))
            (ids, starts), items = self._current_outline(last, settings), _items(self._entries + last)
        prompt = self._layout.fill(ids, list(zip(starts, items, strict=True)))
        audio_tokens = sum(item.shape.audio_tokens for item in items)
        images, videos = (
            sum(i.shape.visual_tokens for i in items if i.shape.kind == kind) for kind in ("image", "video")
        )
        return prompt, Usage(len(prompt.token_ids), audio_tokens, images, videos)

    def _set(self, entries: list[Entry]) -> None:
        self._entries = entries
        self.version += 1

    def _keep(self, entries: list[Entry]) -> None:
        if len(entries) < len(self._entries):
            self._set(entries)

    def _place(self, name: str) -> int:
        if (entry := self.find(name)) is None:
            raise InputError(f"the history has no {name!r}")
        return self._entries.index(entry)

    def _limit(self, settings: CallSettings) -> int:
        context = self.context(settings)
        return context - min(settings.inputs.reply_tokens, context // 4)

    def _fitting(self, entries: list[Entry], last: list[Entry], settings: CallSettings, margin: int = 0) -> list[Entry]:
        """The entries that fit. Trimming loses the prefix cache, so it is done seldom and drops much at once."""

        def kept(cut: int) -> list[Entry]:
            return [entry for place, entry in enumerate(entries) if place >= cut or entry.turn["role"] == "system"]

        def tokens(cut: int) -> int:
            return _tokens(self._outline(kept(cut) + last, settings)[0], _items(kept(cut) + last))

        if tokens(0) + margin <= self._limit(settings):
            return entries
        context = self.context(settings)
        target = min(settings.keep * context, self._limit(settings) - margin)
        cuts = [0, *(place for place, entry in enumerate(entries + last) if entry.turn["role"] == "user")]
        cut = cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: tokens(cut) <= target)]
        if (least := tokens(cut)) >= context:
            raise InputError(f"the prompt takes {least:,} tokens, and the call's context holds {context:,}")
        if dropped := tuple(entry.id for entry in entries[:cut] if entry.turn["role"] != "system"):
            self._report(Trimmed(dropped))
        return kept(cut)

    def _current_outline(self, last: list[Entry], settings: CallSettings) -> tuple[Ids, list[int]]:
        tools, turns = settings.options.tools, [entry.turn for entry in last]
        key = self.version, settings.instructions, settings.inputs, tools, turns
        if self._outlined is None or self._outlined[0] != key:
            self._outlined = key, self._outline(self._entries + last, settings)
        return self._outlined[1]

    def _outline(self, entries: list[Entry], settings: CallSettings) -> tuple[Ids, list[int]]:
        turns: list[Json] = [{"role": "system", "content": settings.instructions}] if settings.instructions else []
        for entry in entries:
            turn = entry.turn
            if turn["role"] != "assistant" or turn["content"]:
                turns.append(turn)
            elif (calls := turn.get("tool_calls")) and turns and turns[-1]["role"] == "assistant":
                # A reply's calls have ids of their own here, and belong to its turn.
                turns[-1] = turns[-1] | {"tool_calls": turns[-1].get("tool_calls", []) + calls}
            elif calls:  # or else it is a reply of which nothing was heard
                turns.append(turn)
        kinds = [item.shape.kind for item in _items(entries)]
        turns = turns or [{"role": "user", "content": ""}]
        return self._preparer.outline(turns, kinds, settings.inputs, settings.options.tools)


def _refuse(_: Trimmed) -> None:
    raise InputError("the history given for this reply does not fit the call's context")


def _items(entries: list[Entry]) -> list[Item]:
    return [item for entry in entries for item in entry.items]


def _tokens(template_ids: Ids, items: list[Item]) -> int:
    return len(template_ids) + sum(item.shape.rows - TEMPLATE_ROWS for item in items)
