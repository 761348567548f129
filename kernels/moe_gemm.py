"""The mixture of experts as a grouped GEMM.

    h   = rms_norm(x)
    out = x + sum over the token's picks e of weight_e * (silu(h @ gate_e.T) * (h @ up_e.T)) @ down_e.T

x is [tokens, width], gate_up [experts, 2 * inner, width] and down [experts, width, inner], each plain or packed.

A few tokens share no experts, so each (token, pick) streams its own weights: two launches, with the top-k repeated in
every program. More tokens are grouped by expert first, in tiles as tall as an expert's usual share. Either way a
token's picks are summed in a fixed order.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels import hardware, packed, router
from runtime.kernels import norm as norms
from runtime.kernels.hardware import await_inputs
from runtime.kernels.matmul import gated_rows, matrix_config, project, swiglu, tuned_as, vector_config
from runtime.kernels.norm import Norm
from runtime.kernels.packed import SHRINK, Matrix, unpack
from runtime.kernels.router import Groups, Routing, pick_experts

UNGROUPED_TOKENS = 4


def reference(x: Tensor, norm: Norm, logits: Tensor, gate_up: Matrix, down: Matrix, routing: Routing) -> Tensor:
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
    x_ptr, gain_ptr, eps, logits_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, hidden_ptr,
    chosen_ptr, shares_ptr, HIDDEN_SIZE: tl.constexpr, INNER: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SHARED: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, pair = tl.program_id(0), tl.program_id(1)
    token = pair // (TOP_K + SHARED)
    await_inputs(CHAINED)
    experts, shares = pick_experts(logits_ptr, token, EXPERTS, TOP_K, SHARED, NORMALIZE)
    mine = tl.arange(0, experts.shape[0]) == pair % (TOP_K + SHARED)
    expert = tl.sum(tl.where(mine, experts, 0))
    w_rows, w_mask = gated_rows(tile, INNER, BLOCK_N)
    x_ptrs = x_ptr + token * HIDDEN_SIZE + tl.zeros((1,), tl.int32)
    w_rows = expert * 2 * INNER + w_rows
    y = project(
        x_ptrs, None, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, gain_ptr, eps, HIDDEN_SIZE, BLOCK_K, False
    )
    n = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
    tl.store(hidden_ptr + pair * INNER + n, swiglu(y), mask=n < INNER)
    if tile == 0:
        tl.store(chosen_ptr + pair, expert)
        tl.store(shares_ptr + pair, tl.sum(tl.where(mine, shares, 0.0)))


@triton.jit
def _end_to_end(
    stack_ptr, chosen_ptr, first, n, ROWS: tl.constexpr, LENGTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    repeats,
):  # fmt: skip
    """Rows `n` of the picked experts in a stack [experts, ROWS, LENGTH], joined, with each element repeated."""
    k = tl.arange(0, BLOCK) // repeats
    inside = k < PICKS * LENGTH
    experts = tl.load(chosen_ptr + (first + k // LENGTH), mask=inside, other=0)
    places = (experts * (ROWS * LENGTH) + k % LENGTH)[None, :] + n[:, None] * LENGTH
    return tl.load(
        stack_ptr + places, mask=(n < ROWS)[:, None] & inside[None, :], other=0, eviction_policy="evict_first"
    )


@triton.jit
def expert_down_kernel(
    hidden_ptr, chosen_ptr, shares_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, x_ptr, out_ptr,
    HIDDEN_SIZE: tl.constexpr, INNER: tl.constexpr, PICKS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # A token's picks laid end to end are one long row, against the same rows of their experts.
    k = tl.arange(0, BLOCK_K)
    first = token * PICKS
    pair, inside = first + k // INNER, k < PICKS * INNER
    await_inputs(CHAINED)
    if scales_ptr is not None:
        PER_WORD: tl.constexpr = 8 if KIND == "int4" else 4
        words = _end_to_end(
            weight_ptr, chosen_ptr, first, n, HIDDEN_SIZE, INNER // PER_WORD, PICKS, BLOCK_K // PER_WORD, 1
        )
        units: tl.constexpr = GROUP // (4 * PER_WORD)
        steps = _end_to_end(
            scales_ptr, chosen_ptr, first, n, HIDDEN_SIZE, INNER // GROUP, PICKS, words.shape[1] // 4, units
        )
        w = unpack(words, steps, KIND)
    else:
        w = _end_to_end(weight_ptr, chosen_ptr, first, n, HIDDEN_SIZE, INNER, PICKS, BLOCK_K, 1)
    h = tl.load(hidden_ptr + token * (PICKS * INNER) + k, mask=inside, other=0.0).to(tl.float32)
    h *= tl.load(shares_ptr + pair, mask=inside, other=0.0)
    y = tl.sum(w.to(tl.float32) * h[None, :], 1)
    if scales_ptr is not None:
        y *= SHRINK
    out_ptrs = out_ptr + token * HIDDEN_SIZE + n
    y += tl.load(x_ptr + token * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE, other=0.0).to(tl.float32)
    tl.store(out_ptrs, y, mask=n < HIDDEN_SIZE)


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    x_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, counts_ptr, pairs_ptr, out_ptr, tokens,
    N: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr, PICKS: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """out[pair] = x[pair] @ weight[its expert].T; GATED reads x[the pair's token] and applies SwiGLU."""
    column_tile, row_tile = tl.program_id(0), tl.program_id(1)
    e = tl.arange(0, triton.next_power_of_2(GROUPS))
    await_inputs(CHAINED)
    row_tiles = tl.cdiv(tl.load(counts_ptr + e, mask=e < GROUPS, other=0), BLOCK_M)
    before = tl.cumsum(row_tiles, 0) <= row_tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= GROUPS:  # the grid allows for the worst routing
        return
    m = (row_tile - tl.sum(tl.where(before, row_tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = m < tl.load(counts_ptr + expert)
    pair = tl.load(pairs_ptr + expert * tokens + m, mask=real, other=0)
    if GATED:
        n = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        w_rows, w_mask = gated_rows(column_tile, N, BLOCK_N)
        w_rows, x_ptrs = expert * 2 * N + w_rows, x_ptr + pair // PICKS * K
    else:
        n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        x_ptrs, w_rows, w_mask = x_ptr + pair * K, expert * N + n, n < N
    y = project(x_ptrs, real, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, None, 0.0, K, BLOCK_K, False)
    if GATED:
        y = swiglu(y)
    tl.store(out_ptr + pair[:, None] * N + n[None, :], y, mask=real[:, None] & (n < N)[None, :])


@triton.jit
def combine_kernel(
    by_pair_ptr, shares_ptr, x_ptr, out_ptr, HIDDEN_SIZE: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.load(x_ptr + token * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE, other=0.0).to(tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        share = tl.load(shares_ptr + pair)
        total += share * tl.load(by_pair_ptr + pair * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN_SIZE + n, total, mask=n < HIDDEN_SIZE)


def launch(x: Tensor, norm: Norm, logits: Tensor, gate_up: Matrix, down: Matrix, routing: Routing) -> Tensor:
    (tokens, width), inner, picks = x.shape, down.shape[2], routing.picks
    gpu = hardware.device_info(x.device)
    chained = hardware.chained(gpu)
    out = torch.empty_like(x)
    if tokens > UNGROUPED_TOKENS:
        groups = router.group(x, norm, logits, routing)
        hidden = _grouped_gemm(groups.normed, gate_up, groups, routing, gated=True)
        by_pair = _grouped_gemm(hidden, down, groups, routing, gated=False)
        block = min(1024, next_power_of_2(width))
        combine_kernel[tokens, cdiv(width, block)](
            by_pair_ptr=by_pair, shares_ptr=groups.weights, x_ptr=x, out_ptr=out, HIDDEN_SIZE=width, PICKS=picks,
            BLOCK=block, **chained,
        )  # fmt: skip
        return out
    hidden = x.new_empty((tokens * picks, inner))
    chosen, weights = x.new_empty(tokens * picks, dtype=torch.int32), logits.new_empty(tokens * picks)
    config = vector_config(gpu, "expert_up", gate_up, 2 * inner, width, picks)
    expert_up_kernel[cdiv(2 * inner, config.n), tokens * picks](
        x_ptr=x, gain_ptr=norm.gain, eps=norm.eps, logits_ptr=logits, **packed.arguments(gate_up), hidden_ptr=hidden,
        chosen_ptr=chosen, shares_ptr=weights, HIDDEN_SIZE=width, INNER=inner, **routing.constants, BLOCK_N=config.n,
        BLOCK_K=config.k, **config.options, **chained,
    )  # fmt: skip
    config = vector_config(gpu, "expert_down", down, width, picks * inner)
    expert_down_kernel[cdiv(width, config.n), tokens](
        hidden_ptr=hidden, chosen_ptr=chosen, shares_ptr=weights, **packed.arguments(down), x_ptr=x, out_ptr=out,
        HIDDEN_SIZE=width, INNER=inner, PICKS=picks, BLOCK_N=config.n, BLOCK_K=config.k, **config.options, **chained,
    )  # fmt: skip
    return out


def _grouped_gemm(x: Tensor, weight: Matrix, groups: Groups, routing: Routing, *, gated: bool) -> Tensor:
    (experts, columns, depth), tokens = weight.shape, groups.pairs.shape[1]
    gpu = hardware.device_info(x.device)
    pairs = tokens * routing.picks
    # A quarter over the mean, so that most experts fit one tile and their weights are read once.
    usual_rows = cdiv(5 * tokens * routing.top_k, 4 * routing.experts)
    config = matrix_config(
        gpu, tuned_as("grouped_gemm", weight), (usual_rows, columns, depth), x.element_size(), experts
    )
    out = x.new_empty((pairs, columns // 2 if gated else columns))
    grouped_gemm_kernel[cdiv(columns, config.n), min(pairs, pairs // config.m + experts)](
        x_ptr=x, **packed.arguments(weight), counts_ptr=groups.counts, pairs_ptr=groups.pairs, out_ptr=out,
        tokens=tokens, N=out.shape[1], K=depth, GROUPS=experts, PICKS=routing.picks, GATED=gated, BLOCK_M=config.m,
        BLOCK_N=config.n, BLOCK_K=config.k, **config.options, **hardware.chained(gpu),
    )  # fmt: skip
    return out
