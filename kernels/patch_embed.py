"""The vision encoder's Conv3d patch embedding, from uint8 frames, with no float copy of them.

    out[patch] = ((pixels / 255 - mean) / std) . weight + bias + bilinear(table, the patch's place in its frame)

Frames are [frames, height, width, 3]; a lone frame stands for a whole pair. The weight is [columns, frames, patch,
patch, 3], so that both sides read whole lines. Rows come out in merge order: the patches that the merger joins are
neighbours. The processor's normalised float patches [rows, 3 * frames * patch * patch] are taken too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.tiling import Product, matrix_config


class PatchWeights(NamedTuple):
    """The patch convolution, the learned position table, and how pixels are normalised."""

    weight: Tensor
    bias: Tensor
    table: Tensor  # [side * side, columns]
    merge: int
    mean: float
    std: float


def merge_order(grid: Tensor, merge: int) -> Tensor:
    """[height, width, ...] to [height * width, ...]."""
    height, width, *rest = grid.shape
    return grid.reshape(height // merge, merge, width // merge, merge, *rest).transpose(1, 2).flatten(0, 3)


def _line_order(patches: Tensor, weight: Tensor) -> Tensor:
    """The processor puts the colour first."""
    return patches.view(patches.shape[0], 3, -1).transpose(1, 2).to(weight.dtype).reshape(patches.shape)


def reference(pixels: Tensor, grid: tuple[int, int, int], weights: PatchWeights) -> Tensor:
    (pairs, height, width), (columns, frames, patch, _, _) = grid, weights.weight.shape
    if pixels.dtype == torch.uint8:
        cut = pixels.expand(pairs * frames, -1, -1, -1).reshape(pairs, frames, height, patch, width, patch, 3)
        patches = merge_order(cut.permute(2, 4, 0, 1, 3, 5, 6), weights.merge).transpose(0, 1).flatten(2).flatten(0, 1)
        patches = ((patches / 255 - weights.mean) / weights.std).to(weights.weight.dtype)
    else:
        patches = _line_order(pixels, weights.weight)
    side = math.isqrt(weights.table.shape[0])
    table = weights.table.float().view(1, side, side, columns).permute(0, 3, 1, 2)
    places = F.interpolate(table, (height, width), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
    out = F.linear(patches, weights.weight.flatten(1), weights.bias).view(pairs, -1, columns)
    return (out + merge_order(places, weights.merge)).to(out.dtype).flatten(0, 1)


@triton.jit
def _neighbours(index, count, SIDE: tl.constexpr):
    place = (index * (SIDE - 1)).to(tl.float32) / tl.maximum(count - 1, 1)
    low = tl.minimum(place.to(tl.int32), SIDE - 1)
    return low[:, None], tl.minimum(low + 1, SIDE - 1)[:, None], (place - low)[:, None]


@triton.jit(do_not_specialize=["rows", "height", "width", "frame_step"])
def patch_embed_kernel(
    pixels_ptr, weight_ptr, bias_ptr, table_ptr, out_ptr, rows, height, width, frame_step, scale, shift,
    N: tl.constexpr, FRAMES: tl.constexpr, PATCH: tl.constexpr, MERGE: tl.constexpr, SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    LINE: tl.constexpr = 3 * PATCH
    K: tl.constexpr = FRAMES * PATCH * LINE
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    pair, token, corner = m // (height * width), m % (height * width) // (MERGE * MERGE), m % (MERGE * MERGE)
    y = token // (width // MERGE) * MERGE + corner // MERGE
    x = token % (width // MERGE) * MERGE + corner % MERGE
    top_left = ((pair * FRAMES * height + y) * PATCH * width + x).to(tl.int64) * LINE
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inside = (m < rows)[:, None] & (k < K)[None, :]
        w = tl.load(weight_ptr + n[:, None] * K + k[None, :], mask=(n < N)[:, None] & (k < K)[None, :], other=0.0)
        if pixels_ptr.dtype.element_ty == tl.uint8:
            line = k // (PATCH * LINE) * frame_step * height * PATCH + k // LINE % PATCH
            pixel_ptrs = pixels_ptr + top_left[:, None] + (line * width * LINE + k % LINE)[None, :]
            raw = tl.load(pixel_ptrs, mask=inside, other=0)
            patches = (raw.to(tl.float32) * scale + shift).to(w.dtype)
        else:
            patches = tl.load(pixels_ptr + m[:, None] * K + k[None, :], mask=inside, other=0.0)
        total = tl.dot(patches, tl.trans(w), total, input_precision="ieee")

    above, below, down = _neighbours(y, height, SIDE)
    left, right, across = _neighbours(x, width, SIDE)
    inside = (m < rows)[:, None] & (n < N)[None, :]
    for tap in tl.range(4, num_stages=1):  # not unrolled: four tiles of the table at once would spill
        entry = tl.where(tap >= 2, below, above) * SIDE + tl.where(tap % 2 == 1, right, left)
        share = tl.where(tap >= 2, down, 1 - down) * tl.where(tap % 2 == 1, across, 1 - across)
        total += share * tl.load(table_ptr + entry * N + n[None, :], mask=inside, other=0.0).to(tl.float32)
    total += tl.load(bias_ptr + n, mask=n < N, other=0.0).to(tl.float32)[None, :]
    tl.store(out_ptr + m[:, None] * N + n[None, :], total, mask=inside)


def launch(pixels: Tensor, grid: tuple[int, int, int], weights: PatchWeights) -> Tensor:
    rows, (columns, frames, patch, _, _) = math.prod(grid), weights.weight.shape
    frame_step = 1 if pixels.shape[0] > 1 else 0  # a lone frame is read twice
    if pixels.dtype != torch.uint8:
        pixels = _line_order(pixels, weights.weight)
    out = weights.weight.new_empty((rows, columns))
    # One tile size for every image, so that none compiles while serving.
    work = Product(4096, columns, 3 * frames * patch * patch, out.element_size())
    config = matrix_config(hardware.device_info(out.device), "patch_embed", work)
    patch_embed_kernel[triton.cdiv(columns, config.n), triton.cdiv(rows, config.m)](
        pixels_ptr=pixels, weight_ptr=weights.weight, bias_ptr=weights.bias, table_ptr=weights.table, out_ptr=out,
        rows=rows, height=grid[1], width=grid[2], frame_step=frame_step, scale=1 / (255 * weights.std),
        shift=-weights.mean / weights.std, N=columns, FRAMES=frames, PATCH=patch, MERGE=weights.merge,
        SIDE=math.isqrt(weights.table.shape[0]), BLOCK_M=config.m, BLOCK_N=config.n, BLOCK_K=config.k, **config.options,
    )  # fmt: skip
    return out
