"""The transformers processor's tensors, as prompts."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from runtime.errors import InputError
from runtime.inputs.cache import content_key
from runtime.inputs.layout import Ids, Item, Layout, MediaShape, item_ids
from runtime.models.config import Config
from runtime.prompt import AudioInput, Prompt, VisualInput

T = TypeVar("T")


def prompts_from_tensors(
    config: Config,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    input_features: Tensor | None = None,
    feature_attention_mask: Tensor | None = None,
    pixel_values: Tensor | None = None,
    image_grid_thw: Tensor | None = None,
    pixel_values_videos: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    video_second_per_grid: Tensor | Sequence[float] | None = None,
) -> list[Prompt]:
    """One prompt for each row of a batch, without its padding. Media are taken in the order of their tokens."""
    audios = deque(_audios(config, input_features, feature_attention_mask))
    images = deque(_visuals(config, pixel_values, image_grid_thw, "pixel_values", "image_grid_thw"))
    videos = deque(_visuals(config, pixel_values_videos, video_grid_thw, "pixel_values_videos", "video_grid_thw"))
    steps = deque(torch.as_tensor([] if video_second_per_grid is None else video_second_per_grid).flatten().tolist())
    if not all(0 < step < math.inf for step in steps):
        raise InputError(f"video_second_per_grid must be positive, not {list(steps)}")

    ids = config.tokens
    prompts = []
    for row, tokens in enumerate(_rows(config, input_ids, attention_mask)):
        items: list[tuple[int, Item]] = []
        end = 0
        for start in np.flatnonzero((tokens == ids.vision_start) | (tokens == ids.audio_start)).tolist():
            if start < end:
                continue
            opening = tokens[start : start + 2].tolist()
            visual, step = None, None
            if opening == [ids.vision_start, ids.image]:
                visual = _take(images, "pixel_values")
            elif opening[0] == ids.vision_start:
                visual, step = _take(videos, "pixel_values_videos"), _take(steps, "video_second_per_grid")
            audio = _take(audios, "input_features") if ids.audio_start in opening else None
            shape = _shape(config, visual, audio, step)
            items.append((start, Item(shape, (visual,) if visual else (), (audio,) if audio else ())))
            end = start + shape.rows
        _check_tokens(config, tokens, items, f"input_ids[{row}]")
        prompts.append(Layout(config).build(tokens, items))

    unused = {"input_features": len(audios), "pixel_values": len(images), "pixel_values_videos": len(videos)}
    for name, count in unused.items():
        if count:
            raise InputError(f"{name} holds {count} more item(s) than input_ids has places for")
    return prompts


def _take(queue: deque[T], name: str) -> T:
    if not queue:
        raise InputError(f"input_ids has places for more items than {name} holds")
    return queue.popleft()


def _shape(config: Config, visual: VisualInput | None, audio: AudioInput | None, step: float | None) -> MediaShape:
    t, h, w = visual.grid if visual else (0, 0, 0)
    merge = config.vision.merge
    return MediaShape((t, h // merge, w // merge), config.audio.tokens(audio.frames) if audio else 0, step)


def _check_tokens(config: Config, tokens: Ids, items: Sequence[tuple[int, Item]], name: str) -> None:
    for start, item in items:
        shape = item.shape
        found, expected = tokens[start : start + shape.rows], item_ids(config, shape)
        # Any interleave will do: a step that was cast to BF16 no longer gives the processor's.
        if found[-1] != expected[-1] or not np.array_equal(np.sort(found), np.sort(expected)):
            raise InputError(
                f"{name}: the tokens from {start} on do not match their medium, "
                f"which needs {shape.visual_tokens} visual and {shape.audio_tokens} audio tokens between its markers"
            )
    ids = config.tokens
    owned = sum(item.shape.visual_tokens + item.shape.audio_tokens for _, item in items)
    if stray := np.isin(tokens, (ids.audio, ids.image, ids.video)).sum() - owned:
        raise InputError(f"{name} has {stray} media token(s) outside any start and end markers")


def _rows(config: Config, input_ids: Tensor, attention_mask: Tensor | None) -> Iterator[Ids]:
    if input_ids.ndim != 2 or input_ids.is_floating_point():
        raise InputError(f"input_ids must be integers [batch, tokens], not {input_ids.dtype} {list(input_ids.shape)}")
    batch = input_ids.cpu().long()
    for row, (padded, keep) in enumerate(zip(batch, _mask(attention_mask, batch.shape, "attention_mask"), strict=True)):
        tokens = padded[keep].numpy()
        if not len(tokens):
            raise InputError(f"input_ids[{row}] is empty")
        if tokens.min() < 0 or tokens.max() >= config.vocab:
            raise InputError(f"input_ids[{row}] has ids outside the vocabulary of {config.vocab:,}")
        yield tokens


def _mask(mask: Tensor | None, shape: tuple[int, ...], name: str) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    if mask.shape != shape:
        raise InputError(f"{name} has shape {list(mask.shape)}, not {list(shape)}")
    return mask.cpu().bool()


def _audios(config: Config, features: Tensor | None, mask: Tensor | None) -> Iterator[AudioInput]:
    if features is None:
        return
    if features.ndim != 3 or features.shape[1] != config.audio.mel_bins:
        raise InputError(f"input_features must be [clips, {config.audio.mel_bins}, frames], not {list(features.shape)}")
    mask = _mask(mask, (len(features), features.shape[2]), "feature_attention_mask")
    for index, (clip, keep) in enumerate(zip(features.detach().cpu(), mask, strict=True)):
        mel = clip.T[keep].float().contiguous()
        if not len(mel):
            raise InputError(f"input_features[{index}] has no sound")
        yield AudioInput(mel, len(mel), content_key("mel", content=mel.numpy()))


def _visuals(
    config: Config, patches: Tensor | None, grids: Tensor | None, name: str, grid_name: str
) -> Iterator[VisualInput]:
    if patches is None and grids is None:
        return
    if patches is None or grids is None:
        raise InputError(f"{name} and {grid_name} must be given together")
    vision = config.vision
    if grids.ndim != 2 or grids.shape[1] != 3 or (grids < 1).any() or (grids[:, 1:] % vision.merge).any():
        raise InputError(f"{grid_name} must be rows of t, h, w, with h and w multiples of {vision.merge}")
    sizes: list[tuple[int, int, int]] = [(t, h, w) for t, h, w in grids.long().tolist()]
    counts = [math.prod(size) for size in sizes]
    expected = [sum(counts), 3 * vision.patch_frames * vision.patch**2]
    if list(patches.shape) != expected or not patches.is_floating_point():
        raise InputError(f"{name} is {patches.dtype} {list(patches.shape)}, and {grid_name} needs floats {expected}")
    for data, grid in zip(patches.detach().cpu().contiguous().split(counts), sizes, strict=True):
        yield VisualInput(data, grid, content_key("patches", grid, data.dtype, content=data.view(torch.uint8).numpy()))
