"""Copying a checkpoint's tensors to their places on the device."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from safetensors import safe_open
from tqdm.auto import tqdm

from runtime.engine.device import open_stream
from runtime.loading.adapter import Adapter
from runtime.loading.checkpoint import Checkpoint
from runtime.loading.formats import Stored
from runtime.models.weights import Weights, dense

# One thread cannot read as fast as the bus copies. Each maps the shard for one run of weights and then lets it go, so
# that together they hold less than one of the published shards.
_THREADS = 8
_RUN_ELEMENTS = 1 << 27


def fill(weights: Weights, checkpoint: Checkpoint, stored: dict[str, Stored], adapter: Adapter | None) -> None:
    """Threads read into pinned memory while the device copies, repacks and merges what they read before."""
    stream, destinations = open_stream(weights.device, fixed_shapes=False), weights.destinations

    def copy(names: list[str]) -> int:
        with stream.current(), ExitStack() as files:
            opened = functools.cache(lambda shard: files.enter_context(safe_open(checkpoint.folder / shard, "pt")))
            for name in names:
                entries = (checkpoint.entries[part] for part in stored[name].parts)
                parts = (opened(entry.shard).get_tensor(entry.key) for entry in entries)
                weight = stored[name].decode(stream.upload, *parts)
                if adapter and adapter.changes(name):
                    weight = adapter.apply(name, dense(weight), stream.upload)
                destinations[name].fill(weight)
            stream.synchronize()
        return len(names)

    def runs() -> Iterator[list[str]]:
        run, elements = list[str](), 0
        for name in stored:
            if elements >= _RUN_ELEMENTS:
                yield run
                run, elements = [], 0
            run.append(name)
            elements += math.prod(destinations[name].shape)
        yield run

    with (
        tqdm(total=len(stored), desc="Loading weights", unit="tensor", disable=None) as progress,
        ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool,
    ):
        for count in pool.map(copy, runs()):
            progress.update(count)
