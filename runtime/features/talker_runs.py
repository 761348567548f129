"""Speech of any length. The Talker decays over minutes, so each passage is a run of its own, made one ahead."""

from __future__ import annotations

import contextlib
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime._core import Ending, PlaybackClock, TextFeed
from runtime.engine.handle import RequestHandle
from runtime.engine.request import Task
from runtime.errors import RequestCancelledError
from runtime.features.output_processor import REASONS, PreparedRequest
from runtime.features.relay import Relay
from runtime.features.waiting import until_accepted
from runtime.features.words import words
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Code2WavConfig
from runtime.types import AudioChunk, AudioFinishReason, Timings

Submit = Callable[[Task], RequestHandle]
Passages = Iterator[list[int] | None]

INSTRUCTION = "Read this text aloud."
_CHECK_SECONDS = 0.25  # with no run in the engine, nothing else would tell that it has stopped

_NO_TITLE = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\b(?:Mrs|e\.g|i\.e))"
_CLOSERS = r"[\"')\]\u2019\u201d\u300d\u300f\uff09]*"
_SHORTEST = 48
# A passage with this many tokens ends at the next sentence, failing that a clause, or anywhere.
_ENDINGS = (
    (_SHORTEST, re.compile(rf"{_NO_TITLE}[.!?]{_CLOSERS}(?=\s)|[\u3002\uff01\uff1f]+{_CLOSERS}|\n\n")),
    (2 * _SHORTEST, re.compile(r"[,;:](?=\s)|[\n\u3001\uff0c\uff1a\uff1b]")),
    (3 * _SHORTEST, re.compile("")),
)


def passages(text: Iterable[str], tokenizer: Tokenizer, said: str | None = None, first: int = _SHORTEST) -> Passages:
    """The tokens of each word as it comes, and None where a passage ends.

    The first passage goes on from `said`, if it has begun already, and may end after `first` more tokens.
    """
    tail, length, begun = said or "", _SHORTEST - first, said is not None
    for word in words(text):
        joined = tail + word
        ends = (found.end() for least, ending in _ENDINGS if length >= least for found in ending.finditer(joined))
        start = next((end - len(tail) for end in ends if end >= len(tail)), None)
        if start is not None:
            yield from (tokenizer.encode(word[:start]), None)
            length, begun = 0, False
        if rest := word if begun else word[start:].lstrip():
            tokens = tokenizer.encode(rest)
            tail, length, begun = joined[-16:], length + len(tokens), True
            yield tokens
    if begun:
        yield None


class TalkerRuns:
    """Speaks passages as one stream of audio. One thread calls `feed`, which waits for text, and another `play`.

    `task` is what each run is made from. A run is submitted only once it has text.
    """

    def __init__(
        self, submit: Submit, check_engine: Callable[[], None], request: PreparedRequest, task: Task, relay: Relay
    ) -> None:
        assert task.speech is not None
        self.tokens: list[int] = []
        self.packets: list[NDArray[np.float32]] = []
        self.reason: AudioFinishReason = "stop"  # the last that was anything else
        self.first_timings: Timings | None = None
        self._submit, self._check_engine, self._request, self._relay = submit, check_engine, request, relay
        self._task = replace(task, text=None, speech=replace(task.speech, feed=TextFeed.HOST))
        self._seconds = request.options.given.get("max_audio_seconds")
        self._samples_left = sys.maxsize if self._seconds is None else round(self._seconds * Code2WavConfig.sample_rate)
        self._unplayed: queue.SimpleQueue[RequestHandle | None] = queue.SimpleQueue()
        self._newest: deque[RequestHandle] = deque(maxlen=2)  # there are never more in the engine
        self._room = threading.Semaphore(1)  # for runs beyond the one being heard
        self._arrivals: list[float] = []
        self._cancellation = Cancellation()
        relay.own(self.cancel)

    def begin(self, number: int = 0) -> RequestHandle:
        """Submit a run. Raises BusyError if the queue is full."""
        seed = (self._task.seed + number) % (1 << 64)
        self._newest.append(handle := self._submit(replace(self._task, seed=seed, timeout=self._seconds_left())))
        if self._cancellation.cancelled:
            handle.cancel()
        self._unplayed.put(handle)
        return handle

    def feed(self, text: Passages, handle: RequestHandle | None) -> None:
        """The first passage goes to `handle`, if its run has been submitted already."""
        number = 0
        try:
            for tokens in text:
                if self._cancellation.cancelled or not (handle := handle or self._begin_in_turn(number)):
                    return
                self.tokens += tokens or ()
                handle.say(tokens or (), close=tokens is None)
                if tokens is None:
                    handle, number = None, number + 1
        except BaseException as error:  # noqa: BLE001 (the reader gets it, ahead of any Reply)
            self._relay.fail(error)
        finally:
            self._unplayed.put(None)

    def follow(self, ending: Ending | None, samples: int = 0) -> bool:
        """Take note of a run that is over, and of its samples if they were played elsewhere. Whether more may come."""
        self._samples_left -= samples
        if self._samples_left <= 0 or (self._seconds is not None and ending == Ending.AUDIO_LENGTH):
            self.reason = REASONS[Ending.AUDIO_LENGTH]
            self.cancel()
        elif ending != Ending.STOP:
            self.reason = REASONS[ending]
        self._room.release()
        return not self._cancellation.cancelled

    def play(self) -> None:
        """Post each run's audio in turn, until the text or the time allowed for speech is used up."""
        try:
            while handle := self._next_run():
                summary = None
                while summary is None:
                    outputs = handle.wait()
                    for packet in outputs.packets:
                        self._post(packet[: self._samples_left])
                    summary = outputs.summary
                handle.check(summary)
                self.first_timings = self.first_timings or self._request.timings(handle, summary)
                if summary.ending == Ending.CANCELLED or not self.follow(summary.ending):
                    return
        except TimeoutError:
            raise TimeoutError(f"speaking took longer than its timeout of {self._task.timeout:g} s") from None
        finally:
            self.cancel()

    def gaps(self, clock: PlaybackClock) -> float:
        """For how long a player with this much in hand went on to have nothing to play."""
        for packet, arrival in zip(self.packets, self._arrivals, strict=True):
            clock.add(len(packet) / Code2WavConfig.sample_rate, arrival)
        return clock.gaps

    def cancel(self) -> None:
        self._cancellation.cancel()
        for handle in self._newest.copy():
            handle.cancel()
        self._room.release()
        self._unplayed.put(None)

    def _seconds_left(self) -> float:
        return self._request.began + self._task.timeout - time.monotonic()

    def _begin_in_turn(self, number: int) -> RequestHandle | None:
        """Speech that has begun waits for its turn and is not refused."""
        if number == 0:
            return self.begin()
        self._room.acquire()
        with contextlib.suppress(RequestCancelledError):
            return until_accepted(lambda: self.begin(number), self._cancellation)
        return None

    def _next_run(self) -> RequestHandle | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._unplayed.get(timeout=min(max(0.0, self._seconds_left()), _CHECK_SECONDS))
            self._check_engine()
            if self._seconds_left() <= 0:
                raise TimeoutError

    def _post(self, samples: NDArray[np.float32]) -> None:
        if len(samples):
            self._samples_left -= len(samples)
            self.packets.append(samples)
            self._arrivals.append(time.monotonic())
            self._relay.post(AudioChunk(samples))
