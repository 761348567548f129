"""A submitted request, from its caller's side."""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runtime._core import Ending, OutputBatch, OutputQueue, RequestSummary, Steering, StepLoop
from runtime.engine.request import Task
from runtime.errors import EngineError


def check_process(owner: int) -> None:
    """A forked child has none of the engine's threads, and so would wait for ever."""
    if os.getpid() != owner:
        raise EngineError("a model does not survive a fork: start processes with 'spawn', and load it in each")


def until_readable(descriptor: int) -> None:
    watcher = select.poll()
    watcher.register(descriptor, select.POLLIN)
    watcher.poll()


def join_packets(packets: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    return np.concatenate([np.zeros(0, np.float32), *packets])


@dataclass(frozen=True)
class RequestOutput:
    """All that a finished request produced."""

    tokens: list[int]
    samples: NDArray[np.float32]
    summary: RequestSummary


@dataclass(frozen=True)
class RequestHandle:
    """What `Engine.submit` returns. One reader takes its outputs; any thread may cancel or steer it."""

    number: int
    task: Task
    submitted: float
    output: OutputQueue  # readable whenever it has outputs
    loop: StepLoop
    check_engine: Callable[[], None]

    def wait(self) -> OutputBatch:
        until_readable(self.output.fileno())
        return self.output.take()

    def outcome(self, taken: Sequence[OutputBatch] = ()) -> RequestOutput:
        """Waits for the end. `taken` is what `wait` has already given."""
        tokens, packets = [], []
        earlier = iter(taken)
        while True:
            outputs = next(earlier, None) or self.wait()
            tokens += outputs.tokens
            packets += outputs.packets
            if outputs.summary is not None:
                self.check(outputs.summary)
                return RequestOutput(tokens, join_packets(packets), outputs.summary)

    def check(self, summary: RequestSummary) -> None:
        """Raises if the request did not run to its end."""
        if summary.ending == Ending.TIMED_OUT:
            raise TimeoutError(f"the request took longer than its timeout of {self.task.timeout:g} s")
        if summary.ending == Ending.FAILED:
            self.check_engine()
            raise EngineError("the device ran out of memory while encoding this request's media")

    def cancel(self) -> None:
        self.loop.cancel(self.number)

    def release(self) -> None:
        """Let a held request run on. Its player starts now."""
        self.loop.release(self.number)

    def stop_text(self) -> None:
        """End the Thinker's reply where it is. Speech goes on."""
        self.loop.stop_text(self.number)

    def steer(self, steering: Steering) -> None:
        """Let the Thinker draw again. Call it once for each token at which the last Steering lapsed."""
        self.loop.steer(self.number, steering)

    def say(self, tokens: Sequence[int], *, close: bool = False) -> None:
        """Add to the Talker's text, where the host feeds it."""
        self.loop.say(self.number, tokens, close)
