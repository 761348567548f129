"""Timing launches as the engine makes them, inside a graph."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

from runtime.engine.device import capture_graph

_LEAST_LAUNCHES = 16


class Replay:
    """Launches in a row on the current device, captured as one graph."""

    def __init__(self, launches: Sequence[Callable[[], object]]) -> None:
        self._launches = launches  # they own the memory that the graph reads
        self.count = max(len(launches), _LEAST_LAUNCHES)
        stream = torch.cuda.Stream()  # torch's default for capture stays on the first device that used it
        stream.wait_stream(torch.cuda.current_stream())
        with torch.inference_mode(), torch.cuda.stream(stream):
            launches[0]()
            self._graph = capture_graph(self._launch_all, stream)
        stream.synchronize()

    def _launch_all(self) -> None:
        for launch in itertools.islice(itertools.cycle(self._launches), self.count):
            launch()

    def once(self) -> float:
        """Seconds a launch, by the device's clock."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / self.count

    def median(self) -> float:
        return statistics.median(self.once() for _ in range(7))
