"""A kernel against its reference, which runs in float32 on the same inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.first_start.calls import Inputs
from runtime.first_start.catalogue import Case
from runtime.kernels import hardware
from runtime.kernels.ops import Ops, TritonOps

# Bounds on the RMS error relative to the RMS value, and on the largest error relative to the largest value.
# One rounding to BF16 gives about 1.7e-3 and at most 3.9e-3, and a kernel rounds up to four times.
TOLERANCES = {torch.float32: (1e-5, 3e-5), torch.bfloat16: (8e-3, 2e-2)}


@dataclass(frozen=True)
class Verdict:
    """A kernel's errors against its reference, and whether they are within bounds."""

    rms: float
    peak: float
    passed: bool

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'WRONG'}  rms {self.rms:.1e}  peak {self.peak:.1e}"


@torch.inference_mode()
def expected_of(case: Case, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return case(Inputs(device, torch.float32, dtype))(Ops())


@torch.inference_mode()
def launched(case: Case, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    with hardware.selected(device):
        return case(Inputs(device, dtype, dtype))(TritonOps())


@torch.inference_mode()
def check(
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    expected: list[Tensor] | None = None,
    bounds: tuple[float, float] | None = None,
) -> Verdict:
    most_rms, most_peak = bounds or TOLERANCES[dtype]
    expected = expected or expected_of(case, device, dtype)
    errors = []
    for ours, right in zip(launched(case, device, dtype), expected, strict=True):
        error = ours.double() - right.double()
        if right.is_floating_point():
            errors.append([error.norm() / right.norm(), error.abs().max() / right.abs().max()])
        else:
            errors.append([error.any().double()] * 2)
    rms, peak = torch.tensor(errors).amax(0).tolist()  # amax keeps a NaN, which then passes no bound
    return Verdict(rms, peak, rms <= most_rms and peak <= most_peak)


def failure(error: BaseException) -> str:
    """What stands in place of a verdict when a check raised."""
    return f"FAILED  {type(error).__name__}: {error}"
