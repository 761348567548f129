"""Measuring each launcher's candidates on the GPU at hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from runtime.engine.timing import Replay
from runtime.first_start import timing
from runtime.first_start.catalogue import Case
from runtime.first_start.check import check, expected_of
from runtime.kernels import hardware, tuning
from runtime.kernels.ops import TritonOps
from runtime.kernels.tuning import LaunchConfig

# A candidate must beat the best so far by more than the noise, or the default stays.
_MARGIN = 0.98


@dataclass(frozen=True)
class Tuned:
    """One case's fastest launch configs, and the candidates that gave wrong results or raised."""

    winners: dict[str, LaunchConfig]
    default_seconds: float
    best_seconds: float
    wrong: list[LaunchConfig]
    failed: dict[LaunchConfig, Exception]


def timer(case: Case, device: torch.device, dtype: torch.dtype) -> Callable[[], float]:
    launches = [partial(call, TritonOps()) for call in timing.rotation(case, device, dtype)]

    def measure() -> float:
        with hardware.selected(device):
            return Replay(launches).median()

    return measure


def tune(
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    settled: dict[str, LaunchConfig],
    shortlist: Callable[[list[LaunchConfig]], list[LaunchConfig]] = list,
) -> Tuned | None:
    """One choice at a time, and only those not yet `settled`. A candidate that gives a wrong result cannot win."""
    expected = expected_of(case, device, dtype)
    with tuning.trial(settled) as first:
        check(case, device, dtype, expected)
    choices = {key: shortlist(offered) for key, offered in first.faced.items() if key not in settled}
    if not choices:
        return None
    measure = timer(case, device, dtype)
    winners = {key: offered[0] for key, offered in choices.items()}
    wrong: list[LaunchConfig] = []
    failed: dict[LaunchConfig, Exception] = {}
    with tuning.trial(settled):
        default = best = measure()
    for key, offered in choices.items():
        for candidate in offered[1:]:
            try:
                with tuning.trial(settled | winners | {key: candidate}):
                    if not check(case, device, dtype, expected).passed:
                        wrong.append(candidate)
                    elif (seconds := measure()) < _MARGIN * best:
                        best, winners[key] = seconds, candidate
            except OutOfResources:
                continue
            except Exception as error:  # noqa: BLE001 (it is reported, and the other candidates may work)
                failed[candidate] = error
    return Tuned(winners, default, best, wrong, failed)
