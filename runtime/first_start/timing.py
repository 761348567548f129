"""Inputs for timing a call with its weights cold, as the engine finds them."""

from __future__ import annotations

import torch

from runtime.first_start.calls import Call, Inputs
from runtime.first_start.catalogue import Case

_MOST_COPIES = 256


@torch.inference_mode()
def rotation(case: Case, device: torch.device, dtype: torch.dtype) -> list[Call]:
    """Enough copies of a call, each with inputs of its own, that none finds them in the L2 cache."""
    first = case(Inputs(device, dtype, dtype))
    copies = min(_MOST_COPIES, 1 + 3 * torch.cuda.get_device_properties(device).L2_cache_size // first.bytes_moved)
    return [first, *(case(Inputs(device, dtype, dtype, seed)) for seed in range(1, copies))]
