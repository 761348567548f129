"""The mixture of experts.

    h   = rms_norm(x)
    out = x + sum over the token's picks e of weight_e * (silu(h @ gate_e.T) * (h @ up_e.T)) @ down_e.T

x is [tokens, width], gate_up [experts, 2 * inner, width] and down [experts, width, inner], each plain or packed.

A few tokens share no experts, so each (token, pick) streams its own weights. More tokens are grouped by expert first,
for `grouped_gemm.py`. Either way a token's picks are summed in a fixed order. `upcoming` is the
weight that will be read next, which may be prefetched.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from runtime.kernels import grouped_gemm, hardware, packed, router, tuning, unpack
from runtime.kernels import norm as norms
from runtime.kernels.hardware import DeviceInfo, await_inputs
from runtime.kernels.matmul import after_wait, gated_rows, project_row, swiglu
from runtime.kernels.norm import Norm
from runtime.kernels.packed import Matrix, Packed
from runtime.kernels.router import Routing
from runtime.kernels.tiling import vector_config
from runtime.kernels.tuning import LaunchConfig
from runtime.kernels.unpack import per_word, times_vector

UNGROUPED_TOKENS = 4


def reference(
    x: Tensor, norm: Norm, logits: Tensor, gate_up: Matrix, down: Matrix, routing: Routing,
    upcoming: Matrix | None = None,
) -> Tensor:  # fmt: skip
    experts, weights = router.reference(logits, routing)
    by_expert, order = experts.flatten().sort(stable=True)
    used, counts = (part.tolist() for part in by_expert.unique_consecutive(return_counts=True))
    tokens = order.div(routing.picks, rounding_mode="floor")

    def grouped(rows: Tensor, stack: Matrix) -> Tensor:
        groups = zip(used, rows.split_with_sizes(counts), strict=True)
        return torch.cat([F.linear(some, packed.reference(stack[expert], x.dtype)) for expert, some in groups])

    gate, up = grouped(norms.reference(x, norm).index_select(0, tokens), gate_up).chunk(2, 1)
    by_pair = grouped(F.silu(gate).mul_(up), down).index_select(0, order.argsort())
    return torch.baddbmm(x.unsqueeze(1), weights.to(x.dtype).unsqueeze(1), by_pair.view(*experts.shape, -1)).squeeze(1)


@triton.jit
def expert_up_kernel(
    x_ptr, gain_ptr, eps, experts_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, hidden_ptr,
    HIDDEN_SIZE: tl.constexpr, INNER: tl.constexpr, PICKS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    tile, pair = tl.program_id(0), tl.program_id(1)
    w_rows, w_mask = gated_rows(tile, INNER, BLOCK_N)
    x_ptr += pair // PICKS * HIDDEN_SIZE
    await_inputs(CHAINED)
    w_rows += tl.load(experts_ptr + pair) * (2 * INNER)
    y = project_row(
        x_ptr, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, gain_ptr, eps, HIDDEN_SIZE, BLOCK_K, False
    )
    n = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
    tl.store(hidden_ptr + pair * INNER + n, swiglu(y), mask=n < INNER)


@triton.jit
def _end_to_end(
    stack_ptr, experts_ptr, n, ROWS: tl.constexpr, LENGTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    REPEATS: tl.constexpr,
):  # fmt: skip
    """Rows `n` of the picked experts in a stack [experts, ROWS, LENGTH], joined, with each element repeated."""
    k = tl.arange(0, BLOCK) // REPEATS
    inside = k < PICKS * LENGTH
    # This runs before the wait, when the L1 cache may still hold the last layer's picks.
    experts = tl.load(experts_ptr + k // LENGTH, mask=inside, other=0, cache_modifier=".cg")
    ptrs = stack_ptr + ((experts * (ROWS * LENGTH) + k % LENGTH)[None, :] + n[:, None] * LENGTH)
    return tl.load(ptrs, mask=(n < ROWS)[:, None] & inside[None, :], other=0, eviction_policy="evict_first")


@triton.jit
def expert_down_kernel(
    hidden_ptr, experts_ptr, shares_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, x_ptr,
    out_ptr, HIDDEN_SIZE: tl.constexpr, INNER: tl.constexpr, PICKS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A token's picks laid end to end are one long row, against the same rows of their experts."""
    token, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    experts_ptr += token * PICKS
    # The picks were made two launches ago, so the weights can be on their way while the launch before this one runs.
    if scales_ptr is not None:
        PER_WORD: tl.constexpr = per_word(KIND)
        w = _end_to_end(weight_ptr, experts_ptr, n, HIDDEN_SIZE, INNER // PER_WORD, PICKS, BLOCK_K // PER_WORD, 1)
        UNITS: tl.constexpr = GROUP // (4 * PER_WORD)
        scales = _end_to_end(scales_ptr, experts_ptr, n, HIDDEN_SIZE, INNER // GROUP, PICKS, w.shape[1] // 4, UNITS)
    else:
        w = _end_to_end(weight_ptr, experts_ptr, n, HIDDEN_SIZE, INNER, PICKS, BLOCK_K, 1)
    await_inputs(CHAINED)
    k = tl.arange(0, BLOCK_K)[None, :]
    hidden_ptr += token * (PICKS * INNER)
    h = tl.load(hidden_ptr + k, mask=k < PICKS * INNER, other=0.0).to(tl.float32)
    h *= tl.load(shares_ptr + token * PICKS + k // INNER, mask=k < PICKS * INNER, other=0.0)
    residual = tl.load(x_ptr + token * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE, other=0.0)
    if scales_ptr is not None:
        y = times_vector(after_wait(w, hidden_ptr, CHAINED), scales, KIND, h)
    else:
        y = tl.sum(w.to(tl.float32) * h, 1)
    tl.store(out_ptr + token * HIDDEN_SIZE + n, y + residual.to(tl.float32), mask=n < HIDDEN_SIZE)


def launch(
    x: Tensor, norm: Norm, logits: Tensor, gate_up: Matrix, down: Matrix, routing: Routing,
    upcoming: Matrix | None = None,
) -> Tensor:  # fmt: skip
    (tokens, width), inner, picks = x.shape, down.shape[2], routing.picks
    gpu = hardware.device_info(x.device)
    chained = hardware.chained(gpu)
    grouped = tokens > UNGROUPED_TOKENS
    ahead = None if grouped else _worth_prefetching(gpu, upcoming)
    picked = router.route(x, norm, logits, routing, grouped=grouped, ahead=ahead)
    if grouped:
        return grouped_gemm.launch(x, picked, gate_up, down, routing)
    out = torch.empty_like(x)
    hidden = x.new_empty((tokens * picks, inner))
    config = vector_config(gpu, "expert_up", gate_up, 2 * inner, width, picks)
    expert_up_kernel[cdiv(2 * inner, config.n), tokens * picks](
        x_ptr=x, gain_ptr=norm.gain, eps=norm.eps, experts_ptr=picked.experts, **unpack.arguments(gate_up),
        hidden_ptr=hidden, HIDDEN_SIZE=width, INNER=inner, PICKS=picks, BLOCK_N=config.n, BLOCK_K=config.k,
        **config.options, **chained,
    )  # fmt: skip
    config = vector_config(gpu, "expert_down", down, width, picks * inner)
    expert_down_kernel[cdiv(width, config.n), tokens](
        hidden_ptr=hidden, experts_ptr=picked.experts, shares_ptr=picked.shares, **unpack.arguments(down), x_ptr=x,
        out_ptr=out, HIDDEN_SIZE=width, INNER=inner, PICKS=picks, BLOCK_N=config.n, BLOCK_K=config.k, **config.options,
        **chained,
    )  # fmt: skip
    return out


def _worth_prefetching(gpu: DeviceInfo, upcoming: Matrix | None) -> Tensor | None:
    """The experts stream past the prefetched weights, and only a GPU can say how much of them the L2 cache keeps."""
    if upcoming is None or gpu.capability < 90:
        return None
    stored = upcoming.words if isinstance(upcoming, Packed) else upcoming
    shares = [LaunchConfig(n=rows) for rows in (0, len(stored) // 2, len(stored))]
    rows = tuning.choose(gpu, f"route prefetch {stored.nbytes}", lambda: shares).n
    return stored[:rows] if rows else None
