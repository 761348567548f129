"""Launch configs for one model on one GPU: each is checked, a wrong one gives way, and a few are timed."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass, field

import torch

from runtime.first_start.cases import Selected, Selection
from runtime.first_start.check import TOLERANCES, check, expected_of, failure
from runtime.first_start.tune import tune
from runtime.kernels import hardware, tuning
from runtime.kernels.tuning import LaunchConfig

_TRIAL_SECONDS = 15
_NEIGHBOURS = 2  # of the default, which each cost a compilation

_log = logging.getLogger(__name__)


class WrongResultError(Exception):
    """Something gave a wrong result, and nothing that was tried in its place was right."""


class NoVerdictError(Exception):
    """A reference failed, which says nothing against a kernel."""


def unchecked(cause: Exception) -> str:
    return f"not checked ({str(cause).partition('. ')[0]})"


def shortlist(offered: list[LaunchConfig]) -> list[LaunchConfig]:
    """For the short trial: the default, the candidates most like it, and every library."""
    default, *others = offered

    def distance(config: LaunchConfig) -> float:
        sizes = ("m", "n", "k", "warps", "stages")
        return sum(abs(math.log1p(getattr(config, size)) - math.log1p(getattr(default, size))) for size in sizes)

    ours = [config for config in others if not config.library]
    nearest = ours if default.library else sorted(ours, key=distance)
    return [default, *nearest[:_NEIGHBOURS], *(config for config in others if config.library)]


@dataclass
class Choices:
    """Starts from the full search's winners, or else the defaults. `chosen` is right once `settle` has returned."""

    selection: Selection
    device: torch.device
    dtype: torch.dtype
    chosen: dict[str, LaunchConfig] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)  # each case's verdict
    trials: dict[str, str] = field(default_factory=dict)  # each timed case's gain
    notes: list[str] = field(default_factory=list)  # what the user should be told

    def __post_init__(self) -> None:
        gpu, offers = hardware.device_info(self.device), self.selection.offers
        self._wrong: set[tuple[str, LaunchConfig]] = set()
        # What a prefetch gains shows in the next call, which only the full search times along with it.
        self._untimed = {key for key in offers if "prefetch" not in key and not tuning.winner(gpu, key, offers[key])}
        self.chosen = {key: tuning.winner(gpu, key, offered) or offered[0] for key, offered in offers.items()}

    def settle(self) -> None:
        """A choice is shared by every case with its key, so all of those are checked again when it changes."""
        self._check(self.selection.cases)
        before = dict(self.chosen)
        self._hold_trial()
        self._check(self._facing_changes(before))

    def _facing_changes(self, before: dict[str, LaunchConfig]) -> list[Selected]:
        return [it for it in self.selection.cases if any(self.chosen[key] != before[key] for key in it.offers)]

    def _check(self, cases: list[Selected]) -> None:
        while cases:
            before = dict(self.chosen)
            for selected in cases:
                try:
                    self._check_one(selected)
                except (NoVerdictError, torch.OutOfMemoryError) as error:
                    self.checks[selected.name] = unchecked(error)
                    self.notes.append(f"{selected.name} was {unchecked(error)}")
            cases = self._facing_changes(before)

    def _check_one(self, selected: Selected) -> None:
        """float32 gets BF16's bounds too, since the application may have let torch multiply in TF32."""
        try:
            expected = expected_of(selected.case, self.device, self.dtype)
        except RuntimeError as error:
            raise NoVerdictError(f"its reference failed: {error}") from error

        def passes(changes: dict[str, LaunchConfig]) -> bool:
            try:
                with tuning.trial(self.chosen | changes):
                    verdict = check(selected.case, self.device, self.dtype, expected, TOLERANCES[torch.bfloat16])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 (a kernel that does not compile or load is as unfit as a wrong one)
                self.checks[selected.name] = failure(error)
                return False
            self.checks[selected.name] = str(verdict)
            return verdict.passed

        if passes({}):
            return
        fault = self.checks[selected.name]
        for key, offered in selected.offers.items():
            wrong = self.chosen[key]
            for candidate in offered:
                if candidate != wrong and (key, candidate) not in self._wrong and passes({key: candidate}):
                    self._wrong.add((key, wrong))
                    self._untimed.discard(key)
                    self.chosen[key] = candidate
                    self.notes.append(f"{selected.name} uses {candidate}, as {wrong} gave: {fault}")
                    return
        self.checks[selected.name] = fault
        raise WrongResultError(f"the kernel {selected.name} disagrees with its reference: {fault}")

    def _hold_trial(self) -> None:
        """The interpreter's times would say nothing."""
        deadline = time.monotonic() + _TRIAL_SECONDS
        for selected in self.selection.cases if can_time(self.device) else ():
            if not (selected.timed and selected.offers.keys() & self._untimed and time.monotonic() < deadline):
                continue
            settled = {key: config for key, config in self.chosen.items() if key not in self._untimed}
            try:
                tuned = tune(selected.case, self.device, self.dtype, settled, shortlist)
            except Exception:  # noqa: BLE001 (the checked choice stands)
                _log.info("%s could not be timed", selected.name, exc_info=True)
                continue
            assert tuned is not None
            self.chosen |= tuned.winners
            self._untimed -= tuned.winners.keys()
            self.trials[selected.name] = f"{tuned.default_seconds * 1e6:.1f} -> {tuned.best_seconds * 1e6:.1f} us"
            if tuned.wrong:
                self.notes.append(f"{selected.name} does not use {', '.join(map(str, tuned.wrong))}, which are wrong")


def can_time(device: torch.device) -> bool:
    return device.type == "cuda"
