"""How large images and frames become, and which frames are taken. Arithmetic only."""

from __future__ import annotations

import math

import torch

from runtime.errors import InputError
from runtime.inputs.options import InputOptions, ItemOptions
from runtime.models.config import VisionConfig

Size = tuple[int, int]  # height, width

# qwen-omni-utils' constants, in tokens.
FRAME_MAX_TOKENS = 768
_FRAME_MIN_TOKENS = 128
_VIDEO_TOTAL_TOKENS = 115_200
_IMAGE_MIN_TOKENS = 4
_RESIZED_MAX_TOKENS = 16_384
_MAX_ASPECT = 200


def token_side(vision: VisionConfig) -> int:
    return vision.patch * vision.merge


def image_size(vision: VisionConfig, size: Size, item: ItemOptions, options: InputOptions) -> Size:
    side = token_side(vision)
    tokens = options.setting("image_max_tokens")
    cap = tokens * side**2 if tokens else vision.max_pixels
    most = item.max_pixels or max(cap, item.min_pixels or 0)
    return _snap(size, side, item.min_pixels or min(_IMAGE_MIN_TOKENS * side**2, most), most, item)


def _has_pixel_budget(item: ItemOptions, options: InputOptions) -> bool:
    budgets = (item.min_pixels, item.max_pixels, item.total_pixels, item.resized_height)
    return any((*budgets, options.setting("video_max_tokens"), options.setting("video_total_pixels")))


def frame_size(
    vision: VisionConfig, size: Size, steps: int, item: ItemOptions, options: InputOptions, default_tokens: int
) -> Size:
    """`steps` counts frame pairs. `default_tokens` caps a pair where the caller gave no budget."""
    side = token_side(vision)
    if _has_pixel_budget(item, options):
        default_tokens = FRAME_MAX_TOKENS
    cap = (options.setting("video_max_tokens") or default_tokens) * side**2
    share = (item.total_pixels or options.setting("video_total_pixels") or _VIDEO_TOTAL_TOKENS * side**2) / steps
    asked = item.max_pixels or math.inf
    usual = _FRAME_MIN_TOKENS * side**2
    least = item.min_pixels or (usual if usual <= min(cap, asked) else 0)  # a cap below the usual floor removes it
    return _snap(size, side, least, min(max(min(cap, share), int(least * 1.05)), asked), item)


def _snap(size: tuple[float, float], side: int, least: float, most: float, item: ItemOptions) -> Size:
    """The nearest size in whole tokens, scaled into the range of areas where it falls outside."""
    if item.resized_height and item.resized_width:
        size = item.resized_height, item.resized_width
        least, most = _IMAGE_MIN_TOKENS * side**2, _RESIZED_MAX_TOKENS * side**2
    if max(size) > _MAX_ASPECT * min(size):
        raise InputError(f"is {size[1]}x{size[0]}: one side may be at most {_MAX_ASPECT} times the other")
    tokens = [max(round(length / side), 1) for length in size]
    area = math.prod(tokens) * side**2
    if area > most:
        shrink = math.sqrt(math.prod(size) / most)
        tokens = [max(math.floor(length / shrink / side), 1) for length in size]
    elif area < least:
        grow = math.sqrt(least / math.prod(size))
        tokens = [math.ceil(length * grow / side) for length in size]
    return tokens[0] * side, tokens[1] * side


def choose_frames(
    total: int, rate: float, group: int, item: ItemOptions, options: InputOptions, sound_seconds: float = 0.0
) -> tuple[list[int], float]:
    """Which of `total` evenly timed frames to take, and their rate. `group` frames make one step of the grid."""
    first = math.ceil(min(item.video_start * rate, total))
    last = total - 1 if item.video_end is None else math.floor(min(item.video_end * rate, total - 1))
    if first > last:  # no frame begins in the range, so a player goes on showing the one before it
        if item.video_start >= (seconds := max(total / rate, sound_seconds)):
            raise InputError(f"has no frame in the time range asked for; it lasts {seconds:.2f} s")
        first = last
    available = last - first + 1
    if available / rate > options.limits.seconds:
        raise InputError(f"lasts longer than the limit of {options.limits.seconds:g} s: give video_start and video_end")

    wanted = available / rate * (item.fps or options.setting("fps"))
    most = min(item.max_frames or options.setting("max_frames"), available)
    if item.nframes:
        if item.nframes > available:
            raise InputError(f"nframes is {item.nframes}, and there are only {available} frames")
        count = min(round(item.nframes / group) * group, available)
    elif options.frame_sampling == "vllm":
        count = math.floor(min(wanted, most))
    else:
        least = math.ceil((item.min_frames or options.setting("min_frames")) / group) * group
        count = math.floor(min(max(wanted, least), most) / group) * group
    count = max(count, 1)
    check_frame_count(count, options)
    # torch's float32 spacing decides which way a half rounds, as it does in qwen-omni-utils.
    chosen = torch.linspace(first, last, count, dtype=torch.float32, device="cpu").round().long()
    return chosen.tolist(), count / available * rate


def check_frame_count(count: int, options: InputOptions) -> None:
    if not 0 < count <= options.limits.frames:
        raise InputError(f"gives {count:,} frames; a video may give 1 to {options.limits.frames:,}")
