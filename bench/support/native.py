"""The engine's GPU path on a CPU: fixed shapes, graphs, and the core launching them through a mock driver."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from bench.support import models
from bench.support.poison import PoisonedMemory
from bench.support.replay import RecordedGraph
from runtime import _core
from runtime.engine import device as streams
from runtime.engine.device import Graph, Stream

ROOT = Path(__file__).parents[2]
MOCK_DRIVER = Path(__file__).with_name("mock_driver.cpp")
GraphRunner = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
_folder = tempfile.TemporaryDirectory()


@functools.cache
def build(source, *flags):
    target = Path(_folder.name) / f"{source.stem}{abs(hash(flags))}"
    subprocess.run(["g++", "-std=c++17", "-pthread", f"-I{ROOT / 'csrc'}", source, "-o", target, *flags], check=True)
    return str(target)


def mock_driver():
    return build(MOCK_DRIVER, "-shared", "-fPIC")


class _Turn:
    def __init__(self, library):
        self.library = library

    def __enter__(self):
        if self.library.mock_capture_status():  # the host worker allocates
            raise RuntimeError("operation not permitted when stream is capturing")
        self.library.mock_take_turn()

    def __exit__(self, *exception):
        self.library.mock_end_turn()


class MockStream(Stream):
    """With `record`, a graph replays recorded operations, which needs Triton kernels. Without, it calls its step."""

    def __init__(self, device, *, record, graphs=True, **_):
        super().__init__(device, fixed_shapes=True)
        self.graphs = graphs
        self.record, self.replays, self.errors, self.events = record, [], [], 0
        self.library = ctypes.CDLL(mock_driver())
        self.runner = GraphRunner(self.run_graph)
        self.library.mock_reset(self.runner, 0)
        self.turn = _Turn(self.library)

    @contextlib.contextmanager
    def current(self):
        with super().current(), PoisonedMemory() if self.record else contextlib.nullcontext():
            yield

    def run_graph(self, handle):
        try:
            with torch.inference_mode():
                self.replays[handle - 1]()
        except Exception as error:  # noqa: BLE001 (ctypes would only print it)
            self.errors.append(error)

    def capture(self, step):
        if not self.graphs:
            return Graph(step)
        if self.record:
            graph = RecordedGraph()
            graph.capture(step)
            step = graph.replay
        self.replays.append(step)
        return Graph(step, len(self.replays))

    def new_event(self):
        self.events += 1
        return self.events

    def driver(self):
        return _core.Driver(mock_driver(), 0)

    def copy_driver(self):
        return _core.Driver(mock_driver(), 1)


def load(name="tiny", **settings):
    """One at a time: the mock driver has one stream."""
    opener = functools.partial(MockStream, record=settings.get("kernels") == "triton")
    with mock.patch.object(streams, "open_stream", opener):
        return models.load(name, **settings)
