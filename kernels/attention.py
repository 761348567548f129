"""What the attention kernels share: the running softmax, the walk over pages, and tile sizes."""

from __future__ import annotations

import triton
import triton.language as tl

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
def load_tile(
    keys_ptr, values_ptr, pages_ptr, index, real, kv_head, TABLE_WIDTH: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """The keys and values at some positions. They pass the L1 cache, which may be stale before a kernel's wait."""
    places = cache_places(pages_ptr, index, real, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM)
    k = tl.load(keys_ptr + places, mask=real[:, None], other=0.0, cache_modifier=".cg")
    return k, tl.load(values_ptr + places, mask=real[:, None], other=0.0, cache_modifier=".cg")


@triton.jit
def accumulate(scores, v, peak, mass, out):
    weights, decay, peak, mass = softmax_step(scores, peak, mass, v.shape[1])
    return peak, mass, tl.dot(weights.to(v.dtype), v, out * decay, input_precision="ieee")


@triton.jit
def sees(q_index, k_index, real, WINDOW: tl.constexpr):
    distance = q_index[:, None] - k_index[None, :]
    visible = real[None, :] & (distance >= 0)
    if WINDOW > 0:
        visible &= distance < WINDOW
    return visible


def flash_configs(gpu: DeviceInfo, itemsize: int, *, crowded: bool, paged: bool) -> list[LaunchConfig]:
    """The default is first. `crowded` says that tall tiles would fill the GPU."""
    if itemsize > 2:
        return [LaunchConfig(m=32, n=32, stages=2)]
    # Looking up a page takes stages of its own, so it takes five to keep a tile in flight beside the one in use.
    stages = 5 if paged else 3
    roomy = gpu.capability >= 90 and gpu.shared_memory > 160_000  # on sm_80 the longer tile spills
    n = 64 if roomy or not paged else 32
    small, large = LaunchConfig(m=64, n=n, stages=stages), LaunchConfig(m=128, n=n, warps=8, stages=stages)
    # A tall tile reads each page for more rows. Without pages the small one is better: several share a multiprocessor.
    ours = [large, small] if crowded and paged else [small, large]
    return [*ours, LaunchConfig(m=128, n=128, warps=8, stages=stages)] if gpu.shared_memory > 200_000 else ours
