"""Choosing each token's experts from its router logits, on the device.

Logits are [tokens, experts], with one more column where there is a shared expert. That expert is stored as `shared`
ordinary ones after the last, which every token takes with weight sigmoid(its column). Ties go to the lower expert.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware, prefetch
from runtime.kernels.hardware import await_inputs
from runtime.kernels.norm import Norm, normalize_row

ARRIVALS = tl.constexpr(128)


class Routing(NamedTuple):
    """How many routed experts there are, how many a token picks, and how many shared ones it also takes."""

    experts: int
    top_k: int
    shared: int
    normalize: bool  # the chosen weights sum to one
    counts: Tensor  # int32 [experts + shared]: scratch that is zero between calls, so that no launch need clear it

    @property
    def picks(self) -> int:
        return self.top_k + self.shared

    @property
    def constants(self) -> dict[str, int]:
        return {"EXPERTS": self.experts, "TOP_K": self.top_k, "SHARED": self.shared, "NORMALIZE": self.normalize}


class Picks(NamedTuple):
    """Each token's experts. A pair is token * picks + pick. The last three are made only for grouped tokens."""

    experts: Tensor  # int32 [tokens, picks]
    shares: Tensor  # float32 [tokens, picks]
    normed: Tensor | None  # [tokens, hidden size]
    pairs: Tensor | None  # int32 [experts + shared, tokens]; the first `counts` of a row are set, in any order
    arrivals: Tensor | None  # int32 [tokens, ARRIVALS]: zeros, for counting a token's finished pairs by column tile


def reference(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Experts and their weights, both [tokens, picks]."""
    routed = logits[:, : routing.experts]
    best, experts = (part[:, : routing.top_k] for part in routed.sort(dim=-1, descending=True, stable=True))
    weights = best.softmax(-1) if routing.normalize else routed.softmax(-1).gather(1, experts)
    if not routing.shared:
        return experts, weights
    shared = torch.arange(routing.experts, routing.experts + routing.shared, device=logits.device)
    gates = logits[:, routing.experts :].sigmoid().expand(-1, routing.shared)
    return torch.cat((experts, shared.expand_as(gates)), 1), torch.cat((weights, gates), 1)


@triton.jit
def _flip_negatives(bits):
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)


@triton.jit
def _pick_experts(row_ptr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORMALIZE: tl.constexpr):
    """One token's experts and weights, padded to a power of two. The experts are valid whatever the logits hold.

    In one warp, the maximum of integers is a single instruction, with no shared memory and no barrier.
    """
    TAKEN: tl.constexpr = -(2**31)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    pick = tl.arange(0, triton.next_power_of_2(TOP_K + SHARED))
    scores = tl.load(row_ptr + e, mask=e < EXPERTS, other=float("-inf"))
    clean = tl.where(scores > -1e30, tl.where(scores == 0, 0.0, scores), -1e30)  # no NaN, and one kind of zero
    keys = tl.where(e < EXPERTS, _flip_negatives(clean.to(tl.int32, bitcast=True)), TAKEN)
    experts, best = pick + (EXPERTS - TOP_K), tl.zeros_like(pick)
    for turn in tl.static_range(TOP_K):
        key = tl.max(keys)
        winner = tl.min(tl.where(keys == key, e, EXPERTS))
        keys = tl.where(e == winner, TAKEN, keys)
        experts, best = tl.where(pick == turn, winner, experts), tl.where(pick == turn, key, best)
        if turn == 0:
            top = _flip_negatives(key).to(tl.float32, bitcast=True)
    weights = tl.where(pick < TOP_K, tl.exp(_flip_negatives(best).to(tl.float32, bitcast=True) - top), 0.0)
    weights /= tl.sum(weights) if NORMALIZE else tl.sum(tl.exp(scores - top))
    if SHARED > 0:
        weights = tl.where(pick < TOP_K, weights, tl.sigmoid(tl.load(row_ptr + EXPERTS)))
    return experts, weights


@triton.jit(do_not_specialize=["tokens", *prefetch.UNSPECIALISED])
def route_kernel(
    logits_ptr, experts_ptr, shares_ptr, x_ptr, gain_ptr, eps, normed_ptr, counts_ptr, pairs_ptr, arrivals_ptr,
    ahead_ptr, ahead_bytes, ahead_share, tokens, HIDDEN_SIZE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SHARED: tl.constexpr, NORMALIZE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    prefetch.prefetch(ahead_ptr, ahead_bytes, ahead_share, token)
    await_inputs(CHAINED)
    if token >= tokens:  # it was there only to prefetch
        return
    if pairs_ptr is not None:
        i = tl.arange(0, triton.next_power_of_2(HIDDEN_SIZE))
        values = tl.load(x_ptr + token * HIDDEN_SIZE + i, mask=i < HIDDEN_SIZE, other=0.0)
    row_ptr = logits_ptr + token * (EXPERTS + 1 if SHARED > 0 else EXPERTS)
    experts, shares = _pick_experts(row_ptr, EXPERTS, TOP_K, SHARED, NORMALIZE)
    pick = tl.arange(0, experts.shape[0])
    real, pair = pick < TOP_K + SHARED, token * (TOP_K + SHARED) + pick
    tl.store(experts_ptr + pair, experts, mask=real)
    tl.store(shares_ptr + pair, shares, mask=real)
    if pairs_ptr is not None:
        # The order within an expert varies from run to run, and no row's result depends on it.
        place = tl.atomic_add(counts_ptr + experts, 1, mask=real, sem="relaxed")
        normed = normalize_row(values.to(tl.float32), gain_ptr, None, eps, HIDDEN_SIZE)
        tl.store(normed_ptr + token * HIDDEN_SIZE + i, normed, mask=i < HIDDEN_SIZE)
        tl.store(pairs_ptr + experts * tokens + place, pair, mask=real)
        tl.store(arrivals_ptr + token * ARRIVALS + tl.arange(0, ARRIVALS), 0)


def route(x: Tensor, norm: Norm, logits: Tensor, routing: Routing, *, grouped: bool, ahead: Tensor | None) -> Picks:
    """Grouping leaves each expert's tokens in `routing.counts`. Memory is idle meanwhile, so it can fetch `ahead`."""
    tokens, hidden_size = x.shape
    gpu = hardware.device_info(x.device)
    picks = Picks(
        experts=x.new_empty((tokens, routing.picks), dtype=torch.int32),
        shares=logits.new_empty((tokens, routing.picks)),
        normed=torch.empty_like(x) if grouped else None,
        pairs=x.new_empty((routing.experts + routing.shared, tokens), dtype=torch.int32) if grouped else None,
        arrivals=x.new_empty((tokens, ARRIVALS.value), dtype=torch.int32) if grouped else None,
    )
    programs = tokens if ahead is None else max(tokens, gpu.multiprocessors)
    route_kernel[programs,](
        logits_ptr=logits, experts_ptr=picks.experts, shares_ptr=picks.shares, x_ptr=x, gain_ptr=norm.gain,
        eps=norm.eps, normed_ptr=picks.normed, counts_ptr=routing.counts, pairs_ptr=picks.pairs,
        arrivals_ptr=picks.arrivals, **prefetch.arguments(gpu, ahead, programs), tokens=tokens,
        HIDDEN_SIZE=hidden_size, **routing.constants, num_warps=1, **hardware.chained(gpu),
    )  # fmt: skip
    return picks
