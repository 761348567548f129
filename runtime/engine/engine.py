"""The engine: captures the steps, runs the core's loop and the host worker, and takes requests from any thread."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial

import torch

from runtime._core import (
    HOST_BUFFER_COUNT,
    CapturedStep,
    ChoiceBuffers,
    EngineStats,
    Executor,
    HostBuffers,
    PrefillChunk,
    RequestSpec,
    SequenceSpec,
    StepKind,
    StepLoop,
    StepShape,
)
from runtime.engine import prefix_cache
from runtime.engine.device import Graph, Stream
from runtime.engine.handle import RequestHandle, check_process
from runtime.engine.host_cache import HostCache
from runtime.engine.memory import Capacity, limits_for
from runtime.engine.profiling import Ranges
from runtime.engine.request import Task
from runtime.engine.runner import ModelRunner, WorkerRequest
from runtime.engine.stages.encode import PromptMedia
from runtime.errors import BusyError, EngineError, InputError
from runtime.models.model import Model
from runtime.prompt import VisualInput, require_vision


class Engine:
    """One model on one device, with continuous batching. Any thread may `submit`, and reads from the handle it gets.

    It owns two threads. "omni-steps" sits in the core's StepLoop, which schedules steps and launches their graphs
    without the GIL. "omni-host", the host worker, does what needs Python: it encodes media and stages prefills. A
    host cache adds "omni-copy" and "omni-pin". An error on any stops the engine for good, and reaches every request.
    """

    def __init__(self, model: Model, capacity: Capacity, cache_tokens: int, stream: Stream) -> None:
        limits = limits_for(model, capacity, cache_tokens)
        self.model = model
        self.config = model.config
        self.stream = stream
        self.context = min(capacity.max_context, cache_tokens)
        self.slots = capacity.max_streams
        self.failure: BaseException | None = None
        self._process = os.getpid()
        self._loop = StepLoop(limits)
        self._ranges = Ranges(stream.device)
        self._numbers = itertools.count(1)
        self._requests: dict[int, WorkerRequest] = {}
        self._graphs: dict[StepShape, Graph] = {}
        self._threads: list[threading.Thread] = []
        self._watchers: set[weakref.WeakMethod[Callable[[BaseException], None]]] = set()
        with stream.current():
            self.runner = ModelRunner(model, limits, stream)
            captured_steps = self._capture() if stream.fixed_shapes else []
            self._pinned = [
                (stream.host_buffer(limits.plan_words), stream.host_buffer(limits.result_words))
                for _ in range(HOST_BUFFER_COUNT)
            ]
            host_buffers = [
                HostBuffers(plan=plan.data_ptr(), results=results.data_ptr(), event=stream.new_event())
                for plan, results in self._pinned
            ]
            stream.synchronize()
        addresses = self.runner.buffers.plan.data_ptr(), self.runner.buffers.results.data_ptr()
        choices = self.runner.think.choice_buffers() if self.runner.think else ChoiceBuffers()
        executor = Executor(limits, captured_steps, self._run_step, *addresses, host_buffers, stream.driver(), choices)
        self._start_thread("omni-steps", partial(self._loop.run, executor))
        self._start_thread("omni-host", self._work)
        host_bytes = capacity.host_cache_bytes
        if host_bytes or (host_bytes is None and stream.device.type == "cuda"):
            host_cache = HostCache(self.runner, self._loop, host_bytes)
            self._start_thread("omni-copy", host_cache.copy)
            self._start_thread("omni-pin", host_cache.grow)

    def _capture(self) -> list[CapturedStep]:
        shapes = list(self.runner.shapes())
        if self.runner.encode:
            self.runner.encode.prepare()
        # Largest first, so that the smaller graphs reuse its memory.
        for shape in reversed(shapes):
            step = partial(self.runner.run, shape)
            if self.runner.is_eager(shape):
                self.stream.warm(step)
                self._graphs[shape] = Graph(step)
            else:
                self._graphs[shape] = self.stream.capture(step)
        if self._ranges.enabled:  # every step then goes through Python, which names it
            return [CapturedStep(shape=shape, graph=0) for shape in shapes]
        return [CapturedStep(shape=shape, graph=self._graphs[shape].handle) for shape in shapes]

    def submit(self, task: Task) -> RequestHandle:
        """Returns at once. Raises InputError if the prompt leaves no room, and BusyError if the queue is full."""
        self.check()
        salt = prefix_cache.salt_of(task.cache_salt)
        rows = prefix_cache.thinker_rows(task.prompt, salt)
        request = WorkerRequest(task, rows, None, PromptMedia(task.prompt, salt))
        spec = self._spec(next(self._numbers), request)
        self._requests[spec.id] = request
        self._ranges.begin_request(spec.id)
        submitted = time.monotonic()
        output = self._loop.submit(spec)
        if output is None:
            self._forget(spec.id)
            raise BusyError("too many requests are waiting; try again later, or raise max_waiting")
        return RequestHandle(spec.id, task, submitted, output, self._loop, self.check)

    def _spec(self, number: int, request: WorkerRequest) -> RequestSpec:
        """Also gives `request` the Talker's prompt, if it has one."""
        task, config = request.task, self.config
        prompt, text, speech = task.prompt, task.text, task.speech
        spec = RequestSpec(
            id=number,
            seed=task.seed,
            priority=task.priority,
            held=task.held,
            encode_only=task.encode_only,
            timeout=task.timeout,
        )
        if text:
            # The last token sampled needs no row.
            spec.thinker = self._sequence("prompt", request.thinker, text.min_tokens, text.max_tokens, rowless=1)
            spec.end_tokens = text.end_tokens
            spec.scored = text.scored
            spec.steering = text.steering
            if text.logits is not None:
                spec.logits = text.logits.data_ptr()
        if speech and config.speech:
            if prompt.reply_header is None:
                raise InputError("speech needs a prompt that ends where the assistant's turn begins")
            request.talker = prefix_cache.talker_rows(prompt, request.thinker, config, config.speech, speech.voice)
            spec.talker = self._sequence("Talker's prompt", request.talker, speech.min_frames, speech.max_frames)
            spec.feed = speech.feed
            spec.through_until = speech.through_until
            if speech.through_tokens is not None:
                spec.through_tokens = speech.through_tokens
            spec.capped = speech.capped
        if any(isinstance(span.medium, VisualInput) for span in prompt.spans):
            require_vision(config)
        if prompt.spans:
            spec.media_begin = prompt.spans[0].rows[0]
            spec.media_end = max(span.rows[-1] for span in prompt.spans) + 1
        return spec

    def _sequence(
        self, name: str, prompt: prefix_cache.PromptRows, least: int, most: int, rowless: int = 0
    ) -> SequenceSpec:
        length = len(prompt.tokens)
        room = self.context - length + rowless
        if room < 1:
            raise InputError(f"the {name} has {length:,} tokens, which leaves no room in a context of {self.context:,}")
        return SequenceSpec(
            prompt_rows=length,
            keys=prompt.full_page_keys,
            first_position=prompt.first_position,
            second_position=prompt.second_position,
            min_tokens=min(least, room),
            max_tokens=min(most, room),
        )

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def check(self) -> None:
        """Raises if the engine can take no more requests."""
        check_process(self._process)
        if self.failure is not None:
            raise EngineError(f"the engine has stopped: {self.failure}") from self.failure

    def watch(self, method: Callable[[BaseException], None]) -> None:
        """Call this with the cause when the engine stops. It must not block, and its object is held weakly."""
        self._watchers.add(weakref.WeakMethod(method, self._watchers.discard))

    def close(self) -> None:
        """Requests that are still live end with an error. The device's memory is given back."""
        if os.getpid() != self._process:  # a forked child is exiting, and the engine is its parent's
            return
        self._stop(EngineError("it was closed"))
        # The garbage collector may call this on one of the engine's own threads, which cannot wait for itself.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()
            self._requests.clear()  # only now, as a step may have been copying logits to one
            del self.model, self.runner, self._graphs

    def _stop(self, cause: BaseException) -> None:
        self.failure = self.failure or cause
        self._loop.stop()
        for watcher in self._watchers.copy():
            if method := watcher():
                method(self.failure)

    def _start_thread(self, name: str, job: Callable[[], None]) -> None:
        ready = threading.Event()
        self._threads.append(threading.Thread(target=self._guard, args=(job, ready), name=name, daemon=True))
        self._threads[-1].start()
        ready.wait()  # so that the caller may capture graphs of its own from here on

    def _guard(self, job: Callable[[], None], ready: threading.Event) -> None:
        # After a failed step the device's state is unknown, and CUDA's errors are sticky, so nothing carries on.
        try:
            with self.stream.current():
                if driver := self.stream.driver():
                    driver.ignore_other_threads_captures()
                ready.set()
                job()
                self.stream.synchronize()
        except BaseException as error:  # noqa: BLE001 (every waiter gets it)
            self._stop(error)
        finally:
            ready.set()
            if threading.current_thread() is self._threads[0]:
                self._loop.abandon()

    def _run_step(self, shape: StepShape) -> None:
        """The core calls this for a step that it cannot launch itself."""
        with self.stream.turn, self._ranges.step(shape):
            if self._graphs:
                self._graphs[shape].replay()
            else:
                self.runner.run(shape)

    def _work(self) -> None:
        """The host worker's loop."""
        while work := self._loop.await_host_work():
            for number in work.departed:
                self._forget(number)
            if step := work.step:
                with self.stream.turn, self._ranges.step(step.shape):
                    ready = None
                    if step.shape.kind == StepKind.ENCODE:
                        ready = self._encode(step.thinker_chunks[0])
                    else:
                        self.runner.stage(step, self._requests)
                self._loop.host_done(ready)

    def _encode(self, chunk: PrefillChunk) -> int | None:
        assert self.runner.encode is not None
        try:
            return self._requests[chunk.id].media.advance(self.runner.encode, chunk.start, chunk.start + chunk.rows)
        except torch.OutOfMemoryError:  # it leaves the device usable, so only this request fails
            return None

    def _forget(self, number: int) -> None:
        self._requests.pop(number, None)
        self._ranges.end_request(number)
