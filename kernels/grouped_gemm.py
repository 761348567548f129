"""The experts' two products for tokens that are grouped by expert, in tiles as tall as an expert's usual share."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels import hardware, unpack
from runtime.kernels.hardware import await_inputs
from runtime.kernels.matmul import gated_rows, project, swiglu
from runtime.kernels.packed import Matrix
from runtime.kernels.router import ARRIVALS, Picks, Routing
from runtime.kernels.tiling import Product, matrix_config, packed_bits, tuned_as

# Up to tiles this tall, the second product also sums each token's pairs. Taller ones have no registers to spare.
_SUMMING_ROWS = 16


@triton.jit
def _sum_pairs(by_pair_ptr, shares_ptr, residual_ptr, sum_ptr, token, n, mask, N: tl.constexpr, PICKS: tl.constexpr):
    """Columns `n` of some tokens' results, with their pairs added in a fixed order."""
    total = tl.load(residual_ptr + token * N + n, mask=mask & (n < N), other=0.0).to(tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        values = tl.load(by_pair_ptr + pair * N + n, mask=mask & (n < N), other=0.0, cache_modifier=".cg")
        total += tl.load(shares_ptr + pair, mask=mask, other=0.0) * values.to(tl.float32)
    tl.store(sum_ptr + token * N + n, total, mask=mask & (n < N))


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    x_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, counts_ptr, other_counts_ptr, pairs_ptr,
    out_ptr, arrivals_ptr, shares_ptr, residual_ptr, sum_ptr, tokens, N: tl.constexpr, K: tl.constexpr,
    GROUPS: tl.constexpr, PICKS: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """out[pair] = x[pair] @ weight[its expert].T; GATED reads x[the pair's token] and applies SwiGLU.

    The first product copies the router's counts for the second, which can then clear them for the next call.
    """
    column_tile, row_tile = tl.program_id(0), tl.program_id(1)
    e = tl.arange(0, triton.next_power_of_2(GROUPS))
    await_inputs(CHAINED)
    counts = tl.load(counts_ptr + e, mask=e < GROUPS, other=0)
    if column_tile + row_tile == 0:
        tl.store(other_counts_ptr + e, counts if GATED else 0, mask=e < GROUPS)
    row_tiles = tl.cdiv(counts, BLOCK_M)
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
    if (2 * N if GATED else N) % BLOCK_N == 0:  # a mask that is known to be full costs the loop nothing
        w_mask = tl.full((BLOCK_N,), True, tl.int1)
    y = project(
        x_ptrs, real, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, None, 0.0, K, BLOCK_K, K % BLOCK_K != 0
    )
    if GATED:
        y = swiglu(y)
    tl.store(out_ptr + pair[:, None] * N + n[None, :], y, mask=real[:, None] & (n < N)[None, :])
    if arrivals_ptr is not None:  # whichever program finishes a token's last pair sums them all
        token = pair // PICKS
        tl.debug_barrier()  # every thread has written before one of them says so
        arrived = tl.atomic_add(arrivals_ptr + token * ARRIVALS + column_tile, 1, mask=real, sem="acq_rel")
        tl.debug_barrier()
        last = real & (arrived == PICKS - 1)
        _sum_pairs(out_ptr, shares_ptr, residual_ptr, sum_ptr, token[:, None], n[None, :], last[:, None], N, PICKS)


@triton.jit
def combine_kernel(
    by_pair_ptr, shares_ptr, residual_ptr, sum_ptr, N: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    _sum_pairs(by_pair_ptr, shares_ptr, residual_ptr, sum_ptr, token, n, token >= 0, N, PICKS)


def launch(x: Tensor, picks: Picks, gate_up: Matrix, down: Matrix, routing: Routing) -> Tensor:
    assert picks.normed is not None
    gpu = hardware.device_info(x.device)
    (tokens, hidden_size), (experts, _, inner) = x.shape, down.shape
    pairs = tokens * routing.picks
    # A quarter over the mean, so that most experts fit one tile and their weights are read once.
    usual_rows = cdiv(5 * tokens * routing.top_k, 4 * routing.experts)
    hidden, by_pair, out = x.new_empty((pairs, inner)), x.new_empty((pairs, hidden_size)), torch.empty_like(x)
    counts = torch.empty_like(routing.counts)
    summing = {"shares_ptr": picks.shares, "residual_ptr": x, "sum_ptr": out}

    def multiply(rows: Tensor, weight: Matrix, result: Tensor, *, gated: bool) -> bool:
        """Returns whether it also summed the pairs."""
        _, columns, depth = weight.shape
        work = Product(usual_rows, columns, depth, x.element_size(), experts, packed_bits(weight))
        config = matrix_config(gpu, tuned_as("grouped_gemm", weight), work)
        column_tiles = cdiv(columns, config.n)
        sums = not gated and config.m <= _SUMMING_ROWS and column_tiles <= ARRIVALS.value
        grouped_gemm_kernel[column_tiles, min(pairs, pairs // config.m + experts)](
            x_ptr=rows, **unpack.arguments(weight), counts_ptr=routing.counts if gated else counts,
            other_counts_ptr=counts if gated else routing.counts, pairs_ptr=picks.pairs, out_ptr=result,
            arrivals_ptr=picks.arrivals if sums else None, **summing if sums else dict.fromkeys(summing),
            tokens=tokens, N=result.shape[1], K=depth, GROUPS=experts, PICKS=routing.picks, GATED=gated,
            BLOCK_M=config.m, BLOCK_N=config.n, BLOCK_K=config.k, **config.options, **hardware.chained(gpu),
        )  # fmt: skip
        return sums

    multiply(picks.normed, gate_up, hidden, gated=True)
    if not multiply(hidden, down, by_pair, gated=False):
        block = min(1024, next_power_of_2(hidden_size))
        combine_kernel[tokens, cdiv(hidden_size, block)](
            by_pair_ptr=by_pair, **summing, N=hidden_size, PICKS=routing.picks, BLOCK=block, **hardware.chained(gpu)
        )
    return out
