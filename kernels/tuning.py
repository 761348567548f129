"""Launch settings: a first start's, else the user's winners, else the shipped ones, else the launcher's default.

A launcher lists its candidates, the default first, and `choose` picks one. Nothing is measured here.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)
_chosen: dict[tuple[DeviceInfo, str], LaunchConfig] = {}


def choose(gpu: DeviceInfo, key: str, candidates: Callable[[], list[LaunchConfig]]) -> LaunchConfig:
    """`key` names the operation and everything that its candidates depend on."""
    if current := _trial.get():
        offered = current.faced[key] = candidates()
        return current.imposed.get(key, offered[0])
    if (gpu, key) not in _chosen:
        offered = candidates()
        _chosen[gpu, key] = winner(gpu, key, offered) or offered[0]
    return _chosen[gpu, key]


def winner(gpu: DeviceInfo, key: str, offered: list[LaunchConfig]) -> LaunchConfig | None:
    """One that is no longer on offer was measured on other code, or needs a library that is gone."""
    saved = winners(gpu.name).get(key)
    return next((config for config in offered if asdict(config) == saved), None)


def adopt(gpu: DeviceInfo, checked: dict[str, LaunchConfig]) -> None:
    """From here on, every thread of this process launches with these."""
    _chosen.update({(gpu, key): config for key, config in checked.items()})


@contextlib.contextmanager
def trial(imposed: dict[str, LaunchConfig]) -> Iterator[Trial]:
    """Inside, this thread's launchers take what is imposed, or else their defaults."""
    current = Trial(imposed)
    token = _trial.set(current)
    try:
        yield current
    finally:
        _trial.reset(token)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qwen3-omni-runtime" / "tuned.json"


def save(gpu: DeviceInfo, measured: dict[str, LaunchConfig], path: Path) -> None:
    gpus = _read(path)
    gpus.setdefault(gpu.name, {}).update({key: asdict(config) for key, config in measured.items()})
    write_json(path, gpus)
    winners.cache_clear()
    _chosen.clear()


def write_json(path: Path, document: object) -> None:
    """Readers see the old file or the new one, whole. Replicas in containers may all have the same process id."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    draft.write_text(json.dumps(document, indent=1, sort_keys=True) + "\n")
    draft.replace(path)


def _read(path: Path) -> dict[str, dict[str, object]]:
    """A file that is missing or damaged holds no winners."""
    try:
        return {name: dict(saved) for name, saved in dict(json.loads(path.read_bytes())).items()}
    except (OSError, TypeError, ValueError):
        return {}


@functools.cache
def winners(gpu_name: str) -> dict[str, object]:
    return _read(SHIPPED).get(gpu_name, {}) | _read(user_cache()).get(gpu_name, {})
