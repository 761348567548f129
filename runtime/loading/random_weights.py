"""Weights for the `random:*` models, drawn on the device.

Rows that resemble each other pick the same experts, which flatters each benchmark of the mixture of experts. So
branches that add to a residual stream are kept small, or every row would drift to one vector. The exception is a layer
of many experts: encoded media start out alike, and strong experts drive apart any two rows that differ in a pick.
"""

from __future__ import annotations

import math
import re

import torch

from runtime.models.weights import Weights

_GAIN = re.compile(r"(norm\d?|ln_q|ln_post)\.weight$")
_TABLE = re.compile(r"(embed_tokens|embedding(\.\d+)?)\.weight$")
_INTO_RESIDUAL = re.compile(
    r"(o_proj|out_proj|attn\.proj|down_proj|layers\.\d+\.fc2|mlp\.linear_fc2|conv2\.conv)\.weight$"
)
_RECTIFIED = re.compile(r"conv2d\d\.weight$")
_EXPERT_OUTPUT = re.compile(r"experts\.\d+\.down_proj\.weight$")
_MANY_EXPERTS = 64  # a prompt touches all of a smaller number, whatever the weights


def _spread(name: str, shape: tuple[int, ...], *, many_experts: bool) -> tuple[float, float]:
    """Mean and standard deviation."""
    if _GAIN.search(name) or name.endswith((".scale", ".gamma")):
        return 1.0, 0.05
    if len(shape) == 1:
        return 0.0, 0.01
    if _TABLE.search(name):
        return 0.0, 1.0
    if many_experts and _EXPERT_OUTPUT.search(name):
        return 0.0, 16 / math.sqrt(shape[1])
    gain = 0.05 if _INTO_RESIDUAL.search(name) else 2.0 if _RECTIFIED.search(name) else 0.1 if shape[0] == 1 else 1.0
    return 0.0, gain / math.sqrt(math.prod(shape[1:]))


def fill(weights: Weights, seed: int = 0) -> None:
    generator = torch.Generator(weights.device).manual_seed(seed)
    many_experts = any(f".experts.{_MANY_EXPERTS - 1}." in name for name in weights.destinations)
    for name, destination in weights.destinations.items():
        drawn = torch.empty(destination.shape, device=weights.device, dtype=weights.dtype)
        mean, spread = _spread(name, destination.shape, many_experts=many_experts)
        destination.fill(drawn.normal_(mean, spread, generator=generator))
