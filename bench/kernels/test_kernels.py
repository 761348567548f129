"""One benchmark for each case and implementation. `extra_info` has one launch's figures, by the device's clock."""

from __future__ import annotations

import statistics
from functools import partial
from typing import Any

import pytest
import torch

from bench.kernels.baselines import Baseline, baselines
from bench.kernels.ceilings import Ceilings
from runtime.engine.timing import Replay
from runtime.first_start import timing
from runtime.first_start.catalogue import catalogue
from runtime.kernels.ops import TritonOps
from runtime.loading.presets import preset_config

CASES = catalogue(preset_config("random:30b"))


def _sides(name: str) -> dict[str, Baseline]:
    return {"ours": lambda call: partial(call, TritonOps())} | baselines(name.split(maxsplit=1)[0])


@pytest.mark.parametrize(("name", "side"), [(name, side) for name in CASES for side in _sides(name)])
def test_kernel(
    benchmark: Any, device: torch.device, ceilings: Ceilings, results: dict[str, dict[str, Any]], name: str, side: str
) -> None:
    calls = timing.rotation(CASES[name], device, torch.bfloat16)
    with torch.inference_mode():
        replay = Replay([_sides(name)[side](call) for call in calls])
    samples: list[float] = []
    benchmark.group = name
    benchmark.pedantic(lambda: samples.append(replay.once()), rounds=7)
    seconds = statistics.median(samples)
    rate, share = ceilings.rate(calls[0], seconds)
    results[name][side] = {"microseconds": seconds * 1e6, "rate": rate, "share": share}
    benchmark.extra_info.update(results[name][side])
