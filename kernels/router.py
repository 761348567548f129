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

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs
from runtime.kernels.norm import Norm, normalize_row


class Routing(NamedTuple):
    """How many routed experts there are, how many a token picks, and how many shared ones it also takes."""

    experts: int
    top_k: int
    shared: int
    normalize: bool  # the chosen weights sum to one

    @property
    def picks(self) -> int:
        return self.top_k + self.shared

    @property
    def constants(self) -> dict[str, int]:
        return {"EXPERTS": self.experts, "TOP_K": self.top_k, "SHARED": self.shared, "NORMALIZE": self.normalize}


class Groups(NamedTuple):
    """Tokens by expert. A pair is token * picks + pick."""

    normed: Tensor  # [tokens, width]
    weights: Tensor  # [tokens, picks]
    counts: Tensor  # [experts + shared]
    pairs: Tensor  # [experts + shared, tokens]; the first `counts` of a row are set, in any order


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
def pick_experts(
    logits_ptr, token, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORMALIZE: tl.constexpr
):
    """One token's experts and weights, padded to a power of two. The experts are valid whatever the logits hold."""
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    pick = tl.arange(0, triton.next_power_of_2(TOP_K + SHARED))
    row_ptr = logits_ptr + token * (EXPERTS + 1 if SHARED > 0 else EXPERTS)
    scores = tl.load(row_ptr + e, mask=e < EXPERTS, other=float("-inf"))
    clean = tl.where(e < EXPERTS, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    # Comparing all pairs at once is quicker than TOP_K reductions, each of which waits for the last.
    beats = (clean[:, None] > clean[None, :]) | ((clean[:, None] == clean[None, :]) & (e[:, None] < e[None, :]))
    taken = (tl.sum(beats.to(tl.int32), 0)[None, :] == pick[:, None]) & (pick < TOP_K)[:, None]
    experts = tl.where(pick < TOP_K, tl.sum(tl.where(taken, e[None, :], 0), 1), pick + (EXPERTS - TOP_K))
    best = tl.max(tl.where(taken, clean[None, :], float("-inf")), 1)
    top = tl.max(best)
    weights = tl.exp(best - top)
    weights /= tl.sum(weights) if NORMALIZE else tl.sum(tl.exp(scores - top))
    if SHARED > 0:
        weights = tl.where(pick < TOP_K, weights, tl.sigmoid(tl.load(row_ptr + EXPERTS)))
    return experts, weights


@triton.jit(do_not_specialize=["tokens"])
def group_kernel(
    x_ptr, gain_ptr, eps, logits_ptr, normed_ptr, shares_ptr, counts_ptr, pairs_ptr, tokens, HIDDEN_SIZE: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORMALIZE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, i = tl.program_id(0), tl.arange(0, triton.next_power_of_2(HIDDEN_SIZE))
    await_inputs(CHAINED)
    values = tl.load(x_ptr + token * HIDDEN_SIZE + i, mask=i < HIDDEN_SIZE, other=0.0).to(tl.float32)
    row_ptrs = normed_ptr + token * HIDDEN_SIZE + i
    tl.store(row_ptrs, normalize_row(values, gain_ptr, None, eps, HIDDEN_SIZE), mask=i < HIDDEN_SIZE)
    experts, shares = pick_experts(logits_ptr, token, EXPERTS, TOP_K, SHARED, NORMALIZE)
    pick = tl.arange(0, experts.shape[0])
    real, pair = pick < TOP_K + SHARED, token * (TOP_K + SHARED) + pick
    # The order within an expert varies from run to run, and no row's result depends on it.
    place = tl.atomic_add(counts_ptr + experts, 1, mask=real, sem="relaxed")
    tl.store(pairs_ptr + experts * tokens + place, pair, mask=real)
    tl.store(shares_ptr + pair, shares, mask=real)


def group(x: Tensor, norm: Norm, logits: Tensor, routing: Routing) -> Groups:
    tokens, width = x.shape
    groups = Groups(
        normed=torch.empty_like(x),
        weights=logits.new_empty((tokens, routing.picks)),
        counts=x.new_zeros(routing.experts + routing.shared, dtype=torch.int32),
        pairs=x.new_empty((routing.experts + routing.shared, tokens), dtype=torch.int32),
    )
    chained = hardware.chained(hardware.device_info(x.device))
    group_kernel[tokens,](
        x_ptr=x, gain_ptr=norm.gain, eps=norm.eps, logits_ptr=logits, normed_ptr=groups.normed,
        shares_ptr=groups.weights, counts_ptr=groups.counts, pairs_ptr=groups.pairs, tokens=tokens, HIDDEN_SIZE=width,
        **routing.constants, **chained,
    )  # fmt: skip
    return groups
