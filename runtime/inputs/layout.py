"""Where media rows go in a prompt, and the rotary positions of the Thinker and the Talker.

Positions are float32 and fractional, so the order of additions shows in the last bit. It is transformers' order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from runtime.models.config import Config
from runtime.prompt import REPLY_START_ROWS, AudioInput, Chains, Positions, Prompt, Span, VisualInput

Ids = NDArray[np.int64]
Axes = NDArray[np.float32]
T = TypeVar("T")

TEMPLATE_ROWS = 3  # the template writes a medium as one placeholder between two markers


@dataclass(frozen=True)
class MediaShape:
    """All that tokens and positions need to know of one clip, image or video."""

    grid: tuple[int, int, int] = (0, 0, 0)  # t, h, w in tokens
    audio_tokens: int = 0
    step_seconds: float | None = None  # from one t to the next; videos alone have it

    @cached_property
    def visual_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def kind(self) -> str:
        if self.step_seconds:
            return "video"
        return "image" if self.grid[0] else "audio"

    @cached_property
    def markers(self) -> int:
        """The tokens that open it, and as many that close it."""
        return sum(1 for tokens in (self.visual_tokens, self.audio_tokens) if tokens)

    @cached_property
    def rows(self) -> int:
        return self.visual_tokens + self.audio_tokens + 2 * self.markers

    @cached_property
    def audio_alone(self) -> MediaShape:
        return MediaShape(audio_tokens=self.audio_tokens)


@dataclass(frozen=True, eq=False)
class Item:
    """A medium that is ready for the encoders. It may come in parts, each with a key and a span of its own."""

    shape: MediaShape
    visuals: tuple[VisualInput, ...] = ()
    audios: tuple[AudioInput, ...] = ()


def item_ids(config: Config, shape: MediaShape) -> Ids:
    """An item's tokens, markers included."""
    ids = config.tokens
    pairs = [(ids.vision_start, ids.vision_end)] if shape.visual_tokens else []
    if shape.audio_tokens:
        pairs.append((ids.audio_start, ids.audio_end))
    opening, closing = zip(*pairs, strict=True)
    visual = ids.image if shape.step_seconds is None else ids.video
    return np.concatenate((opening, np.where(interleave(config, shape), visual, ids.audio), closing[::-1]))


def interleave(config: Config, shape: MediaShape) -> NDArray[np.bool_]:
    """For each row between the markers, whether it is visual and not audio. Time orders them; video wins ties."""
    t, h, w = shape.grid
    times = np.repeat(np.arange(t) * (shape.step_seconds or 0.0) * config.positions_per_second, h * w)
    return np.argsort(np.concatenate((times, np.arange(shape.audio_tokens))), kind="stable") < len(times)


