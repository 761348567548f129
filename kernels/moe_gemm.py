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
from runtime.kernels.matmul import gated_rows, matrix_tiles, project, swiglu, tuned_as, vector_tiles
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
    x, gain, eps, logits, gate_up, scales, KIND: tl.constexpr, GROUP: tl.constexpr, hidden, chosen, weights,
    WIDTH: tl.constexpr, INNER: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORMALIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, pair = tl.program_id(0), tl.program_id(1)
    token = pair // (TOP_K + SHARED)
    await_inputs(CHAINED)
    experts, shares = pick_experts(logits, token, EXPERTS, TOP_K, SHARED, NORMALIZE)
    mine = tl.arange(0, experts.shape[0]) == pair % (TOP_K + SHARED)
    expert = tl.sum(tl.where(mine, experts, 0))
    w_rows, w_mask = gated_rows(tile, INNER, BLOCK_N)
    x_row = x + token * WIDTH + tl.zeros((1,), tl.int32)
    w_rows = expert * 2 * INNER + w_rows
    y = project(x_row, None, gate_up, scales, KIND, GROUP, w_rows, w_mask, gain, eps, WIDTH, BLOCK_K, False)
    n = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
    tl.store(hidden + pair * INNER + n, swiglu(y), n < INNER)
    if tile == 0:
        tl.store(chosen + pair, expert)
        tl.store(weights + pair, tl.sum(tl.where(mine, shares, 0.0)))


