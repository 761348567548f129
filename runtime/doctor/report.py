"""The doctor's examinations. Each prints as it goes, carries on past a failure, and returns whether all was well."""

from __future__ import annotations

from importlib.metadata import version

import torch

from runtime.doctor import replay
from runtime.first_start.catalogue import Case
from runtime.first_start.check import check, failure
from runtime.first_start.tune import tune
from runtime.kernels import hardware, tuning
from runtime.kernels.ops import TritonOps
from runtime.kernels.tuning import LaunchConfig
from runtime.loading import random_weights
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Weights


def describe(device: torch.device) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "triton"))
    if device.type != "cuda":
        return f"CPU; {versions}"
    gpu = hardware.device_info(device)
    return f"{gpu.name}, sm_{gpu.capability}, {gpu.multiprocessors} multiprocessors; {versions}"


def check_kernels(cases: dict[str, Case], device: torch.device, dtype: torch.dtype) -> bool:
    failures = 0
    for name, case in cases.items():
        try:
            verdict = check(case, device, dtype)
            failures += not verdict.passed
            print(f"  {name:44} {verdict}", flush=True)
        except Exception as error:  # noqa: BLE001 (it is reported, and the other kernels are still worth checking)
            failures += 1
            print(f"  {name:44} {failure(error)}", flush=True)
    return not failures


def check_graphs(config: Config, device: torch.device, dtype: torch.dtype) -> bool:
    weights = Weights(device, dtype)
    model = Model(replay.fitting_any_gpu(config), weights, TritonOps())
    random_weights.fill(weights)
    (replayed, mtp_path), (eager, _) = (replay.outcomes(model, graphs=graphs) for graphs in (True, False))
    agreement = {name: replay.same(outcome, eager[name]) for name, outcome in replayed.items()}
    for name, agrees in agreement.items():
        print(f"  {name:44} {'ok' if agrees else 'DIFFERENT'}")
    print(mtp_path)
    return all(agreement.values())


def tune_kernels(cases: dict[str, Case], device: torch.device, dtype: torch.dtype) -> bool:
    """Winners are saved after each case, so an interrupted run keeps what it found."""
    settled: dict[str, LaunchConfig] = {}
    passed = True
    for name, case in cases.items():
        try:
            tuned = tune(case, device, dtype, settled)
        except Exception as error:  # noqa: BLE001 (it is reported, and the other cases are still worth tuning)
            passed = False
            print(f"  {name:44} {failure(error)}", flush=True)
            continue
        if tuned is None:
            continue
        settled |= tuned.winners
        tuning.save(hardware.device_info(device), tuned.winners, tuning.user_cache())
        wrong = f"  WRONG with {tuned.wrong}" if tuned.wrong else ""
        print(
            f"  {name:44} {tuned.default_seconds * 1e6:9.1f} -> {tuned.best_seconds * 1e6:9.1f} us{wrong}", flush=True
        )
        for candidate, cause in tuned.failed.items():
            print(f"    {candidate} {failure(cause)}", flush=True)
        passed &= not (tuned.wrong or tuned.failed)
    print(f"Saved to {tuning.user_cache()}")
    return passed