class Layout:
    """Builds prompts. What one works out for an item, the next reuses if the item stands in the same place."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._earlier: dict[Hashable, Any] = {}
        self._known: dict[Hashable, Any] = {}
        self._chains: Chains = {}

    def fill(self, template_ids: Ids, placeholders: Sequence[tuple[int, Item]]) -> Prompt:
        """From the template's ids, and the row at which each item stands in them."""
        pieces, placed = [], []
        taken = row = 0
        for start, item in placeholders:
            ids = self._once(item, partial(item_ids, self._config, item.shape))
            row += start - taken
            placed.append((row, item))
            pieces += [template_ids[taken:start], ids]
            taken, row = start + TEMPLATE_ROWS, row + len(ids)
        prompt = self.build(np.concatenate([*pieces, template_ids[taken:]]), placed)
        # The template's last turn is the reply's. It may go on with an empty think block, which the Talker never sees.
        last_turn = template_ids[np.flatnonzero(template_ids == self._config.tokens.im_start).max(initial=0) :]
        return replace(prompt, reply_header=self._reply_header(last_turn[:3]))

    def _reply_header(self, last_ids: Ids) -> Ids | None:
        ids = self._config.tokens
        return last_ids if last_ids[:-1].tolist() == [ids.im_start, ids.assistant] else None

    def build(self, token_ids: Ids, placed: Sequence[tuple[int, Item]]) -> Prompt:
        """From ids that hold each item's own, and the row of each one's first marker."""
        ids = self._config.tokens
        spans = [span for place in placed for span in self._once(place, partial(self._spans, token_ids, *place))]

        rows = np.arange(len(token_ids))
        turn_starts = np.maximum.accumulate(np.where(token_ids == ids.im_start, rows, 0))
        in_user_turn = token_ids.take(turn_starts + 1, mode="clip") == ids.user
        user_rows = rows[in_user_turn]
        in_talker = [(int(user_rows.searchsorted(start)), item.shape) for start, item in placed if in_user_turn[start]]

        axes = self._axes(len(token_ids), [(start, item.shape) for start, item in placed])
        talker_positions = self._talker_positions(len(user_rows) + REPLY_START_ROWS, in_talker)
        self._earlier, self._known = self._known, {}
        return Prompt(
            token_ids=token_ids,
            positions=Positions(axes, float(axes[0, -1] + 1)),
            spans=tuple(spans),
            user_rows=user_rows,
            talker_positions=talker_positions,
            reply_header=self._reply_header(token_ids[-3:]),
            chains=self._chains,
        )

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self._earlier.get(key)
        value: T = make() if found is None else found
        self._known[key] = value
        return value

    def _spans(self, token_ids: Ids, start: int, item: Item) -> list[Span]:
        config, tokens = self._config, token_ids[start : start + item.shape.rows]
        visual_part = start + np.flatnonzero((tokens == config.tokens.image) | (tokens == config.tokens.video))
        audio_part = start + np.flatnonzero(tokens == config.tokens.audio)
        spans = []
        for visual in item.visuals:
            count = math.prod(visual.grid) // config.vision.merge**2
            spans.append(Span(visual, visual_part[:count]))
            visual_part = visual_part[count:]
        for audio in item.audios:
            count = config.audio.tokens(len(audio.data) if audio.data.ndim == 2 else audio.frames)
            spans.append(Span(audio, audio_part[:count]))
            audio_part = audio_part[count:]
        return sorted(spans, key=lambda span: span.rows[0])

    def _talker_positions(self, length: int, placed: list[tuple[int, MediaShape]]) -> Positions:
        """The Talker is never told that videos have audio, and stops looking for grids after the last silent item.

        From there on it takes a soundtrack for a clip, and the rest of that video's rows for text.
        """
        last_silent = max((start for start, shape in placed if not shape.audio_tokens), default=-1)
        as_seen = [
            (start + shape.markers - 1, shape.audio_alone) if start > last_silent else (start, shape)
            for start, shape in placed
        ]
        axes = self._axes(length, as_seen)
        offset = axes.max() + 1 - length  # rounds to float32 here
        return Positions(axes, float(offset + length))

    def _axes(self, length: int, placed: list[tuple[int, MediaShape]]) -> Axes:
        pieces = []
        row, position = 0, np.float32(0)
        for start, shape in placed:
            stretch = start - row, shape, position
            pieces.append(self._once(stretch, partial(_through_item, self._config, *stretch)))
            row, position = start + shape.rows, pieces[-1][0, -1] + 1
        return np.concatenate([*pieces, _line(length - row, position)], axis=1)


def _through_item(config: Config, text_rows: int, shape: MediaShape, first: np.float32) -> Axes:
    """The positions of some text and of the item after it."""
    opening = first + text_rows
    body, last = _body(config, shape, opening + shape.markers)
    pieces = _line(text_rows, first), _line(shape.markers, opening), body, _line(shape.markers, last + 1)
    return np.concatenate(pieces, axis=1)


def _line(count: int, first: np.float32) -> Axes:
    return (np.arange(count, dtype=np.float32) + first)[None].repeat(3, axis=0)


def _body(config: Config, shape: MediaShape, first: np.float32) -> tuple[Axes, np.float32]:
    """The positions between an item's markers, and the one that the closing marker follows."""
    audio_part = _line(shape.audio_tokens, first)
    if not shape.visual_tokens:
        return audio_part, audio_part[0, -1]
    visual_part = np.indices(shape.grid, dtype=np.float32).reshape(3, -1)
    visual_part[0] *= shape.step_seconds or 0.0
    visual_part[0] *= config.positions_per_second
    visual_part += first
    if not shape.audio_tokens:
        return visual_part, visual_part.max()
    merged = np.concatenate((visual_part, audio_part), axis=1)
    # Only the stream that outlasts the other counts, even where a wide frame reached a higher position earlier.
    outlasting = visual_part[:, visual_part[0] > audio_part[0, -1]]
    return merged[:, np.argsort(merged[0], kind="stable")], (outlasting if outlasting.size else audio_part).max()
