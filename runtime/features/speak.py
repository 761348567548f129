"""Speaks given text. Each passage is a request for the Talker alone, and the next is made while one is being read."""

from __future__ import annotations

import asyncio
import queue
import re
import sys
import threading
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime._core import Ending, PlaybackClock, TextFeed
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle, join_packets
from runtime.errors import BusyError, InputError
from runtime.features.events import Events
from runtime.features.output_processor import REASONS, PreparedRequest
from runtime.features.relay import Relay
from runtime.features.words import words
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Code2WavConfig
from runtime.types import AudioChunk, AudioFinishReason, Reply, TextDelta, Timings

INSTRUCTION = "Read this text aloud."
MAX_CHARACTERS = 1_000_000
CONTEXT = 1024  # 80 s of speech, twice what the longest passage takes
RETRY_SECONDS = 0.02

_NO_TITLE = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\b(?:Mrs|e\.g|i\.e))"
_CLOSERS = r"[\"')\]\u2019\u201d\u300d\u300f\uff09]*"
# A passage with this many tokens ends at the next sentence, failing that a clause, or anywhere.
_ENDINGS = (
    (48, re.compile(rf"{_NO_TITLE}[.!?]{_CLOSERS}(?=\s)|[\u3002\uff01\uff1f]+{_CLOSERS}|\n\n")),
    (96, re.compile(r"[,;:](?=\s)|[\n\u3001\uff0c\uff1a\uff1b]")),
    (144, re.compile("")),
)


def speak(engine: Engine, request: PreparedRequest, text: str | Iterable[str] | AsyncIterable[str]) -> Events:
    if isinstance(text, str):
        _check_length(len(text))
        if not text.strip():
            raise InputError("there is no text to speak")
        text = [text]
    elif not isinstance(text, Iterable):
        if not isinstance(text, AsyncIterable):
            raise InputError(f"text must be a string or an iterable of strings, not a {type(text).__name__}")
        text = _from_loop(text, asyncio.get_running_loop())
    return Events(_Speech(engine, request, text).relay)


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"the text is longer than the {MAX_CHARACTERS:,} characters that one call may speak")


def _from_loop(text: AsyncIterable[str], loop: asyncio.AbstractEventLoop) -> Iterator[str]:
    """Iterates on the loop that it belongs to, for another thread."""
    pieces = aiter(text)

    async def following() -> list[str]:
        async for piece in pieces:
            return [piece]
        return []

    while piece := asyncio.run_coroutine_threadsafe(following(), loop).result():
        yield from piece


def passages(text: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int] | None]:
    """The tokens of each word as it comes, and None where a passage ends."""
    tail, length = "", 0
    for word in words(text):
        joined = tail + word
        ends = (found.end() for least, ending in _ENDINGS if length >= least for found in ending.finditer(joined))
        start = next((end - len(tail) for end in ends if end >= len(tail)), None)
        if start is not None:
            yield from (tokenizer.encode(word[:start]), None)
            length = 0
        if rest := word if length else word[start:].lstrip():
            tokens = tokenizer.encode(rest)
            tail, length = joined[-16:], length + len(tokens)
            yield tokens
    if length:
        yield None


class _Speech:
    """One call of `speak`. A thread takes the text, which may be slow to come, and another forwards the audio."""

    def __init__(self, engine: Engine, request: PreparedRequest, text: Iterable[str]) -> None:
        self.relay = Relay()
        self._engine, self._request = engine, request
        self._handles: queue.SimpleQueue[RequestHandle | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(1)  # for passages beyond the one being heard
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._packets: list[NDArray[np.float32]] = []
        self._samples = 0
        self._clock = PlaybackClock()
        first = self._submit(0)
        self.relay.start("text", lambda: self._feed(text, first))
        self.relay.start("speech", self._forward)

    def _seconds_left(self) -> float:
        return self._request.began + self._request.task.timeout - time.monotonic()

    def _submit(self, number: int) -> RequestHandle:
        task = self._request.task
        assert task.speech is not None
        speech, seed = replace(task.speech, feed=TextFeed.HOST), (task.seed + number) % (1 << 64)
        handle = self._engine.submit(replace(task, text=None, speech=speech, seed=seed, timeout=self._seconds_left()))
        self._handles.put(self.relay.own(handle))
        return handle

    def _submit_next(self, number: int) -> RequestHandle | None:
        """Speech that has begun waits for its turn and is not refused."""
        self._room.acquire()
        while not self.relay.cancelled:
            try:
                return self._submit(number)
            except BusyError:
                time.sleep(RETRY_SECONDS)
        return None

    def _echo(self, text: Iterable[str]) -> Iterator[str]:
        characters = 0
        for piece in text:
            if self.relay.cancelled:
                return
            if isinstance(piece, str) and piece:
                _check_length(characters := characters + len(piece))
                self._pieces.append(piece)
                self.relay.post(TextDelta(piece))
            yield piece

    def _feed(self, text: Iterable[str], handle: RequestHandle | None) -> None:
        number = 0
        try:
            for tokens in passages(self._echo(text), self._request.tokenizer):
                if not (handle := handle or self._submit_next(number)):
                    return
                self._tokens += tokens or ()
                handle.say(tokens or (), close=tokens is None)
                if tokens is None:
                    handle, number = None, number + 1
            if handle:  # there was no text at all
                handle.say((), close=True)
        except BaseException as error:  # noqa: BLE001 (the reader gets it, ahead of any Reply)
            self.relay.fail(error)
        finally:
            self._handles.put(None)

    def _forward(self) -> None:
        try:
            self._finish(list(self._play_all()))
        except (TimeoutError, queue.Empty):
            raise TimeoutError(f"speaking took longer than its timeout of {self._request.task.timeout:g} s") from None
        finally:
            self.relay.cancel()
            self._room.release()

    def _play_all(self) -> Iterator[tuple[Timings, AudioFinishReason]]:
        seconds = self._request.options.given.get("max_audio_seconds")
        most = sys.maxsize if seconds is None else round(seconds * Code2WavConfig.sample_rate)
        while handle := self._handles.get(timeout=min(max(0.0, self._seconds_left()), threading.TIMEOUT_MAX)):
            summary = None
            while summary is None:
                outputs = handle.wait()
                for packet in outputs.packets:
                    self._play(packet[: most - self._samples])
                summary = outputs.summary
            handle.check(summary)
            if summary.ending == Ending.CANCELLED:
                return
            full = self._samples >= most or (seconds is not None and summary.ending == Ending.AUDIO_LENGTH)
            yield self._request.timings(handle, summary), "audio_length" if full else REASONS[summary.ending]
            if full:
                return
            self._room.release()

    def _play(self, samples: NDArray[np.float32]) -> None:
        if len(samples):
            self._clock.add(len(samples) / Code2WavConfig.sample_rate, time.monotonic())
            self._samples += len(samples)
            self._packets.append(samples)
            self.relay.post(AudioChunk(samples))

    def _finish(self, spoken: list[tuple[Timings, AudioFinishReason]]) -> None:
        if self.relay.cancelled:
            return
        reason = next((reason for _, reason in reversed(spoken) if reason != "stop"), "stop")
        reply = Reply(
            text="".join(self._pieces),
            token_ids=self._tokens.copy(),
            audio=join_packets(self._packets),
            sample_rate=Code2WavConfig.sample_rate,
            finish_reason=reason,
            audio_finish_reason=reason,
            usage=replace(self._request.usage, completion_tokens=len(self._tokens)),
            timings=replace(spoken[0][0], finished=time.monotonic() - self._request.began, gaps=self._clock.gaps),
        )
        self.relay.post(reply)
