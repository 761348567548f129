"""The object that `Omni.live` returns."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

import numpy as np
import torch

from runtime.engine.engine import Engine
from runtime.errors import EngineError, InputError
from runtime.features.events import EventQueue
from runtime.features.exiting import delaying_exit
from runtime.features.live import turn_model
from runtime.features.live.camera import Camera, read_frame
from runtime.features.live.conversation import Conversation, Entry, new_id, spoken_turn, with_picture
from runtime.features.live.events import CallEvents
from runtime.features.live.replies import REFUSALS, Replies
from runtime.features.live.settings import CallSettings
from runtime.features.live.speculative_prefill import SpeculativePrefill
from runtime.features.live.transcripts import Transcripts
from runtime.features.live.turn import Turn
from runtime.features.live.turn_detector import Mark, Pause, TurnDetector
from runtime.features.voice_activity import SAMPLE_RATE
from runtime.inputs import audio
from runtime.inputs.cancellation import watching
from runtime.inputs.media import as_array
from runtime.inputs.messages import naming
from runtime.inputs.tokenizer import Tokenizer
from runtime.keywords import AUDIO_SECONDS, CallOptions, MediaOptions
from runtime.models.mel import LogMel
from runtime.types import CallEvent, IdleTimeout, SpeechStarted, SpeechStopped, TurnCommitted


class Call:
    """A live conversation: audio and camera frames go in, and turns and replies come out as events.

    Any thread may call its methods, none of which waits for the model. One reader iterates over its events.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, settings: CallOptions, owner: object) -> None:
        self.events: EventQueue[CallEvent] = CallEvents(engine, owner)
        self.settings = CallSettings()
        self._engine = engine
        self._lock = threading.RLock()
        self._mel = LogMel(engine.config.audio, torch.device("cpu"))
        self._turn_detector = TurnDetector()
        self._camera = Camera()
        self._conversation = Conversation(engine.config, tokenizer, engine.context, self.events.post)
        self._speculative_prefill = SpeculativePrefill(engine, self._conversation)
        self._replies = Replies(engine, tokenizer, self._conversation, self.events, self._lock)
        self._transcripts = Transcripts(engine, tokenizer, self.events)
        self._turn: Turn | None = None
        self._turn_model: turn_model.TurnModel | None = None
        self._asking = False
        self._idle_since = 0  # a position in the audio
        self.update(**settings)

    @property
    def replying(self) -> bool:
        return self._replies.active is not None

    def update(self, **changes: Unpack[CallOptions]) -> None:
        """Change settings from the next reply on. A new `sample_rate` or `detect_turns` clears the turn in progress."""
        if self._settings_with(changes).wants_turn_model:
            turn_model.load(self._engine.config.audio)  # the first time is slow, so not under the lock
        with self._open():
            old, new = self.settings, self._settings_with(changes)
            model = turn_model.load(self._engine.config.audio) if new.wants_turn_model else None
            if new.wants_turn_model and new.eagerness and not model:
                raise InputError("eagerness and semantic_vad need the turn model, which could not be loaded")
            self._conversation.check(new)
            if new != old:
                self._replies.drop_draft()
            if new.idle_seconds != old.idle_seconds:
                self._idle_since = self._turn_detector.heard
            self.settings = new
            self._turn_model = model
            self._turn_detector.silence_limit = new.silence_limit(with_turn_model=model is not None)
            if (new.sample_rate, new.detect_turns) != (old.sample_rate, old.detect_turns):
                self.clear()
                self._turn_detector.change_input(new)

    @delaying_exit()
    def push_audio(self, samples: object) -> None:
        """An array of any length at `sample_rate`, in any of the forms that `chat` takes."""
        for second in _by_the_second(samples, self.settings):
            with self._open():
                for heard in self._turn_detector.push(second, self.settings):
                    self._on_detected(heard)
                self._check_idle()
        with self._open():
            self._ask_turn_model()
            self._speculate()

    @delaying_exit()
    def push_frame(self, picture: object) -> None:
        """What the camera sees now, at any rate. None says that it is off."""
        with self._open():
            if picture is None:
                self._camera.clear()
            position, settings = self._turn_detector.heard, self.settings
            if picture is None or not self._camera.wants(position, settings):
                return
        frame = read_frame(self._engine.config, picture, settings.inputs)
        with self._open():
            self._camera.push(frame, position, settings.prefix_seconds + self._turn_detector.silence_limit)

    def commit(self, *, reply: bool = True) -> str:
        """End the turn now, and return its id. Without `reply`, one is still prepared, and waits for `respond`."""
        with self._open():
            if self._turn or not self.settings.detect_turns:
                self._on_detected(self._turn_detector.rest())
            if (turn := self._turn) is None:
                raise InputError(f"there is no {'speech' if self.settings.detect_turns else 'sound'} to commit")
            self._end_turn(turn, reply=reply)
            self._turn_detector.reset()
            return turn.id

    def clear(self) -> None:
        """Discard the turn in progress."""
        with self._open():
            self._discard_turn()

    @delaying_exit()
    def respond(
        self,
        *,
        name: str | None = None,
        history: Sequence[Mapping[str, Any] | str] | None = None,
        remember: bool = True,
        **changes: Unpack[CallOptions],
    ) -> None:
        """Reply to the history as it stands, as after adding a tool's result. `changes` hold for this reply alone.

        `history` stands in for the call's own: messages, and ids from it. Without `remember` the reply is not kept.
        """
        inputs = self._settings_with(changes).inputs
        entries: list[Entry | str] = [
            each if isinstance(each, str) else self._conversation.read(new_id(), each, inputs) for each in history or ()
        ]
        with self._open():
            settings = self._settings_with(changes)
            if settings.transcribe_only:
                raise InputError("this call only transcribes, and gives no replies")
            if self.replying:
                raise InputError("a reply is in progress: wait for its end, or interrupt it")
            if self._turn and self._turn_detector.pause:  # that draft answers a turn which is not in the history
                self._replies.drop_draft()
            aside = None if history is None else self._conversation.aside(entries)
            self._replies.start(settings, name, aside, remember)

    def interrupt(self) -> bool:
        """Stop the reply that is being made or played. False if there is none."""
        with self._open():
            return self._replies.interrupt(None, by_speech=False)

    def truncate(self, name: str, seconds: float) -> str:
        """Say how much of a reply was really played. Returns the text that the history keeps."""
        AUDIO_SECONDS.check("seconds", seconds)
        with self._open():
            return self._replies.truncate(name, seconds)

    @delaying_exit()
    def add(
        self,
        message: Mapping[str, Any],
        *,
        name: str | None = None,
        after: str | None = None,
        **inputs: Unpack[MediaOptions],
    ) -> str:
        """Put a message into the history: last, after the one with the id `after`, or first if that is "root".

        A user's text that is put last, with the camera on, gets the newest frame.
        """
        options = self.settings.changed(inputs).inputs
        entry = self._conversation.read(name or new_id(), message, options)
        with self._open():
            frame = self._camera.at(self._turn_detector.heard)
        if frame and after is None and entry.turn["role"] == "user" and not entry.items:
            seen = {"role": "user", "content": [{"type": "image", "image": frame.pixels.numpy()}]}
            entry = with_picture(entry, self._conversation.read(entry.id, seen, options))
        with self._open():
            self._conversation.insert(entry, after, self.settings)
            self._replies.drop_draft()
        return entry.id

    def remove(self, name: str) -> None:
        with self._open():
            self._conversation.remove(name)
            self._replies.drop_draft()

    def close(self) -> None:
        """Ends all its work, and the iteration over its events."""
        with self._lock:
            self.events.close()
            self._discard_turn()
            self._replies.drop_draft()
            self._replies.interrupt(None, by_speech=False)
            self._transcripts.close()
            self._conversation.clear()
            self._camera.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> EventQueue[CallEvent]:
        return self.events

    def __aiter__(self) -> EventQueue[CallEvent]:
        return self.events

    @contextmanager
    def _open(self) -> Iterator[None]:
        with delaying_exit(), self._lock:
            self._engine.check()
            if self.events.closed:
                raise EngineError("the call is closed")
            yield

    def _settings_with(self, changes: CallOptions) -> CallSettings:
        if not changes:
            return self.settings
        settings = self.settings.changed(changes)
        settings.options.speech(self._engine.config)  # refuses an unknown voice
        return settings

    def _on_detected(self, heard: audio.Samples | Mark) -> None:
        if heard is Mark.STARTED and self.settings.interruptible:
            self._replies.interrupt(None, by_speech=True)
        elif heard is Mark.RESUMED:
            self._replies.drop_draft()
        elif heard is Mark.ENDED and self._turn:
            self._end_turn(self._turn, reply=self.settings.auto_reply)
        elif not isinstance(heard, Mark) and len(heard):
            if self._turn and self._turn.tokens >= self._conversation.context(self.settings) // 2:
                self._end_turn(self._turn, reply=False)
            turn = self._turn or self._begin_turn(self._turn_detector.position - len(heard))
            turn.push(heard, self._camera)

    def _discard_turn(self) -> None:
        if self._turn:
            self._replies.drop_draft()
        self._turn = None
        self._speculative_prefill.stop_prefill()
        self._speculative_prefill.forget()
        self._turn_detector.reset()

    def _ask_turn_model(self) -> None:
        """One question at a time."""
        turn, model, more = self._turn, self._turn_model, self._turn_detector.question()
        if turn and model and more is not None and not self._asking:
            self._asking = True
            question = model, turn.mel.pieces + more, self._turn_detector.pause
            threading.Thread(target=self._await_verdict, args=question, name="omni-turn", daemon=True).start()

    @delaying_exit()
    def _await_verdict(self, model: turn_model.TurnModel, pieces: list[audio.Samples], pause: Pause) -> None:
        finished = model.finished(pieces)
        with suppress(EngineError), self._open():
            self._asking = False
            if self._turn_model:  # the settings may have changed; a pause that is over is no longer looked at
                pause.is_ending = self.settings.chosen_eagerness.is_ending(finished, hasty=pause.is_hasty)
                pause.is_hasty = False
                for mark in self._turn_detector.end_if_due():
                    self._on_detected(mark)
            self._ask_turn_model()

    def _check_idle(self) -> None:
        """A long silence becomes a silent turn, so that the model can ask whether anyone is there."""
        settings, heard = self.settings, self._turn_detector.heard
        if self._turn or self.replying or time.monotonic() < self._replies.silent_at:
            self._idle_since = heard
        elif settings.idle_seconds and heard - self._idle_since >= settings.idle_seconds * SAMPLE_RATE:
            turn = Turn(self._engine.config, self._mel, heard - SAMPLE_RATE, settings.inputs.fps)
            turn.push(np.zeros(SAMPLE_RATE, np.float32), self._camera)
            self.events.post(IdleTimeout(turn.id, self._idle_since / SAMPLE_RATE, heard / SAMPLE_RATE))
            self._idle_since = heard
            self._replies.drop_draft()
            self._end_turn(turn, reply=True, spoken=False)

    def _begin_turn(self, start: int) -> Turn:
        self._turn = Turn(self._engine.config, self._mel, start, self.settings.inputs.fps)
        if self.settings.detect_turns:
            self._replies.drop_draft()
            self.events.post(SpeechStarted(self._turn.id, start / SAMPLE_RATE))
        return self._turn

    def _speculate(self) -> None:
        turn, replies = self._turn, self._replies
        if turn is None or replies.draft or self.settings.transcribe_only:
            return
        with suppress(*REFUSALS):  # the reply will meet the same refusal, and report it
            if self._turn_detector.pause and not replies.active:
                began = time.monotonic()
                self._speculative_prefill.stop_prefill()
                replies.prepare(self.settings, turn.whole(), began)
                return
            self._speculative_prefill.encode(turn, self.settings)
            if not replies.active:  # or else the history is about to change
                self._speculative_prefill.prefill(turn, self.settings)

    def _end_turn(self, turn: Turn, *, reply: bool, spoken: bool = True) -> None:
        replies, settings = self._replies, self.settings
        self._turn = None
        if not settings.transcribe_only:
            self._add_to_history(turn, reply=reply)
        if settings.detect_turns and spoken:
            cut, last_word = turn.start + turn.mel.length, self._turn_detector.last_voiced
            self.events.post(SpeechStopped(turn.id, cut / SAMPLE_RATE, last_word / SAMPLE_RATE))
        self.events.post(committed := TurnCommitted(turn.id, turn.mel.pieces))
        answer = replies.draft
        if reply and replies.active:
            replies.queued = settings
        elif reply and not settings.transcribe_only:
            replies.start(settings)
        if settings.transcribe or settings.transcribe_only:
            self._transcripts.add(committed, settings, answer)

    def _add_to_history(self, turn: Turn, *, reply: bool) -> None:
        """Its reply is prepared too, unless the pause did that."""
        began = time.monotonic()
        replies, settings = self._replies, self.settings
        if reply and settings.interruptible:
            replies.interrupt(None, by_speech=True)
        self._speculative_prefill.stop_prefill()
        if not settings.detect_turns:  # any draft is the last turn's
            replies.drop_draft()
        item = (replies.draft and replies.draft.pending) or turn.whole()
        if not (replies.draft or replies.active):
            with suppress(*REFUSALS):
                replies.prepare(settings, item, began)
        self._conversation.append(spoken_turn(turn.id, item))


def _by_the_second(samples: object, settings: CallSettings) -> Iterator[audio.Samples]:
    """All are checked before any is given. A long push stops when the call's `cancellation` says so."""
    rate, cancellation = settings.sample_rate, settings.inputs.cancellation
    with watching(cancellation), naming("audio"):
        if (array := as_array(samples)) is None:
            raise InputError(f"must be an array, not a {type(samples).__name__}")
        pieces = [piece for _, piece in audio.array_chunks(array, rate)]
    for piece in pieces:
        for start in range(0, len(piece), rate):
            if cancellation:
                cancellation.check()
            yield piece[start : start + rate]
