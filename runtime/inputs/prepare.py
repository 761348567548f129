"""Messages to a prompt: measure every medium, settle the sizes, and only then decode pixels."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from runtime.errors import InputError
from runtime.inputs import sizing
from runtime.inputs.cache import MediaCache, content_key
from runtime.inputs.cancellation import watching
from runtime.inputs.layout import TEMPLATE_ROWS, Ids, Item, Layout, MediaShape, interleave
from runtime.inputs.media import Footage, Medium, Reader
from runtime.inputs.messages import Messages, Part, Tools, check_tools, naming, split_messages
from runtime.inputs.options import InputOptions
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Config, Json
from runtime.prompt import Prompt, VisualInput, require_vision
from runtime.types import ItemUsage, Usage

__all__ = ["InputOptions", "Messages", "Preparer", "Tools"]

_SMALLEST_FRAME_TOKENS = 16  # below this a video shows nothing, and an error serves better


@dataclass(frozen=True, eq=False)
class _Plan:
    """A conversation that is tokenised and measured, with no pixels decoded yet."""

    template_ids: Ids
    starts: list[int]  # of each medium in those ids
    media: list[Medium]
    shapes: list[MediaShape]
    usage: Usage


class Preparer:
    """Turns messages into a prompt that fits the context, or raises InputError. Many threads may call it at once."""

    def __init__(self, config: Config, tokenizer: Tokenizer, max_context: int, cache: MediaCache | None = None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._max_context = max_context
        self._cache = cache or MediaCache()

    def count(self, messages: Messages, options: InputOptions, *, tools: Tools | None = None) -> Usage:
        """What `prepare` would use. Audio is decoded, since only its samples tell its length."""
        with watching(options.cancellation):
            return self._plan(messages, options, tools).usage

    def prepare(self, messages: Messages, options: InputOptions, *, tools: Tools | None = None) -> tuple[Prompt, Usage]:
        with watching(options.cancellation):
            plan = self._plan(messages, options, tools)
            items = self._decoded(plan.media, plan.shapes, options)
        return Layout(self._config).fill(plan.template_ids, list(zip(plan.starts, items, strict=True))), plan.usage

    def outline(
        self, turns: Sequence[Json], kinds: Sequence[str], options: InputOptions, tools: Tools | None
    ) -> tuple[Ids, list[int]]:
        """The template's ids for turns from `split_messages`, and the row at which each of their media stands."""
        encoded = self._tokenizer.encode_chat(
            turns,
            check_tools(tools),
            options.limits.text_characters,
            enable_thinking=options.enable_thinking,
            trust_tags=bool(options.trust_tags),
            continuing=bool(options.continue_final_message),
        )
        ids = np.asarray(encoded, np.int64)
        special = self._config.tokens
        places = np.flatnonzero((ids == special.audio) | (ids == special.image) | (ids == special.video))
        if ids[places].tolist() != [getattr(special, kind) for kind in kinds]:
            raise InputError("the chat template leaves out some of the media: move them to a user's message")
        return ids, (places - 1).tolist()

    def items(self, parts: Sequence[Part], options: InputOptions) -> list[Item]:
        """Media alone, for a conversation that reads each of them once."""
        with watching(options.cancellation):
            media, shapes, _ = self._measure(parts, options, 0)
            return self._decoded(media, shapes, options)

    def _decoded(self, media: Sequence[Medium], shapes: Sequence[MediaShape], options: InputOptions) -> list[Item]:
        cache = self._cache.salted(options.cache_salt)
        return [self._item(medium, shape, cache) for medium, shape in zip(media, shapes, strict=True)]

    def _item(self, medium: Medium, shape: MediaShape, cache: MediaCache) -> Item:
        with naming(medium.part.name):
            visuals = (self._visual(medium.footage, shape, cache),) if medium.footage else ()
        return Item(shape, visuals, (medium.audio,) if medium.audio else ())

    def _plan(self, messages: Messages, options: InputOptions, tools: Tools | None) -> _Plan:
        turns, parts = split_messages(messages)
        ids, starts = self.outline(turns, [part.kind for part in parts], options, tools)
        return _Plan(ids, starts, *self._measure(parts, options, len(ids) - TEMPLATE_ROWS * len(parts)))

    def _measure(
        self, parts: Sequence[Part], options: InputOptions, text_tokens: int
    ) -> tuple[list[Medium], list[MediaShape], Usage]:
        if len(parts) > options.limits.items:
            raise InputError(f"the messages hold {len(parts):,} media; the limit is {options.limits.items:,}")
        self._check_fit(text_tokens, [], [])
        if any(part.kind != "audio" for part in parts):
            require_vision(self._config)

        reader = Reader(self._config, options, self._cache, self._max_context - text_tokens)
        media = []
        for part in parts:
            with naming(part.name):
                media.append(reader.read(part))
        reply = min(options.reply_tokens, self._max_context // 4)
        shapes = self._fit(media, options, self._max_context - text_tokens - reply)
        tokens = text_tokens + sum(shape.rows for shape in shapes)
        self._check_fit(tokens, media, shapes)  # before anything is made for each token

        items = tuple(map(self._item_usage, media, shapes))
        usage = Usage(
            prompt_tokens=tokens,
            audio_tokens=sum(item.audio_tokens for item in items),
            image_tokens=sum(item.visual_tokens for item in items if item.kind == "image"),
            video_tokens=sum(item.visual_tokens for item in items if item.kind == "video"),
            items=items,
        )
        return media, shapes, usage

    def _check_fit(self, tokens: int, media: Sequence[Medium], shapes: Sequence[MediaShape]) -> None:
        if tokens < self._max_context:
            return
        problem = f"the prompt takes {tokens:,} tokens, and the context holds {self._max_context:,} with the reply"
        if media:
            sizes = (shape.visual_tokens + shape.audio_tokens for shape in shapes)
            size, name = max(zip(sizes, (medium.part.name for medium in media), strict=True))
            problem += f"; {name} takes {size:,}: lower its max_pixels or fps, or give a time range"
        raise InputError(problem)

    def _fit(self, media: Sequence[Medium], options: InputOptions, room: int) -> list[MediaShape]:
        """Videos with no pixel budget share the largest cap on a frame pair's tokens that fits."""

        def shapes_at(cap: int) -> list[MediaShape]:
            return [self._shape(medium, options, cap) for medium in media]

        def fits(shapes: list[MediaShape]) -> bool:
            return sum(shape.rows for shape in shapes) <= room

        caps = range(sizing.FRAME_MAX_TOKENS, _SMALLEST_FRAME_TOKENS - 1, -1)
        if fits(largest := shapes_at(caps[0])):
            return largest
        return shapes_at(caps[bisect.bisect_left(caps, True, hi=len(caps) - 1, key=lambda cap: fits(shapes_at(cap)))])

    def _shape(self, medium: Medium, options: InputOptions, frame_tokens: int) -> MediaShape:
        vision, footage, item = self._config.vision, medium.footage, medium.part.options
        audio_tokens = self._config.audio.tokens(medium.audio.frames) if medium.audio else 0
        if footage is None:
            return MediaShape(audio_tokens=audio_tokens)
        with naming(medium.part.name):
            if footage.fps is None:
                steps, step_seconds = 1, None
                height, width = sizing.image_size(vision, footage.size, item, options)
            else:
                steps, step_seconds = len(footage.frames) // vision.patch_frames, vision.patch_frames / footage.fps
                height, width = sizing.frame_size(vision, footage.size, steps, item, options, frame_tokens)
        side = sizing.token_side(vision)
        return MediaShape((steps, height // side, width // side), audio_tokens, step_seconds)

    def _item_usage(self, medium: Medium, shape: MediaShape) -> ItemUsage:
        side = sizing.token_side(self._config.vision)
        runs: list[int] = []
        if medium.footage and medium.audio:
            seen = interleave(self._config, shape)
            runs = np.diff(np.flatnonzero(np.diff(seen, prepend=False, append=not seen[-1]))).tolist()
        return ItemUsage(
            kind=medium.part.kind,
            name=medium.part.name,
            visual_tokens=shape.visual_tokens,
            audio_tokens=shape.audio_tokens,
            frames=len(medium.footage.frames) if medium.footage else 0,
            width=shape.grid[2] * side,
            height=shape.grid[1] * side,
            fps=(medium.footage.fps or 0.0) if medium.footage else 0.0,
            audio_seconds=len(medium.audio.data) / self._config.audio.sample_rate if medium.audio else 0.0,
            interleave=tuple(runs),
        )

    def _visual(self, footage: Footage, shape: MediaShape, cache: MediaCache) -> VisualInput:
        vision = self._config.vision
        t, h, w = shape.grid
        size = h * sizing.token_side(vision), w * sizing.token_side(vision)
        key = content_key("sight", footage.key(), footage.frames, size)
        return VisualInput(cache.get(key, lambda: _decode(footage, size)), (t, h * vision.merge, w * vision.merge), key)


def _decode(footage: Footage, size: sizing.Size) -> torch.Tensor:
    """Only one frame is ever held at its full size."""
    places = defaultdict(list)
    for place, number in enumerate(footage.frames):
        places[number].append(place)
    frames = np.empty((len(footage.frames), *size, 3), np.uint8)
    with closing(footage.read(size)) as decoded:  # an error must not leave a decoder holding its room
        for number, pixels in decoded:
            frames[places[number]] = pixels
    return torch.from_numpy(frames)
