"""The one ordered queue of device work. Everything that runs only on CUDA is here."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime._core import Driver

_UPLOAD_BYTES = 4 << 20


class Graph(NamedTuple):
    """A step that is ready to run again."""

    replay: Callable[[], object]
    handle: int = 0  # for the core to launch without Python; 0 if it cannot


class Stream:
    """The queue that both of the engine's threads put work on. On a CPU, work is done at once, under a lock."""

    def __init__(self, device: torch.device, *, fixed_shapes: bool) -> None:
        """With `fixed_shapes`, steps are padded to a few sizes, each compiled and captured at start-up."""
        self.device, self.fixed_shapes = device, fixed_shapes
        self.turn: contextlib.AbstractContextManager[object] = threading.Lock()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the calling thread's stream."""
        with torch.inference_mode():
            yield

    def copy(self, destination: Tensor, source: Tensor) -> Tensor:
        """Queue a copy from the host. The source may change as soon as this returns."""
        return destination.copy_(source)

    def upload(self, source: Tensor) -> Tensor:
        return source

    def warm(self, step: Callable[[], object]) -> None:
        """Run a step once, so that it compiles and plans nothing later."""

    def capture(self, step: Callable[[], object]) -> Graph:
        return Graph(step)

    @contextlib.contextmanager
    def beside(self) -> Iterator[None]:
        """Work queued here may overlap what is queued after it, until `rejoin`."""
        yield

    def rejoin(self) -> None:
        """Later work waits for the work queued in `beside`."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def host_buffer(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32)

    def new_event(self) -> int:
        return 0

    def driver(self) -> Driver | None:
        return None

    def copy_driver(self) -> Driver | None:
        """For a stream of its own, which has no order against this one."""
        return None


class CudaStream(Stream):
    """A CUDA stream, with a second for work that may overlap, pinned uploads and graph capture."""

    def __init__(self, device: torch.device, *, fixed_shapes: bool, graphs: bool) -> None:
        super().__init__(device, fixed_shapes=fixed_shapes)
        self.turn, self._graphs = contextlib.nullcontext(), graphs
        self._main, self._side = torch.cuda.Stream(device), torch.cuda.Stream(device)
        # One pool serves every graph: they run one at a time, and leave their results outside it.
        self._pool = torch.cuda.graph_pool_handle()
        self._events: list[torch.cuda.Event] = []
        torch.cuda.synchronize(device)  # the weights were filled on another stream

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self.device), torch.cuda.stream(self._main):
            self._main.synchronize()  # a runtime call, which binds the context that the core's driver calls need
            torch.cuda.current_blas_handle()  # each thread has its own, which its first request must not wait for
            yield

    def copy(self, destination: Tensor, source: Tensor) -> Tensor:
        # A copy from pageable memory would wait for the stream. Pieces keep the pinned blocks small and reusable.
        size = _UPLOAD_BYTES // source.element_size()
        for to, piece in zip(destination.view(-1).split(size), source.reshape(-1).split(size), strict=True):
            to.copy_(torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece), non_blocking=True)
        return destination

    def upload(self, source: Tensor) -> Tensor:
        return self.copy(torch.empty(source.shape, dtype=source.dtype, device=self.device), source)

    def warm(self, step: Callable[[], object]) -> None:
        step()

    def capture(self, step: Callable[[], object]) -> Graph:
        if not self._graphs:
            return Graph(step)
        step()
        graph = capture_graph(step, self._main, self._pool)
        return Graph(graph.replay, graph.raw_cuda_graph_exec())

    @contextlib.contextmanager
    def beside(self) -> Iterator[None]:
        self._side.wait_stream(self._main)
        with torch.cuda.stream(self._side):
            yield

    def rejoin(self) -> None:
        self._main.wait_stream(self._side)

    def synchronize(self) -> None:
        self._main.synchronize()

    def host_buffer(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, pin_memory=True)

    def new_event(self) -> int:
        event = torch.cuda.Event()
        event.record(self._main)  # torch creates it on first use
        self._events.append(event)
        return int(event.cuda_event)

    def driver(self) -> Driver:
        return Driver("libcuda.so.1", self._main.cuda_stream)

    def copy_driver(self) -> Driver:
        return Driver("libcuda.so.1", torch.cuda.Stream(self.device).cuda_stream)  # torch keeps its streams for good


def capture_graph(step: Callable[[], object], stream: torch.cuda.Stream, pool: Any = None) -> torch.cuda.CUDAGraph:
    """Captures `step`, which has run before, and launches it once. Other threads may use CUDA meanwhile."""
    graph = torch.cuda.CUDAGraph()
    capturing = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
    # Capture makes state for torch's generator. As inference tensors, it would break the application's own graphs.
    with torch.inference_mode(False), capturing, torch.inference_mode():
        step()
    graph.replay()  # the first launch uploads it
    return graph


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of `device` that lies in pinned host memory. Kernels reach it over the bus, at the same address."""
    size = math.prod(shape) * dtype.itemsize
    with torch.cuda.device(device):
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        interface = {"shape": (size,), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
        owner = SimpleNamespace(memory=pinned, __cuda_array_interface__=interface)  # which the tensor keeps alive
        return torch.as_tensor(owner, device=device).view(dtype).view(shape)


def open_stream(device: torch.device, *, fixed_shapes: bool, graphs: bool = True) -> Stream:
    """Without `graphs`, the same padded steps run eagerly, which is what graphs are checked against."""
    if device.type == "cuda":
        return CudaStream(device, fixed_shapes=fixed_shapes, graphs=graphs)
    return Stream(device, fixed_shapes=fixed_shapes)
