"""Many replies that nobody is waiting for: they keep the engine full, and wait where others would be refused."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from runtime._core import Priority
from runtime.engine.engine import Engine
from runtime.errors import EngineError, InputError
from runtime.features import chat
from runtime.features.ordered import in_order
from runtime.features.output_processor import PreparedRequest
from runtime.features.waiting import closed_by, submit_in_turn
from runtime.inputs.cancellation import Cancellation, watching
from runtime.inputs.messages import Messages
from runtime.types import Event, Reply

T = TypeVar("T")

# Messages, or a mapping with "messages" and options of its own.
Conversation = Messages | Mapping[str, Any]

_READ_SECONDS = 0.05  # a reader that woke for every token would keep the GIL from the host worker
# About what the objects of a Reply take.
_REPLY_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 4096, 48, 256


class Batch:
    """Runs the requests of `width` threads at offline priority. Closing it, from any thread, cancels them.

    Media are decoded on a few threads of its own, but not while the unfinished prompts hold over `ahead_tokens`.
    """

    def __init__(self, engine: Engine, prepare: Callable[[Messages, Any], PreparedRequest], ahead_tokens: int) -> None:
        threads = min(16, max(4, len(os.sched_getaffinity(0))))
        self.width = 2 * engine.slots + threads  # one running and one queued for each slot, and those being decoded
        self._engine, self._prepare, self._ahead_tokens = engine, prepare, ahead_tokens
        self._decoders, self._free_decoders = ThreadPoolExecutor(threads, "omni-decode"), threading.Semaphore(threads)
        self.cancellation = Cancellation()
        self._tokens = 0
        self._changed = threading.Condition()

    def decoded(self, job: Callable[[], T]) -> T:
        """The result of `job`, which runs on a decoding thread once there is room for another prompt."""
        with self._free_decoders:
            with self._changed:
                self._changed.wait_for(lambda: self._tokens < self._ahead_tokens)
            with watching(self.cancellation):
                return self._decoders.submit(job).result()

    def events(self, messages: Messages, options: Mapping[str, Any]) -> Generator[Event, None, None]:
        """Those of `Omni.stream`, in larger pieces."""

        def prepare() -> PreparedRequest:
            request = self._prepare(messages, {**options, "cancellation": self.cancellation})
            self._count(request.usage.prompt_tokens)
            return replace(request, task=replace(request.task, priority=Priority.OFFLINE))

        request = self.decoded(prepare)
        try:
            events = chat.answer(partial(submit_in_turn, self._engine, self.cancellation), request)
            events.pause = _READ_SECONDS
            with closed_by(self.cancellation, events):
                yield from events
        finally:
            self._count(-request.usage.prompt_tokens)

    def reply(self, messages: Messages, options: Mapping[str, Any]) -> Reply:
        [reply] = (event for event in self.events(messages, options) if isinstance(event, Reply))
        return reply

    def check(self) -> None:
        """Call this after a request's error. It raises if the fault is not that request's own."""
        with watching(self.cancellation):
            self._engine.check()

    def close(self) -> None:
        """The decoding threads end when this object is freed."""
        self.cancellation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _count(self, tokens: int) -> None:
        with self._changed:
            self._tokens += tokens
            self._changed.notify_all()


def chat_many(
    batch: Batch, conversations: Iterable[Conversation], options: Mapping[str, Any], *, return_exceptions: bool
) -> Generator[Reply | Exception, None, None]:
    def answer(numbered: tuple[int, Conversation]) -> Reply | Exception:
        number, conversation = numbered
        try:
            messages, own = _with_options(conversation)
            return batch.reply(messages, {**options, **own})
        except (InputError, TimeoutError, EngineError) as error:
            batch.check()
            named = type(error)(f"conversations[{number}]: {error}")  # a new one holds no frames, and so no media
        if return_exceptions:
            return named
        raise named

    cancellation = options.get("cancellation") or Cancellation()
    replies = in_order(answer, enumerate(conversations), batch.width, _size)
    with batch, cancellation.calling(batch.close), closing(replies):
        yield from replies


def _with_options(conversation: Conversation) -> tuple[Messages, dict[str, Any]]:
    if not isinstance(conversation, Mapping):
        return conversation, {}
    own = dict(conversation)
    if "messages" not in own:
        raise InputError('must be a string, a list of messages, or a dict with "messages" and options of its own')
    if "cancellation" in own:
        raise InputError("cancellation is for the whole of chat_many")
    return own.pop("messages"), own


def _size(reply: Reply | Exception) -> int:
    if isinstance(reply, Exception):
        return _REPLY_BYTES
    speech = 0 if reply.audio is None else reply.audio.nbytes
    scores = sum(1 + len(token.top) for token in reply.logprobs or ())
    return _REPLY_BYTES + _TOKEN_BYTES * len(reply.token_ids) + _LOGPROB_BYTES * scores + speech
