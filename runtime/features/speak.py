"""Speaks given text, with the Talker alone."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from dataclasses import replace

from runtime._core import PlaybackClock
from runtime.engine.engine import Engine
from runtime.engine.handle import join_packets
from runtime.errors import InputError
from runtime.features.events import Events
from runtime.features.output_processor import PreparedRequest
from runtime.features.relay import Relay
from runtime.features.talker_runs import TalkerRuns, passages
from runtime.models.config import Code2WavConfig
from runtime.types import Reply, TextDelta, Timings

MAX_CHARACTERS = 1_000_000
CONTEXT = 3072  # four minutes of speech; the longest passage of dense Chinese takes three


def speak(engine: Engine, request: PreparedRequest, text: str | Iterable[str] | AsyncIterable[str]) -> Events:
    if isinstance(text, str):
        _check_length(len(text))
        if not text.strip():
            raise InputError("there is no text to speak")
    elif not isinstance(text, Iterable):
        if not isinstance(text, AsyncIterable):
            raise InputError(f"text must be a string or an iterable of strings, not a {type(text).__name__}")
        text = _from_loop(text, asyncio.get_running_loop())
    engine.check()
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


class _Speech:
    """One call of `speak`. A thread takes the text, which may be slow to come, and another forwards the audio."""

    def __init__(self, engine: Engine, request: PreparedRequest, text: str | Iterable[str]) -> None:
        self.relay = Relay()
        self._request = request
        self._pieces: list[str] = []
        self._runs = TalkerRuns(engine.submit, engine.check, request, request.task, self.relay)
        first = None
        if isinstance(text, str):  # it is all here, so a full queue can be reported at once
            text, first = [text], self._runs.begin()
        self.relay.start("text", lambda: self._runs.feed(passages(self._echo(text), request.tokenizer), first))
        self.relay.start("speech", self._forward)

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

    def _forward(self) -> None:
        runs = self._runs
        runs.play()
        if self.relay.cancelled:
            return
        took = time.monotonic() - self._request.began
        silent = Timings(took, None, None, None, None, None, None, took, 0.0)
        reply = Reply(
            text="".join(self._pieces),
            token_ids=runs.tokens.copy(),
            audio=join_packets(runs.packets),
            sample_rate=Code2WavConfig.sample_rate,
            finish_reason=runs.reason,
            audio_finish_reason=runs.reason,
            usage=replace(self._request.usage, completion_tokens=len(runs.tokens)),
            timings=replace(runs.first_timings or silent, finished=took, gaps=runs.gaps(PlaybackClock())),
        )
        self.relay.post(reply)
        self.relay.cancel()  # the source may have more
