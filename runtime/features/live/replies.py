"""A call's replies: the one that is held in a pause, the one that is being given, and what the history keeps."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from runtime.engine.engine import Engine
from runtime.errors import BusyError, EngineError, InputError
from runtime.features.events import EventQueue
from runtime.features.live.answer import Answer, text_heard
from runtime.features.live.conversation import Conversation, Entry, new_id
from runtime.features.live.settings import CallSettings
from runtime.features.output_processor import PreparedRequest
from runtime.inputs.layout import Item
from runtime.inputs.tokenizer import Tokenizer
from runtime.types import AudioChunk, CallEvent, Event, Failed, Interrupted, Reply, ReplyStarted, TextDelta, ToolCall

REFUSALS = (InputError, BusyError, EngineError)


class Replies:
    """Starts, publishes and interrupts a call's replies, and writes them into the history.

    `draft` is prepared while the user pauses; `active` is being given. Callers must hold the call's lock.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        conversation: Conversation,
        events: EventQueue[CallEvent],
        lock: threading.RLock,
    ) -> None:
        self.draft: Answer | None = None
        self.active: Answer | None = None
        self.queued: CallSettings | None = None  # a turn ended during a reply that may not be interrupted
        self.silent_at = 0.0  # when the last reply will have been played, by the monotonic clock
        self._playing: Answer | None = None  # finished, and perhaps not yet heard to its end
        self._engine, self._tokenizer, self._conversation = engine, tokenizer, conversation
        self._events, self._lock = events, lock

    def prepare(
        self, settings: CallSettings, pending: Item | None, began: float, aside: Conversation | None = None
    ) -> Answer:
        prompt, usage = (aside or self._conversation).prompt(settings, pending)
        room = self._conversation.context(settings) - usage.prompt_tokens
        task = settings.options.task(self._engine.config, prompt)
        task = replace(task, text=task.text and replace(task.text, max_tokens=min(task.text.max_tokens, room)))
        request = PreparedRequest(task, settings.options, usage, self._tokenizer, began).guided(self._engine.config)
        self.draft = Answer(self._engine, request, settings, pending, self._deliver)
        return self.draft

    def drop_draft(self) -> None:
        if self.draft:
            self.draft.close()
        self.draft = None

    def start(
        self, settings: CallSettings, name: str | None = None, aside: Conversation | None = None, remember: bool = True
    ) -> None:
        """Release the draft if it is what these settings would give, or else begin anew."""
        now = time.monotonic()
        if self.draft and (aside or self.draft.settings != settings):
            self.drop_draft()
        try:
            answer = self.draft or self.prepare(settings, None, now, aside)
        except REFUSALS as error:
            self._events.post(started := ReplyStarted(name or new_id(), 0.0))
            self._events.post(Failed(started.id, error))
            return
        self.draft = self._playing = None
        self.active = answer
        answer.id = name or answer.id
        answer.remembered = remember
        answer.release()
        self._events.post(ReplyStarted(answer.id, now - answer.began))
        for event in answer.unreleased:
            self._publish(answer, event)

    def interrupt(self, seconds: float | None, *, by_speech: bool) -> bool:
        answer = self.active or (self._playing if self._playing and self._playing.seconds_unplayed > 0 else None)
        self._playing = self.queued = None
        self.silent_at = 0.0
        if answer is None:
            return False
        self._events.withdraw(lambda event: isinstance(event, AudioChunk) and event in answer.chunks)
        seconds = answer.seconds_played if seconds is None else seconds
        if self.active:
            self._finish(answer)
        entry = self._conversation.find(answer.id)
        text = self._cut(entry, seconds) if entry else ""
        self._events.post(Interrupted(answer.id, seconds, text, by_speech))
        return True

    def truncate(self, name: str, seconds: float) -> str:
        if self.active and self.active.id == name:
            self.interrupt(seconds, by_speech=False)
        elif self._playing and self._playing.id == name:
            self._playing = None
        if (entry := self._conversation.find(name)) is None or entry.said is None:
            raise InputError(f"the history has no spoken reply {name!r}")
        self.silent_at = 0.0
        return self._cut(entry, seconds)

    def _cut(self, entry: Entry, seconds: float) -> str:
        text: str = text_heard(entry.said, seconds) if entry.said else entry.turn["content"]
        if text != entry.turn["content"]:
            self.drop_draft()
            self._conversation.replace(replace(entry, turn=_assistant(text)))
        return text

    def _deliver(self, answer: Answer, event: Event | Exception | None) -> None:
        with self._lock:
            if answer is self.draft:
                if event is None or isinstance(event, Exception):  # it is made again if it is still wanted
                    self.drop_draft()
                else:
                    answer.unreleased.append(event)
            elif answer is self.active and event is not None:
                self._publish(answer, event)

    def _publish(self, answer: Answer, event: Event | Exception) -> None:
        if isinstance(event, Exception):
            self._finish(answer)
            self._events.post(Failed(answer.id, event))
        else:
            self._record(answer, event)
            self._events.post(event)
        if self.queued and not self.active:
            settings, self.queued = self.queued, None
            self.start(settings)

    def _record(self, answer: Answer, event: Event) -> None:
        answer.note(event)
        if isinstance(event, TextDelta | AudioChunk) and answer.remembered and not answer.placed:
            answer.placed = True  # messages that are added while it runs come after it
            self._conversation.append(Entry(answer.id, _assistant("")))
        elif isinstance(event, ToolCall) and answer.remembered:
            message = _assistant("") | {"tool_calls": [event.as_openai()]}
            self._conversation.append(self._conversation.read(event.id, message, answer.settings.inputs))
        elif isinstance(event, Reply):
            self._finish(answer)
            self.silent_at = time.monotonic() + answer.seconds_unplayed
            self._playing = answer if answer.settings.follow_playback else None

    def _finish(self, answer: Answer) -> None:
        self.active = None
        answer.close()
        said = answer.said
        self._conversation.replace(Entry(answer.id, _assistant(said.text), said=said if answer.spoken else None))


def _assistant(text: str) -> dict[str, object]:
    return {"role": "assistant", "content": text}
