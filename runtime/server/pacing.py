"""Keeps threads that decode and parse out of the way of streams.

A reply's first piece takes the GIL about a hundred times, and each time it queues behind every busy thread. So a thread
that finds itself competing, for the GIL or for a core, goes on only in its turn, and rests while the event loop is
busy. Any other is left alone, so work still spreads over free cores. A low priority would not do: such a thread loses
its core with the GIL held.
"""

from __future__ import annotations

import heapq
import itertools
import resource
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from runtime import Cancellation

T = TypeVar("T")

_SLICE_SECONDS = 0.002  # of a thread's own CPU time
_SHORT_SLICES = 3  # an ordinary question takes no more, and so never waits for long work
_LONG_SLICES = 250  # jobs past this share alike, or a new one would stop the old until it caught up
_TURN_SECONDS = 0.015  # a holder that is away for longer is in native code, without the GIL
_CALM_SLICES = 10  # in turn after competing, since streams come in bursts
# A rest is as long as a slice. Each slice earns half of one, so a steady load does not stop the work.
_FIRST_RESTS, _RESTS_EARNED, _MOST_RESTS = 5, 0.5, 15
_BURST = 0.1  # the share of the time for which the event loop runs
_SLOWDOWN = 1.25
_SWITCHES = 4  # in a slice; a wait for a download, a decoder or the engine takes fewer


class Turn:
    """The one place for a thread that competes. It goes to whichever has done least, so light work is quick."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[int, int, threading.Condition]] = []
        self._arrivals = itertools.count()
        self._holder: int | None = None
        self._held_by_long_work = False
        self._ends = 0.0

    def take(self, slices_done: int) -> None:
        """A holder that asks again keeps it, unless another has done less."""
        woken, is_long = threading.Condition(self._lock), slices_done > _SHORT_SLICES
        with self._lock:
            heapq.heappush(self._waiting, (slices_done, next(self._arrivals), woken))
            self._release()
            while True:
                if self._waiting[0][-1] is not woken:
                    woken.wait()
                elif (left := self._ends - time.monotonic()) > 0 and (is_long or not self._held_by_long_work):
                    woken.wait(left)
                else:
                    break
            heapq.heappop(self._waiting)
            self._holder, self._ends = threading.get_ident(), time.monotonic() + _TURN_SECONDS
            self._held_by_long_work = is_long
            self._wake_first()

    def give_up(self) -> None:
        """Nothing happens unless this thread holds it."""
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder, self._ends = None, 0.0
            self._wake_first()

    def _wake_first(self) -> None:
        """Only the first, since all that wake compete for the GIL."""
        if self._waiting:
            self._waiting[0][-1].notify()


class Clocks(NamedTuple):
    """The calling thread's, and the event loop's CPU time."""

    wall: float
    cpu: float
    switches: int
    loop_cpu: float

    @classmethod
    def now(cls, loop_clock: int) -> Clocks:
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        switches = usage.ru_nvcsw + usage.ru_nivcsw
        return cls(time.monotonic(), time.thread_time(), switches, time.clock_gettime(loop_clock))

    def is_a_slice_ago(self) -> bool:
        """The wall clock is asked first, since that takes no system call."""
        return time.monotonic() - self.wall >= _SLICE_SECONDS and time.thread_time() - self.cpu >= _SLICE_SECONDS

    def loop_share_since(self, earlier: Clocks) -> float:
        return (self.loop_cpu - earlier.loop_cpu) / (self.wall - earlier.wall)

    def competed_since(self, earlier: Clocks) -> bool:
        """Whether time was lost, and in many small waits."""
        is_slow = self.wall - earlier.wall > _SLOWDOWN * (self.cpu - earlier.cpu)
        return is_slow and self.switches - earlier.switches > _SWITCHES


class _Job(threading.local):
    """What the calling thread is working on."""

    slice_began: Clocks | None = None  # None outside a `PacedExecutor`, as on the event loop
    loop_clock = 0
    slices_done = 0
    in_turn_until = 0  # a count of slices
    rests_left = 0.0

    def run(self, job: Callable[[], T], loop_clock: int, *, background: bool) -> T:
        self.loop_clock = loop_clock
        self.slices_done = self.in_turn_until = 0
        self.rests_left = _FIRST_RESTS
        try:
            if background:  # or many that begin together would all compete before any knew it
                self.slices_done = _SHORT_SLICES + 1
                _TURN.take(self.slices_done)
            self.slice_began = Clocks.now(loop_clock)
            return job()
        finally:
            _TURN.give_up()

    def pause(self) -> None:
        if self.slice_began is None or not self.slice_began.is_a_slice_ago():
            return
        self.slices_done += 1
        self.rests_left = min(self.rests_left + _RESTS_EARNED, _MOST_RESTS)
        now = Clocks.now(self.loop_clock)
        if now.competed_since(self.slice_began):
            self.in_turn_until = self.slices_done + _CALM_SLICES
        if _SHORT_SLICES < self.slices_done < self.in_turn_until:
            self._rest(self.slice_began, now)
        if self.slices_done < self.in_turn_until:
            _TURN.take(min(self.slices_done, _LONG_SLICES))
        else:
            _TURN.give_up()
        self.slice_began = Clocks.now(self.loop_clock)

    def _rest(self, earlier: Clocks, now: Clocks) -> None:
        """Even one rival more than halves the event loop's speed. A holder of the turn keeps it meanwhile."""
        while self.rests_left >= 1 and now.loop_share_since(earlier) > _BURST:
            self.rests_left -= 1
            time.sleep(_SLICE_SECONDS)
            earlier, now = now, Clocks.now(self.loop_clock)


_TURN, _JOB = Turn(), _Job()


class PacedExecutor(ThreadPoolExecutor):
    """A thread pool whose jobs wait their turn whenever they check a `PacedCancellation`.

    The event loop's thread submits them. `background` jobs also wait to begin.
    """

    def __init__(self, threads: int, name: str, *, background: bool = False) -> None:
        super().__init__(threads, name)
        self._background = background

    def submit(self, job: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        return super().submit(_JOB.run, partial(job, *arguments, **named), loop_clock, background=self._background)


class PacedCancellation(Cancellation):
    """A request's cancellation. Its work checks it between small steps, and so has its pauses there."""

    def check(self) -> None:
        _JOB.pause()
        super().check()

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        _TURN.give_up()  # the caller is about to wait
        with super().calling(callback):
            yield
