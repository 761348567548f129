"""The GPU's bandwidth and arithmetic rate, measured in the same run as the kernels."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from runtime.engine.timing import Replay
from runtime.first_start.calls import Call


class Ceilings(NamedTuple):
    """The best rates that the GPU reached, against which kernels are judged."""

    bytes_per_second: float
    flops_per_second: float

    def rate(self, call: Call, seconds: float) -> tuple[str, float]:
        """The rate achieved against whichever ceiling sets the call's floor, and its share of that ceiling."""
        moving, computing = call.bytes_moved / self.bytes_per_second, call.flops / self.flops_per_second
        if moving >= computing:
            return f"{call.bytes_moved / seconds / 1e9:,.0f} GB/s", moving / seconds
        return f"{call.flops / seconds / 1e12:,.0f} TFLOP/s", computing / seconds


def measure(device: torch.device) -> Ceilings:
    """A 1 GiB copy, counting bytes read and written, and an 8192-cubed BF16 product, both on random data."""
    source = torch.randn(1 << 29, device=device, dtype=torch.bfloat16)
    left, right = source[: 2 << 26].view(2, 8192, 8192)
    # A kernel and not a copy node, which a graph may hand to the slower copy engines.
    copying = Replay([partial(torch.neg, source, out=torch.empty_like(source))]).median()
    multiplying = Replay([partial(torch.mm, left, right.T)]).median()
    return Ceilings(2 * source.nbytes / copying, 2 * 8192**3 / multiplying)
