"""A frame's MTP passes as one kernel. Its baseline is the graph path."""

from __future__ import annotations

from typing import Any

import pytest
import torch

from bench.kernels.ceilings import Ceilings
from bench.persistent_mtp import SIZES, frame_bytes, full_size_paths
from runtime.kernels import hardware
from runtime.kernels.persistent_mtp import Grid, Operands, PersistentMtp


@pytest.mark.parametrize("streams", SIZES)
def test_persistent_mtp(
    benchmark: Any, device: torch.device, ceilings: Ceilings, results: dict[str, dict[str, Any]], streams: int
) -> None:
    pytest.importorskip("cupy")
    paths = full_size_paths(device, torch.bfloat16)
    weights = paths.mtp.kernel_weights()
    grid = Grid.on(hardware.device_info(device), len(weights.final_gain))
    trial = benchmark.pedantic(paths.trial, (PersistentMtp(Operands(weights, streams, grid)),))
    assert not trial.fault
    sides = results[f"persistent_mtp {streams}"]
    for side, milliseconds in {"ours": trial.kernel_ms, "graph path": trial.graph_ms}.items():
        rate = frame_bytes(weights) / milliseconds * 1e3
        share = rate / ceilings.bytes_per_second
        sides[side] = {"microseconds": milliseconds * 1e3, "rate": f"{rate / 1e9:,.0f} GB/s", "share": share}
    benchmark.extra_info.update(sides["ours"])
