"""Named ranges for Nsight and the torch profiler, when OMNI_PROFILE=1 is set before loading a model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from runtime._core import StepShape


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[torch.profiler.profile]:
    """Write a Chrome trace. Left to itself the profiler watches the calling thread, and steps run on the engine's."""
    from torch._C._profiler import _ExperimentalConfig

    with torch.profiler.profile(experimental_config=_ExperimentalConfig(profile_all_threads=True)) as profile:
        yield profile
    profile.export_chrome_trace(os.fspath(path))


class Ranges:
    """Names steps and requests for a profiler. When it is off, the core launches graphs itself and pays nothing."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = os.environ.get("OMNI_PROFILE") == "1"
        self._nvtx = self.enabled and device.type == "cuda"
        self._requests: dict[int, int] = {}

    def step(self, shape: StepShape) -> contextlib.AbstractContextManager[None]:
        return self._range(shape) if self.enabled else contextlib.nullcontext()

    @contextlib.contextmanager
    def _range(self, shape: StepShape) -> Iterator[None]:
        name = shape.kind.name.lower()
        if name == "think" and shape.thinker_rows + shape.talker_rows:
            name = "prefill"
        with (
            torch.profiler.record_function(name),
            torch.cuda.nvtx.range(name) if self._nvtx else contextlib.nullcontext(),
        ):
            yield

    def begin_request(self, number: int) -> None:
        if self._nvtx:
            self._requests[number] = torch.cuda.nvtx.range_start(f"request {number}")

    def end_request(self, number: int) -> None:
        if number in self._requests:
            torch.cuda.nvtx.range_end(self._requests.pop(number))
