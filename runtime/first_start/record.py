"""What a first start found, and the file in which later starts find it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

import torch

from runtime.engine import mtp_choice
from runtime.first_start.rehearsal import Blueprint
from runtime.kernels import hardware, tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.tuning import LaunchConfig

_PACKAGES = ("qwen3-omni-runtime", "torch", "triton", "cupy-cuda13x", "cupy-cuda12x", "flash-attn-4")
_SOURCE_FOLDERS = ("kernels", "models", "cuda", "engine", "loading", "first_start")

_log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """The choices that passed a first start's checks, and what those checks measured."""

    chosen: dict[str, LaunchConfig] = field(default_factory=dict)
    dependent_launch: bool = True  # where the GPU has it
    mtp: dict[str, mtp_choice.Trial] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what failed, and what is used instead

    def apply(self, gpu: DeviceInfo) -> None:
        tuning.adopt(gpu, self.chosen)
        mtp_choice.held.update(self.mtp)
        if not self.dependent_launch:
            hardware.unchained.add(gpu)


def versions(device: torch.device) -> dict[str, object]:
    found: dict[str, object] = {}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    if device.type == "cuda":
        driver = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
        found |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "driver": driver.value}
    root = Path(__file__).parents[1]
    files = sorted(path for folder in _SOURCE_FOLDERS for path in (root / folder).rglob("*.*"))
    sources = [path.read_text() for path in files if path.suffix in (".py", ".cu", ".cuh")]
    return found | {"source": _digest(sources)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:20]


class Record:
    """The file for one GPU model, set of versions and blueprint. A cache that cannot be used is an empty one.

    Whoever does the work holds the file's lock until leaving the context, so that replicas share one outcome.
    """

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        gpu = hardware.device_info(device)
        self.key = _digest([gpu, versions(device), blueprint, tuning.winners(gpu.name), mtp_choice.obstacle_here()])
        self.path = tuning.user_cache().with_name("first-start") / f"{self.key}.json"
        self._open_files = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unlock()

    def lock(self, *, wait: bool) -> bool:
        """False only if another holds the lock. Where files cannot be locked, everyone does the work."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self._open_files.enter_context(self.path.with_suffix(".lock").open("a"))
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def unlock(self) -> None:
        self._open_files.close()

    def read(self) -> Outcome | None:
        try:
            saved = json.loads(self.path.read_bytes())
            fields = saved["outcome"]
            if saved["digest"] != _digest(fields):
                return None
        except (OSError, KeyError, TypeError, ValueError):
            return None
        fields["chosen"] = {key: LaunchConfig(**config) for key, config in fields["chosen"].items()}
        fields["mtp"] = {key: mtp_choice.Trial(**trial) for key, trial in fields["mtp"].items()}
        return Outcome(**fields)

    def write(self, outcome: Outcome) -> None:
        fields = asdict(outcome)
        try:
            tuning.write_json(self.path, {"digest": _digest(fields), "outcome": fields})
        except OSError as error:
            _log.warning("The next start will repeat these checks, as their outcome cannot be saved: %s", error)
