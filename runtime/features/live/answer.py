"""One reply of a call: prepared, held, released, and perhaps cut short."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from runtime._core import PlaybackClock
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle
from runtime.engine.request import Task
from runtime.features import chat
from runtime.features.live.conversation import Said, new_id
from runtime.features.live.settings import CallSettings
from runtime.features.output_processor import PreparedRequest
from runtime.inputs.layout import Item
from runtime.models.config import Code2WavConfig
from runtime.types import AudioChunk, Event, Reply, TextDelta

HOLD_SECONDS = 15.0  # longer than any silence that ends a turn; a held reply takes a slot
_BYTES_PER_SECOND = 15  # of UTF-8, about the same for spoken English and Chinese
_OPEN_WORD = re.compile(r"[^\s\u2e80-\uffef]{1,48}\Z")  # Chinese and Japanese may be cut anywhere


def text_heard(said: Said, seconds: float) -> str:
    """The model does not align its speech with its text, so this takes speech to run at an even pace."""
    utf8 = said.text.encode()
    rate = len(utf8) / said.seconds if said.seconds else _BYTES_PER_SECOND
    text = utf8[: round(seconds * rate)].decode(errors="ignore")
    if text == said.text:
        return text
    return _OPEN_WORD.sub("", said.text[: len(text) + 1])[: len(text)].rstrip()


class _Attempts:
    """Submits a reply's requests, held until `release`. It is apart from the Answer so that they form no cycle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held = True
        self._handles: list[RequestHandle] = []

    def submit(self, task: Task) -> RequestHandle:
        self._handles.append(handle := self._engine.submit(replace(task, held=self._held)))
        if not self._held:  # a second attempt may have crossed with `release`
            handle.release()
        return handle

    def release(self) -> None:
        self._held = False
        for handle in self._handles:
            handle.release()


class Answer:
    """One reply of a call. The engine holds it after its first output, until `release`.

    `deliver` gets each event or the error, on a thread of the answer's own, and None if it was held too long.
    """

    def __init__(
        self,
        engine: Engine,
        request: PreparedRequest,
        settings: CallSettings,
        pending: Item | None,
        deliver: Callable[[Answer, Event | Exception | None], None],
    ) -> None:
        self.id = new_id()
        self.settings, self.began = settings, request.began
        self.pending = pending  # the turn that it answers, if that was not in the history yet
        self.spoken = request.task.speech is not None
        self.remembered = True  # it belongs in the history
        self.placed = False  # and is there
        self.unreleased: list[Event | Exception] = []
        self.chunks: set[AudioChunk] = set()
        self.opened = threading.Event()  # its first output has been made, or never will be
        self._deliver = deliver
        self._attempts = _Attempts(engine)
        self._settled = threading.Event()  # released or closed
        self._texts: list[str] = []
        self._clock = PlaybackClock()
        self._finished = False
        self._events = chat.answer(self._attempts.submit, request)
        threading.Thread(target=self._expire, name="omni-answer", daemon=True).start()
        threading.Thread(target=self._pump, name="omni-answer", daemon=True).start()

    @property
    def said(self) -> Said:
        return Said("".join(self._texts), self._clock.received if self._finished else None)

    @property
    def seconds_unplayed(self) -> float:
        """What a player that began with the first chunk has left."""
        return self._clock.in_hand(time.monotonic())

    @property
    def seconds_played(self) -> float:
        return self._clock.played(time.monotonic())

    def release(self) -> None:
        self._settled.set()
        self._attempts.release()

    def note(self, event: Event) -> None:
        """This is on its way to the listener."""
        if isinstance(event, TextDelta):
            self._texts.append(event.text)
        elif isinstance(event, AudioChunk):
            self._clock.add(len(event.samples) / Code2WavConfig.sample_rate, time.monotonic())
            self.chunks.add(event)
        elif isinstance(event, Reply):
            self._finished = event.audio_finish_reason == "stop"

    def close(self) -> None:
        self._settled.set()
        self._events.close()
        self._deliver = lambda *_: None  # its owner keeps it while it plays, which would make a cycle

    def _expire(self) -> None:
        if not self._settled.wait(HOLD_SECONDS):
            self._deliver(self, None)

    def _pump(self) -> None:
        try:
            for event in self._events:
                self._deliver(self, event)
                if isinstance(event, AudioChunk) or not self.spoken:
                    self.opened.set()
        except Exception as error:  # noqa: BLE001 (the call reports it)
            self._deliver(self, error)
        finally:
            self.opened.set()
