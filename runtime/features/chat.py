"""Starts a reply, and settles who hands the Thinker's text to the Talker.

As a rule the core does, and the caller's own thread reads the outputs. With stop strings, tools or a filter the host
must see the text first. The request then gets a thread to read it, so that speech never waits for the caller.
"""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from runtime._core import TextFeed
from runtime.engine.handle import RequestHandle, until_readable
from runtime.engine.request import Task
from runtime.errors import BusyError, EngineError
from runtime.features.events import EventBatch, Events, EventSource
from runtime.features.output_processor import Listener, OutputProcessor, PreparedRequest
from runtime.features.parser import Piece, PieceKind, may_reason
from runtime.features.relay import Relay
from runtime.features.words import words
from runtime.inputs.tokenizer import Tokenizer
from runtime.keywords import SpeechFilter

Submit = Callable[[Task], RequestHandle]


def answer(submit: Submit, request: PreparedRequest) -> Events:
    options, spoken = request.options, request.task.speech is not None
    if options.stops or (spoken and (options.given.get("tools") or options.given.get("speech_filter"))):
        return Events(_read_on_thread(submit, request))
    return Events(_DirectFeed(submit, request) if spoken else OutputProcessor(submit(request.task), request))


def _read_on_thread(submit: Submit, request: PreparedRequest) -> Relay:
    task, speech_filter = request.task, request.options.given.get("speech_filter")
    relay = Relay()
    handle = relay.own(submit(replace(task, speech=task.speech and replace(task.speech, feed=TextFeed.HOST))))
    listener: Listener | None = None
    if speech_filter:
        listener = _FilteredFeed(handle, request.tokenizer, speech_filter, relay)
    elif task.speech:
        listener = _VerbatimFeed(handle, request.tokenizer)
    processor = OutputProcessor(handle, request, listener)

    def pump() -> None:
        try:
            while not processor.over:
                until_readable(processor.fileno())
                relay.post(*processor.take())
        finally:
            if listener:  # a filter may still be waiting for text
                listener([], "", [], True)

    relay.start("reply", pump)
    return relay


class _DirectFeed:
    """The core feeds the Thinker's tokens straight to the Talker.

    Reasoning must not be spoken, so a reply that opens with it is cancelled and submitted again, fed by the host.
    """

    def __init__(self, submit: Submit, request: PreparedRequest) -> None:
        self._submit, self._request = submit, request
        self._first = OutputProcessor(submit(request.task), request)
        self._source: EventSource = self._first
        self._reasons: bool | None = None  # not known until there are tokens
        self._cancelled = False

    def fileno(self) -> int:
        return self._source.fileno()

    def take(self) -> EventBatch:
        batch = self._source.take()
        if self._reasons is None and self._first.tokens:
            text = self._request.tokenizer.decode(self._first.tokens)
            self._reasons = bool(text) and may_reason(text)
        if not (self._reasons and self._source is self._first):
            return batch
        self._first.cancel()
        if self._first.over:  # and so has left its place to the second attempt
            try:
                self._source = _read_on_thread(self._submit, self._request)
            except (BusyError, EngineError) as error:
                return [error]
            if self._cancelled:
                self._source.cancel()
        return []

    def cancel(self) -> None:
        self._cancelled = True
        self._source.cancel()


class _VerbatimFeed:
    """Feeds the Talker the answer in the Thinker's own tokens. A token that is only partly answer is encoded again."""

    def __init__(self, handle: RequestHandle, tokenizer: Tokenizer) -> None:
        self._handle, self._tokenizer = handle, tokenizer
        self._unfinished: list[int] = []  # tokens that have not yet made a character
        self._waiting: deque[tuple[list[int], str]] = deque()
        self._is_answer: deque[bool] = deque()  # for each character of theirs that the parser has settled

    def __call__(self, tokens: list[int], text: str, pieces: list[Piece], last: bool) -> None:
        self._unfinished += tokens
        if text:
            self._waiting.append((self._unfinished, text))
            self._unfinished = []
        self._is_answer += (piece.kind == PieceKind.ANSWER for piece in pieces for _ in piece.text)
        said: list[int] = []
        while self._waiting and len(self._waiting[0][1]) <= len(self._is_answer):
            ids, whole = self._waiting.popleft()
            part = "".join(character for character in whole if self._is_answer.popleft())
            said += ids if part == whole else self._tokenizer.encode(part)
        if said or last:
            self._handle.say(said, close=last)


class _FilteredFeed:
    """Feeds the Talker what the caller's `speech_filter` makes of the answer. The filter has a thread of its own."""

    def __init__(self, handle: RequestHandle, tokenizer: Tokenizer, speech_filter: SpeechFilter, relay: Relay) -> None:
        self._answer: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def run() -> None:
            for word in words(speech_filter(iter(self._answer.get, None))):
                if relay.cancelled:
                    return
                handle.say(tokenizer.encode(word))
            handle.say([], close=True)

        relay.start("filter", run)

    def __call__(self, tokens: list[int], text: str, pieces: list[Piece], last: bool) -> None:
        if answer := "".join(piece.text for piece in pieces if piece.kind == PieceKind.ANSWER):
            self._answer.put(answer)
        if last:
            self._answer.put(None)