@triton.jit
def _end_to_end(
    stack, chosen, first, n, ROWS: tl.constexpr, LENGTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr, repeats
):
    """Rows `n` of the picked experts in a stack [experts, ROWS, LENGTH], joined, with each element repeated."""
    k = tl.arange(0, BLOCK) // repeats
    inside = k < PICKS * LENGTH
    experts = tl.load(chosen + (first + k // LENGTH), inside, 0)
    places = (experts * (ROWS * LENGTH) + k % LENGTH)[None, :] + n[:, None] * LENGTH
    return tl.load(stack + places, (n < ROWS)[:, None] & inside[None, :], 0, eviction_policy="evict_first")


@triton.jit
def expert_down_kernel(
    hidden, chosen, weights, down, scales, KIND: tl.constexpr, GROUP: tl.constexpr, x, out,
    WIDTH: tl.constexpr, INNER: tl.constexpr, PICKS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # A token's picks laid end to end are one long row, against the same rows of their experts.
    k = tl.arange(0, BLOCK_K)
    first = token * PICKS
    pair, inside = first + k // INNER, k < PICKS * INNER
    await_inputs(CHAINED)
    if scales is not None:
        PER_WORD: tl.constexpr = 8 if KIND == "int4" else 4
        words = _end_to_end(down, chosen, first, n, WIDTH, INNER // PER_WORD, PICKS, BLOCK_K // PER_WORD, 1)
        units: tl.constexpr = GROUP // (4 * PER_WORD)
        w = unpack(
            words, _end_to_end(scales, chosen, first, n, WIDTH, INNER // GROUP, PICKS, words.shape[1] // 4, units), KIND
        )
    else:
        w = _end_to_end(down, chosen, first, n, WIDTH, INNER, PICKS, BLOCK_K, 1)
    h = tl.load(hidden + token * (PICKS * INNER) + k, inside, 0.0).to(tl.float32) * tl.load(weights + pair, inside, 0.0)
    y = tl.sum(w.to(tl.float32) * h[None, :], 1)
    if scales is not None:
        y *= SHRINK
    tl.store(out + token * WIDTH + n, y + tl.load(x + token * WIDTH + n, n < WIDTH, 0.0).to(tl.float32), n < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    x, weight, scales, KIND: tl.constexpr, GROUP: tl.constexpr, counts, pairs, out, tokens,
    N: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr, PICKS: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """out[pair] = x[pair] @ weight[its expert].T; GATED reads x[the pair's token] and applies SwiGLU."""
    column_tile, row_tile = tl.program_id(0), tl.program_id(1)
    e = tl.arange(0, triton.next_power_of_2(GROUPS))
    await_inputs(CHAINED)
    sizes = tl.load(counts + e, e < GROUPS, 0)
    tiles = tl.cdiv(sizes, BLOCK_M)
    before = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= GROUPS:  # the grid allows for the worst routing
        return
    m = (row_tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = m < tl.load(counts + expert)
    pair = tl.load(pairs + expert * tokens + m, real, 0)
    if GATED:
        n = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        w_rows, w_mask = gated_rows(column_tile, N, BLOCK_N)
        w_rows, x_rows = expert * 2 * N + w_rows, x + pair // PICKS * K
    else:
        n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        x_rows, w_rows, w_mask = x + pair * K, expert * N + n, n < N
    y = project(x_rows, real, weight, scales, KIND, GROUP, w_rows, w_mask, None, 0.0, K, BLOCK_K, False)
    if GATED:
        y = swiglu(y)
    tl.store(out + pair[:, None] * N + n[None, :], y, real[:, None] & (n < N)[None, :])


@triton.jit
def combine_kernel(
    by_pair, weights, x, out, WIDTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    token, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.load(x + token * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        total += tl.load(weights + pair) * tl.load(by_pair + pair * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + n, total, n < WIDTH)


def launch(x: Tensor, norm: Norm, logits: Tensor, gate_up: Matrix, down: Matrix, routing: Routing) -> Tensor:
    (tokens, width), inner, picks = x.shape, down.shape[2], routing.picks
    card = hardware.device_info(x.device)
    chained, out = hardware.chained(card), torch.empty_like(x)
    if tokens > UNGROUPED_TOKENS:
        groups = router.group(x, norm, logits, routing)
        hidden = _grouped_gemm(groups.normed, gate_up, groups, routing, gated=True)
        by_pair = _grouped_gemm(hidden, down, groups, routing, gated=False)
        block = min(1024, next_power_of_2(width))
        combine_kernel[tokens, cdiv(width, block)](by_pair, groups.weights, x, out, width, picks, block, **chained)
        return out
    hidden = x.new_empty((tokens * picks, inner))
    chosen, weights = x.new_empty(tokens * picks, dtype=torch.int32), logits.new_empty(tokens * picks)
    tiles = vector_tiles(card, "expert_up", gate_up, 2 * inner, width, picks)
    expert_up_kernel[cdiv(2 * inner, tiles.n), tokens * picks](
        x, norm.gain, norm.eps, logits, *packed.arguments(gate_up), hidden, chosen, weights, width, inner, *routing,
        tiles.n, tiles.k, **tiles.options, **chained,
    )  # fmt: skip
    tiles = vector_tiles(card, "expert_down", down, width, picks * inner)
    expert_down_kernel[cdiv(width, tiles.n), tokens](
        hidden, chosen, weights, *packed.arguments(down), x, out, width, inner, picks,
        tiles.n, tiles.k, **tiles.options, **chained,
    )  # fmt: skip
    return out


def _grouped_gemm(x: Tensor, weight: Matrix, groups: Groups, routing: Routing, *, gated: bool) -> Tensor:
    (experts, columns, depth), tokens = weight.shape, groups.pairs.shape[1]
    card, pairs = hardware.device_info(x.device), tokens * routing.picks
    # A quarter over the mean, so that most experts fit one tile and their weights are read once.
    usual_rows = cdiv(5 * tokens * routing.top_k, 4 * routing.experts)
    tiles = matrix_tiles(
        card, tuned_as("grouped_gemm", weight), (usual_rows, columns, depth), x.element_size(), experts
    )
    out = x.new_empty((pairs, columns // 2 if gated else columns))
    grouped_gemm_kernel[cdiv(columns, tiles.n), min(pairs, pairs // tiles.m + experts)](
        x, *packed.arguments(weight), groups.counts, groups.pairs, out, tokens, out.shape[1], depth, experts,
        routing.picks, gated, tiles.m, tiles.n, tiles.k, **tiles.options, **hardware.chained(card),
    )  # fmt: skip
    return out
