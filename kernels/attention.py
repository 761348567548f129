"""What the attention kernels share: the running softmax, the walk over pages, tile sizes, and the library kernels."""

from __future__ import annotations

import importlib
import importlib.metadata

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.tuning import LaunchConfig

PAGE_SIZE = 16
PAGE = tl.constexpr(PAGE_SIZE)

# Stands in for minus infinity as a running maximum, so that a row with nothing visible yet stays finite.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def softmax_step(scores, peak, mass, HEAD_DIM: tl.constexpr):
    """Take in one tile of unscaled q.k. Returns its weights, the factor for earlier sums, and the new base-2 state."""
    scale = 1.4426950408889634 / HEAD_DIM**0.5
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay[:, None], new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def cache_places(
    pages_ptr, index, real, kv_head, TABLE_WIDTH: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Offsets [n, HEAD_DIM] of a sequence's positions in the KV cache. A table that is too short is a ring."""
    page = tl.load(pages_ptr + index // PAGE % TABLE_WIDTH, mask=real, other=0).to(tl.int64)
    return (((page * PAGE + index % PAGE) * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def attend_tile(q, k, v, visible, peak, mass, out):
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    weights, decay, peak, mass = softmax_step(scores, peak, mass, q.shape[1])
    return peak, mass, tl.dot(weights.to(v.dtype), v, out * decay, input_precision="ieee")


@triton.jit
def attend_pages(
    q, q_index, keys_ptr, values_ptr, pages_ptr, kv_head, first, end, peak, mass, out, TABLE_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Attend to cached positions [first, end). With q_index None they are whole tiles that every query sees."""
    for start in range(first, end, BLOCK_N):
        index = start + tl.arange(0, BLOCK_N)
        real = index < end
        places = cache_places(pages_ptr, index, real, kv_head, TABLE_WIDTH, KV_HEADS, q.shape[1])
        k = tl.load(keys_ptr + places, mask=real[:, None], other=0.0)
        v = tl.load(values_ptr + places, mask=real[:, None], other=0.0)
        if q_index is None:
            peak, mass, out = attend_tile(q, k, v, None, peak, mass, out)
        else:
            peak, mass, out = attend_tile(q, k, v, sees(q_index, index, real, WINDOW), peak, mass, out)
    return peak, mass, out


@triton.jit
def sees(q_index, k_index, real, WINDOW: tl.constexpr):
    distance = q_index[:, None] - k_index[None, :]
    visible = real[None, :] & (distance >= 0)
    if WINDOW > 0:
        visible &= distance < WINDOW
    return visible


def flash_configs(gpu: DeviceInfo, queries: int, itemsize: int, *, libraries: bool) -> list[LaunchConfig]:
    """Candidates for `queries` rows in all, over every head."""
    if itemsize > 2:
        return [LaunchConfig(m=32, n=32, stages=2)]
    stages = 3 if gpu.shared_memory > 160_000 else 2
    small, large = LaunchConfig(m=64, n=64, stages=stages), LaunchConfig(m=128, n=64, warps=8, stages=stages)
    ours = [large, small] if queries >= 128 * gpu.multiprocessors else [small, large]
    ours.append(LaunchConfig(m=32, n=64, stages=2))
    if gpu.shared_memory > 200_000:
        ours += [LaunchConfig(m=128, n=128, warps=8, stages=3), LaunchConfig(m=128, n=64, warps=8, stages=5)]
    if not libraries:
        return ours
    installed = any(importlib.metadata.distributions(name="flash-attn-4"))
    return ours + [LaunchConfig(library=name) for name in (("torch", "flash") if installed else ("torch",))]


def dense(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, library: str = "torch") -> Tensor:
    """Attention over [batch, rows, heads, size]. Causal queries are the last rows of the keys."""
    if library == "flash":
        out = importlib.import_module("flash_attn.cute").flash_attn_func(q, k, v, causal=causal)
        return out[0] if isinstance(out, tuple) else out  # type: ignore[no-any-return]
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    rows, keys = q.shape[2], k.shape[2]
    if not causal or rows == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
    if q.is_cuda:
        # This mask reaches the fused kernels. It takes a second to import, which warming up absorbs.
        from torch.nn.attention.bias import causal_lower_right

        mask: Tensor = causal_lower_right(rows, keys)
    else:
        mask = q.new_ones((rows, keys), dtype=torch.bool).tril_(keys - rows)
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))  # not all take grouped heads
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
