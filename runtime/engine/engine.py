"""The engine: captures the steps, runs the core's loop and the host worker, and takes requests from any thread."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from runtime import _core
from runtime._core import Kind, Shape
from runtime.engine import rows
from runtime.engine.encode import PromptMedia
from runtime.engine.memory import Capacity, limits_for
from runtime.engine.profiling import Ranges
from runtime.engine.stages import Request, Stages
from runtime.engine.stream import Graph, Stream
from runtime.engine.task import Task
from runtime.engine.ticket import Ticket
from runtime.errors import BusyError, EngineError, InputError
from runtime.models.model import Model

_PASSED_ON = ("seed", "live", "played", "patient", "held", "encode_only", "timeout")


def _key(shape: Shape) -> tuple[object, ...]:
    return shape.kind, shape.rows, shape.thinker_rows, shape.talker_rows, shape.frames


class Engine:
    def __init__(self, model: Model, capacity: Capacity, cache_tokens: int, stream: Stream) -> None:
        self.model, self.stream, self.context = model, stream, min(capacity.max_context, cache_tokens)
        self.config, self.slots = model.config, capacity.max_streams
        self.failure: BaseException | None = None
        limits = limits_for(model, capacity, cache_tokens)
        self._loop, self._ranges = _core.Loop(limits), Ranges(stream.device)
        self._numbers = itertools.count(1)
        self._requests: dict[int, Request] = {}
        with stream.current():
            self.stages = Stages(model, limits, stream)
            self._graphs: dict[tuple[object, ...], Graph] = {}
            programs = self._capture() if stream.fixed_shapes else []
            self._buffers = [
                (stream.host_buffer(limits.plan_words), stream.host_buffer(limits.result_words))
                for _ in range(_core.LANES)
            ]
            lanes = [
                _core.Lane(plan=plan.data_ptr(), results=results.data_ptr(), event=stream.new_event())
                for plan, results in self._buffers
            ]
            stream.synchronize()
        addresses = self.stages.exchange.plan.data_ptr(), self.stages.exchange.results.data_ptr()
        device = _core.Device(limits, programs, self._run_step, *addresses, lanes, stream.driver())
        jobs = {"omni-steps": partial(self._loop.run, device), "omni-host": self._work}
        ready = {name: threading.Event() for name in jobs}
        self._threads = [
            threading.Thread(target=self._guard, args=(job, ready[name]), name=name, daemon=True)
            for name, job in jobs.items()
        ]
        for thread in self._threads:
            thread.start()
            ready[thread.name].wait()  # so that the caller may capture graphs of its own from here on

    def _capture(self) -> list[_core.Program]:
        shapes = list(self.stages.shapes())
        if self.stages.thinks:
            self.stages.encode.prepare()
        # Largest first, so that the smaller graphs reuse its memory.
        for shape in reversed(shapes):
            step = partial(self.stages.run, shape)
            if self.stages.is_eager(shape):
                self.stream.warm(step)
                self._graphs[_key(shape)] = Graph(step)
            else:
                self._graphs[_key(shape)] = self.stream.capture(step)
        native = not self._ranges.enabled
        return [_core.Program(shape=shape, graph=self._graphs[_key(shape)].handle * native) for shape in shapes]

    def submit(self, task: Task) -> Ticket:
        self.check()
        config, prompt, text, speech = self.config, task.prompt, task.text, task.speech
        request = Request(task, rows.thinker_rows(prompt), None, PromptMedia(prompt))
        order = {name: getattr(task, name) for name in _PASSED_ON}
        if text:
            # The last token drawn needs no row.
            job = self._job("prompt", request.thinker, text.min_tokens, text.max_tokens, free_draws=1)
            order |= {"thinker": job, "end_tokens": text.end_tokens, "scored": text.scored}
        if speech and config.speech:
            if prompt.reply_header is None:
                raise InputError("speech needs a prompt that ends where the assistant's turn begins")
            request.talker = rows.talker_rows(prompt, request.thinker, config, config.speech, speech.voice)
            job = self._job("Talker's prompt", request.talker, speech.min_frames, speech.max_frames, free_draws=0)
            order |= {"talker": job, "feed": speech.feed, "capped": speech.capped}
        if prompt.spans:
            order |= {
                "media_begin": prompt.spans[0].rows[0],
                "media_end": max(span.rows[-1] for span in prompt.spans) + 1,
            }
        number = next(self._numbers)
        self._requests[number] = request
        self._ranges.begin_request(number)
        submitted = time.monotonic()
        output = self._loop.submit(_core.Order(id=number, **order))
        if output is None:
            self._forget(number)
            raise BusyError("too many requests are waiting; try again later, or raise max_waiting")
        return Ticket(number, task, submitted, output, self._loop, self.check)

    def _job(self, name: str, prompt: rows.Rows, least: int, most: int, free_draws: int) -> _core.Job:
        length = len(prompt.tokens)
        room = self.context - length + free_draws
        if room < 1:
            raise InputError(f"the {name} has {length:,} tokens, which leaves no room in a context of {self.context:,}")
        return _core.Job(
            prompt_rows=length,
            keys=prompt.full_page_keys,
            first_position=prompt.first_position,
            second_position=prompt.second_position,
            least_draws=min(least, room),
            most_draws=min(most, room),
        )

    def census(self) -> _core.Census:
        return self._loop.census()

    def check(self) -> None:
        """Raises if the engine can take no more requests."""
        if self.failure is not None:
            raise EngineError(f"the engine has stopped: {self.failure}") from self.failure

    def close(self) -> None:
        """Requests that are still live end with an error. The device's memory is given back."""
        self._stop(EngineError("it was closed"))
        # The garbage collector may call this on one of the engine's own threads, which cannot wait for itself.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()
            del self.model, self.stages, self._graphs

    def _stop(self, cause: BaseException) -> None:
        self.failure = self.failure or cause
        self._loop.stop()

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

    def _run_step(self, shape: Shape) -> None:
        with self.stream.turn, self._ranges.step(shape):
            if self._graphs:
                self._graphs[_key(shape)].replay()
            else:
                self.stages.run(shape)

    def _work(self) -> None:
        while work := self._loop.await_host_work():
            for number in work.departed:
                self._forget(number)
            if step := work.step:
                with self.stream.turn, self._ranges.step(step.shape):
                    ready = None
                    if step.shape.kind == Kind.ENCODE:
                        ready = self._encode(step.thinker_runs[0])
                    else:
                        self.stages.stage(step, self._requests)
                self._loop.host_done(ready)
        self._requests.clear()

    def _encode(self, run: _core.Run) -> int | None:
        try:
            return self._requests[run.id].media.advance(self.stages.encode, run.start, run.start + run.rows)
        except torch.OutOfMemoryError:  # it leaves the device sound, so only this request fails
            return None

    def _forget(self, number: int) -> None:
        self._requests.pop(number, None)
        self._ranges.end_request(number)
