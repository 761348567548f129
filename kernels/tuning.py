"""Launch settings: the user's measured winners, else the shipped ones, else a default from shape and hardware.

A launcher lists its candidates, the default first, and `choose` picks one. Nothing is measured here.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtime.kernels.hardware import DeviceInfo

SHIPPED = Path(__file__).with_name("tuned.json")


@dataclass(frozen=True)
class LaunchConfig:
    """A program's share of the rows (m), the columns (n) and the summed axis (k)."""

    m: int = 1
    n: int = 1
    k: int = 1
    warps: int = 4
    stages: int = 1
    library: str = ""  # names another implementation to call instead

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass
class Trial:
    """The choices that launchers faced inside `trial`, and those imposed on them."""

    imposed: dict[str, LaunchConfig]
    faced: dict[str, list[LaunchConfig]] = field(default_factory=dict)


_trials: list[Trial] = []
_chosen: dict[tuple[DeviceInfo, str], LaunchConfig] = {}


def choose(gpu: DeviceInfo, key: str, candidates: Callable[[], list[LaunchConfig]]) -> LaunchConfig:
    """`key` names the operation and everything that its candidates depend on."""
    if _trials:
        offered = _trials[-1].faced[key] = candidates()
        return _trials[-1].imposed.get(key, offered[0])
    if (gpu, key) not in _chosen:
        offered = candidates()
        # A winner that is no longer on offer was measured on other code, or needs a library that is gone.
        winner = _winners(gpu.name).get(key)
        _chosen[gpu, key] = next((config for config in offered if asdict(config) == winner), offered[0])
    return _chosen[gpu, key]


@contextlib.contextmanager
def trial(imposed: dict[str, LaunchConfig]) -> Iterator[Trial]:
    """For the tuner alone: it affects every thread."""
    _trials.append(Trial(imposed))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qwen3-omni-runtime" / "tuned.json"


def save(gpu: DeviceInfo, winners: dict[str, LaunchConfig], path: Path) -> None:
    gpus = _read(path)
    gpus.setdefault(gpu.name, {}).update({key: asdict(config) for key, config in winners.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(gpus, indent=1, sort_keys=True) + "\n")
    draft.replace(path)
    _winners.cache_clear()
    _chosen.clear()


def _read(path: Path) -> dict[str, dict[str, object]]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


@functools.cache
def _winners(gpu_name: str) -> dict[str, object]:
    return _read(SHIPPED).get(gpu_name, {}) | _read(user_cache()).get(gpu_name, {})
